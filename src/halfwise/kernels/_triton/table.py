"""Lets one launch work on many tensors.

A table has a row of 64-bit numbers for each tensor. The first is the number of the first program
that works on it, and the second is its count of elements. Addresses and the like follow.
"""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
import array
from collections.abc import Iterable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfwise.kernels._triton.launch import current


def add_rows(table: list[int], rows: Iterable[Sequence[int]], chunk: int) -> int:
    """Append rows that each start with a count of elements. Return how many programs they need."""
    programs = 0
    for row in rows:
        table.append(programs)
        table += row
        programs += (row[0] + chunk - 1) // chunk
    return programs


def upload(table: list[int], device: torch.device) -> Tensor:
    """Return the table on the device. A CUDA graph copies it there again on each replay."""
    host = torch.frombuffer(array.array("Q", table), dtype=torch.int64)
    if device.type != "cuda":
        return host
    with current(device):
        # PyTorch does not reuse pinned memory until the copies from it have run. From 2.11, it
        # never reuses memory that was pinned and copied from during a capture.
        return host.pin_memory().to(device, non_blocking=True)


@triton.jit
def find_chunk(
    table: tl.tensor, low: tl.tensor, high: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's row, from low..high-1, its first element and how many it has."""
    program = tl.program_id(0).to(tl.int64)
    low, high = low.to(tl.int64), high.to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        started = tl.load(table + middle * WIDTH) <= program
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    begin = (program - tl.load(table + low * WIDTH)) * CHUNK
    count = tl.minimum(tl.load(table + low * WIDTH + 1) - begin, CHUNK)
    return low, begin, count.to(tl.int32)


@triton.jit
def pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """Return an address as a pointer. Only one known to be aligned gets wide loads and stores."""
    result = address.to(tl.pointer_type(TYPE))
    if ALIGNED:
        result = tl.multiple_of(result, 16)
    return result
