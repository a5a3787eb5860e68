"""The gradient of `take`: a sum over sorted segments, with no atomics.

Each program sums the segments in a fixed number of sorted slices, so the work is even however the
indices fall. A tile's first and last segments may go on in its neighbours. Their float32 sums are
the slices of another, much shorter, round, and so on until one tile holds them all.
"""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

from halfwise.kernels._triton.launch import WITH_ASSERTS, Launch, ceil_div, power_of_two, run

TILE = 1024
WIDEST = 32
_TALLEST = 256
# A scan across warps goes through shared memory, and takes twice as long.
_OPTIONS = {"num_warps": 1}


def take_backward(
    grad: Tensor, index: Tensor, size: int, dim: int, mode: str, padding_idx: int | None
) -> Tensor | None:
    device, count = grad.device, index.shape[0]
    keys = torch.empty(count, dtype=torch.int32 if size < 2**31 else torch.int64, device=device)
    if type(keys) is not Tensor:  # Under a fake tensor mode.
        return None
    padding = -1 if padding_idx is None else int(padding_idx)
    arguments = (index.contiguous(), count, int(size), padding, keys, mode, _TALLEST)
    if not run(device, Launch(_resolve, ceil_div(count, _TALLEST), arguments, WITH_ASSERTS)):
        return None
    keys, order = keys.sort(stable=True)

    grad = grad.movedim(dim, 0)
    out = grad.new_zeros((size, *grad.shape[1:]))
    if not run(device, *_rounds(grad.reshape(count, -1), keys, order, out)):
        return None
    return out.movedim(0, dim).contiguous()


def _rounds(slices: Tensor, keys: Tensor, order: Tensor | None, out: Tensor) -> list[Launch]:
    columns = slices.shape[1]
    width = min(power_of_two(columns), WIDEST)
    height = min(TILE // width, _TALLEST)
    launches = []
    while True:
        count = slices.shape[0]
        tiles = ceil_div(count, height)
        # The last round defers nothing, but passing it buffers saves compiling another kernel.
        next_slices = slices.new_empty((2 * tiles, columns), dtype=torch.float32)
        next_keys = keys.new_empty(2 * tiles)
        inputs = slices, *slices.stride(), keys, order, count, columns
        arguments = (*inputs, out, out.shape[0], next_slices, next_keys, height, width)
        programs = tiles * ceil_div(columns, width)
        launches.append(Launch(_sum_segments, programs, arguments, _OPTIONS))
        if tiles == 1:
            return launches
        slices, keys, order = next_slices, next_keys, None


@triton.jit(do_not_specialize=["index", "count", "size", "padding"])
def _resolve(
    index: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    padding: tl.tensor,
    keys: tl.tensor,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each index's row, or `size` if its slice is to be left out."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(index + at, at < count, 0).to(tl.int64)
    if MODE == "clip":
        key = tl.minimum(tl.maximum(key, 0), size - 1)
    elif MODE == "wrap":
        key %= size  # This keeps the sign, as in C.
    key = tl.where(key < 0, key + size, key)
    valid = (key >= 0) & (key < size)
    tl.device_assert(valid, "take: an index is out of range for the size")
    key = tl.where(valid & (key != padding), key, size)
    tl.store(keys + at, key.to(keys.dtype.element_ty), at < count)


@triton.jit(do_not_specialize=["count", "size"])
def _sum_segments(
    slices: tl.tensor,
    slice_stride: tl.tensor,
    column_stride: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    next_slices: tl.tensor,
    next_keys: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pieces = (columns - 1) // WIDTH + 1
    tile, piece = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces
    column = piece.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    begin = tile * HEIGHT
    end = tl.minimum(begin + HEIGHT, count)
    at = begin + tl.arange(0, HEIGHT)[:, None]
    key = tl.load(keys + at, at < end, size)
    source = at if order is None else tl.load(order + at, at < end, 0)
    live = (key < size) & (column < columns)
    x = tl.load(slices + source * slice_stride + column * column_stride, live, 0.0)
    _, sums = tl.associative_scan((tl.broadcast_to(key, x.shape), x.to(tl.float32)), 0, _add)

    # A segment's last place holds its sum.
    closes = live & (key != tl.load(keys + at + 1, at + 1 < end, -1))
    first, last = tl.load(keys + begin), tl.load(keys + end - 1)
    # Broadcast scalars before comparing: the interpreter would broadcast the result as integers.
    deferred = (tl.broadcast_to(count, key.shape) > HEIGHT) & ((key == first) | (key == last))
    target = out + key.to(tl.int64) * columns + column
    tl.store(target, sums.to(out.dtype.element_ty), closes & ~deferred)
    place = 2 * tile + (key != first).to(tl.int64)
    tl.store(next_slices + place * columns + column, sums, closes & deferred)
    spare = next_slices + (2 * tile + 1) * columns + column
    tl.store(spare, 0.0, (tl.broadcast_to(first, column.shape) == last) & (column < columns))
    if piece == 0:
        tl.store(next_keys + 2 * tile, first)
        tl.store(next_keys + 2 * tile + 1, last)


@triton.jit
def _add(
    left_key: tl.tensor, left: tl.tensor, key: tl.tensor, right: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return key, tl.where(left_key == key, left + right, right)
