"""The L2 norms of many tensors, in two launches. Any narrower float's square fits in float64."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfwise.kernels._triton.launch import Launch, run
from halfwise.kernels._triton.table import add_rows, find_chunk, pointer, upload

BLOCK = 2048
CHUNK = 8 * BLOCK
_WIDTH = tl.constexpr(4)


def norms(spans: Sequence[tuple[int, int, int]], device: torch.device) -> Tensor | None:
    """Return the float64 norm of each (type code, address, count of elements)."""
    rows: list[int] = []
    programs = add_rows(rows, [span[::-1] for span in spans], CHUNK)
    table = upload(rows, device)
    sums = torch.empty(programs, dtype=torch.float64, device=device)
    out = torch.empty(len(spans), dtype=torch.float64, device=device)
    first = Launch(_sum_chunks, programs, (table, 0, len(spans), sums, CHUNK, BLOCK), {})
    second = Launch(_sum_tensors, len(spans), (table, sums, out, CHUNK, BLOCK), {})
    return out if run(device, first, second) else None


@triton.jit(do_not_specialize=["low", "high"])
def _sum_chunks(
    table: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    sums: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, begin, count = find_chunk(table, low, high, _WIDTH, CHUNK)
    address, code = tl.load(table + row * _WIDTH + 2), tl.load(table + row * _WIDTH + 3)
    if code == 0:  # As in TYPE_CODES.
        total = _squares(address + begin * 4, count, tl.float32, CHUNK, BLOCK)
    elif code == 1:
        total = _squares(address + begin * 2, count, tl.float16, CHUNK, BLOCK)
    else:
        total = _squares(address + begin * 2, count, tl.bfloat16, CHUNK, BLOCK)
    tl.store(sums + tl.program_id(0), total)


@triton.jit
def _squares(
    address: tl.tensor,
    count: tl.tensor,
    TYPE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    lanes = tl.arange(0, BLOCK)
    if (count == CHUNK) & (address % 16 == 0):
        values = pointer(address, TYPE, True)
        squares = tl.zeros([BLOCK], tl.float64)
        for start in tl.static_range(0, CHUNK, BLOCK):
            x = tl.load(values + start + lanes).to(tl.float32).to(tl.float64)
            squares += x * x
        total = tl.sum(squares)
    else:
        values = pointer(address, TYPE, False)
        squares = tl.zeros([BLOCK], tl.float64)
        done = 0
        while done < count:
            x = tl.load(values + done + lanes, done + lanes < count, 0.0)
            wide = x.to(tl.float32).to(tl.float64)
            squares += wide * wide
            done += BLOCK
        total = tl.sum(squares)
    return total


@triton.jit
def _sum_tensors(
    table: tl.tensor, sums: tl.tensor, out: tl.tensor, CHUNK: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start = tl.load(table + row * _WIDTH)
    end = start + (tl.load(table + row * _WIDTH + 1) + CHUNK - 1) // CHUNK
    total = tl.zeros([BLOCK], tl.float64)
    while start < end:
        at = start + tl.arange(0, BLOCK)
        total += tl.load(sums + at, at < end, 0.0)
        start += BLOCK
    tl.store(out + row, tl.sqrt(tl.sum(total)))
