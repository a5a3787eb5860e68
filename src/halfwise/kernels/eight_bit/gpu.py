"""The passes around an 8-bit product. They use no atomics, and read a matrix with any strides."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

from halfwise.kernels._triton.launch import Launch, ceil_div, run
from halfwise.kernels.eight_bit import reference

# A program takes this many rows, and steps along them a block at a time.
ROWS = 128
# The most programs that share a row. Each leaves a partial result for it.
SPLITS = 16
LINE = 1024

_BLOCK = tl.constexpr(reference.BLOCK)
_LEAST_SQUARES = tl.constexpr(reference.LEAST_SQUARES)
_LEAST_PEAK = tl.constexpr(reference.LEAST_PEAK)
_LEAST_MEAN = tl.constexpr(reference.LEAST_MEAN)
_INF_BITS, _NAN_BITS = tl.constexpr(0x7F800000), tl.constexpr(0x7FC00000)
# A fused multiply-add would round otherwise than the CPU's kernels do.
_EXACT = {"enable_fp_fusion": False}


def sum_squares(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    rows, columns = matrix.shape
    bands, (splits, span) = ceil_div(rows, ROWS), _split(columns)
    of_rows = matrix.new_empty((splits, rows), dtype=torch.float32)
    squares, sums = matrix.new_empty((2, bands, columns), dtype=torch.float32)
    arguments = matrix, rows, columns, *matrix.stride(), splits, span, of_rows, squares, sums, ROWS
    if not run(matrix.device, Launch(_sum_squares, bands * splits, arguments, {})):
        return None
    return of_rows.sum(0), squares.sum(0), sums.sum(0)


def balance(left: Tensor, right: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    found = torch.empty_like(left), torch.empty_like(left), torch.empty_like(left)
    launch = Launch(_balance, 1, (left, right, sums, len(left), *found, LINE), _EXACT)
    return found if run(left.device, launch) else None


def quantise(
    matrix: Tensor,
    factors: Tensor | None,
    direction: Tensor | None,
    values: Tensor,
    scales: Tensor,
    shares: Tensor,
) -> bool:
    """A row's scale needs all of it, so one launch finds the peaks, and the next the values."""
    rows, depth = matrix.shape
    splits, span = _split(depth)
    programs = ceil_div(rows, ROWS) * splits
    operand = matrix, factors, direction, rows, depth, *matrix.stride(), splits, span
    if direction is not None:
        parts = scales.new_empty((splits, rows))
        if not run(matrix.device, Launch(_find_shares, programs, (*operand, parts, ROWS), _EXACT)):
            return False
        torch.sum(parts, 0, out=shares)
    peaks = matrix.new_empty((splits, rows), dtype=torch.int32)
    source = *operand, None if direction is None else shares, peaks
    is_float8 = values.dtype != torch.int8
    out = values.view(torch.int8), *values.stride(), scales, reference.LARGEST[values.dtype]
    return run(
        matrix.device,
        Launch(_find_peaks, programs, (*source, ROWS), _EXACT),
        Launch(_quantise, programs, (*source, *out, is_float8, ROWS), _EXACT),
    )


def rescale(
    sums: Tensor,
    left: reference.Scaling,
    right: reference.Scaling,
    bias: Tensor | None,
    out: Tensor,
) -> bool:
    rows, columns = out.shape
    lines = ceil_div(columns, LINE)
    arguments = sums, sums.stride(0), columns, lines, *left, *right, bias, out, LINE
    return run(out.device, Launch(_rescale, rows * lines, arguments, _EXACT))


def _split(length: int) -> tuple[int, int]:
    """Return how many programs share a row, and the length that each takes."""
    span = ceil_div(length, SPLITS * reference.BLOCK) * reference.BLOCK
    return ceil_div(length, span), span


@triton.jit
def _area(
    length: tl.tensor, splits: tl.tensor, span: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's rows, which part of them it has, and where that begins and ends."""
    program = tl.program_id(0).to(tl.int64)
    split = program % splits
    row = program // splits * ROWS + tl.arange(0, ROWS)
    return row, split, split * span, tl.minimum(split * span + span, length)


@triton.jit(do_not_specialize=["splits"])
def _sum_squares(
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    of_rows: tl.tensor,
    squares: tl.tensor,
    sums: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row, split, start, end = _area(columns, splits, span, ROWS)
    band = tl.program_id(0).to(tl.int64) // splits
    total = tl.zeros([ROWS], tl.float32)
    while start < end:
        at = tl.multiple_of(start, _BLOCK) + tl.arange(0, _BLOCK)
        places = matrix + row[:, None] * row_stride + at[None, :] * column_stride
        x = tl.load(places, (row < rows)[:, None] & (at < columns)[None, :], 0.0).to(tl.float32)
        total += tl.sum(x * x, 1)
        tl.store(squares + band * columns + at, tl.sum(x * x, 0), at < columns)
        tl.store(sums + band * columns + at, tl.sum(x, 0), at < columns)
        start += _BLOCK
    tl.store(of_rows + split * rows + row, total, row < rows)


@triton.jit
def _size_bits(x: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order, and NaN comes last."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _fourth_root(squares: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(tl.sqrt_rn(tl.load(squares, mask, 0.0) + _LEAST_SQUARES))


@triton.jit(do_not_specialize=["count"])
def _balance(
    left: tl.tensor,
    right: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    left_factors: tl.tensor,
    right_factors: tl.tensor,
    direction: tl.tensor,
    LINE: tl.constexpr,
) -> None:
    peaks, start = tl.zeros([LINE], tl.int32), 0
    while start < count:
        at = start + tl.arange(0, LINE)
        peaks = tl.maximum(peaks, _size_bits(tl.load(left + at, at < count, 0.0)))
        peaks = tl.maximum(peaks, _size_bits(tl.load(right + at, at < count, 0.0)))
        start += LINE
    is_finite, start = tl.max(peaks) < _INF_BITS, 0
    mean_squares = tl.zeros([LINE], tl.float32)
    while start < count:
        at = start + tl.arange(0, LINE)
        a, b = _fourth_root(left + at, at < count), _fourth_root(right + at, at < count)
        tl.store(left_factors + at, tl.where(is_finite, tl.div_rn(b, a), 1.0), at < count)
        tl.store(right_factors + at, tl.where(is_finite, tl.div_rn(a, b), 1.0), at < count)
        mean = tl.load(sums + at, at < count, 0.0) * tl.div_rn(b, a)
        mean_squares += mean * mean
        start += LINE
    squares, start = tl.sum(mean_squares), 0
    has_direction = is_finite & (squares > _LEAST_MEAN) & (_size_bits(squares) < _INF_BITS)
    while start < count:
        at = start + tl.arange(0, LINE)
        a, b = _fourth_root(left + at, at < count), _fourth_root(right + at, at < count)
        mean = tl.load(sums + at, at < count, 0.0) * tl.div_rn(b, a)
        unit = tl.div_rn(mean, tl.zeros_like(mean) + tl.sqrt_rn(squares))
        tl.store(direction + at, tl.where(has_direction, unit, 0.0), at < count)
        start += LINE


@triton.jit(do_not_specialize=["splits"])
def _find_shares(
    matrix: tl.tensor,
    factors: tl.tensor,
    direction: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    parts: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row, split, start, end = _area(depth, splits, span, ROWS)
    total = tl.zeros([ROWS], tl.float32)
    while start < end:
        at = tl.multiple_of(start, _BLOCK) + tl.arange(0, _BLOCK)
        weights = tl.load(direction + at, at < depth, 0.0)
        if factors is not None:
            weights *= tl.load(factors + at, at < depth, 0.0)
        places = matrix + row[:, None] * row_stride + at[None, :] * stride
        x = tl.load(places, (row < rows)[:, None] & (at < depth)[None, :], 0.0)
        total += tl.sum(x.to(tl.float32) * weights[None, :], 1)
        start += _BLOCK
    tl.store(parts + split * rows + row, total, row < rows)


@triton.jit
def _rotated(
    lines: tl.tensor,
    is_row: tl.tensor,
    stride: tl.tensor,
    factors: tl.tensor,
    direction: tl.tensor,
    share: tl.tensor,
    at: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Return one block of each row, smoothed and rotated."""
    bits = at & (at >> 3)
    sign = tl.where((bits ^ (bits >> 1) ^ (bits >> 2)) & 1 == 1, -0.125, 0.125)
    factor = sign
    if factors is not None:
        factor *= tl.load(factors + at, at < depth, 0.0)
    x = tl.load(lines[:, None] + at[None, :] * stride, is_row[:, None] & (at < depth)[None, :], 0.0)
    x = x.to(tl.float32) * factor[None, :]
    if direction is not None:
        x -= share[:, None] * (sign * tl.load(direction + at, at < depth, 0.0))[None, :]
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(x, [ROWS, _BLOCK // 2, 2]))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), 0, 2, 1), [ROWS, _BLOCK])
    return x


@triton.jit(do_not_specialize=["splits"])
def _find_peaks(
    matrix: tl.tensor,
    factors: tl.tensor,
    direction: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    shares: tl.tensor,
    peaks: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row, split, start, end = _area(depth, splits, span, ROWS)
    lines = matrix + row * row_stride
    share = 0.0 if shares is None else tl.load(shares + row, row < rows, 0.0)
    peak = tl.zeros([ROWS], tl.int32)
    while start < end:
        at = tl.multiple_of(start, _BLOCK) + tl.arange(0, _BLOCK)
        x = _rotated(lines, row < rows, stride, factors, direction, share, at, depth, ROWS)
        peak = tl.maximum(peak, tl.max(_size_bits(x), 1))
        start += _BLOCK
    tl.store(peaks + split * rows + row, peak, row < rows)


@triton.jit
def _float8_bits(x: tl.tensor) -> tl.tensor:
    """Round to E4M3 with integers, which cards without float8 can do too."""
    size = _size_bits(x)
    normal = (size - ((127 - 7) << 23) + 0x7FFFF + ((size >> 20) & 1)) >> 20
    tiny = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True)  # Such sums are 2^-9 apart.
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(tl.abs(x) < 0.015625, tiny, normal) | sign


@triton.jit(do_not_specialize=["splits"])
def _quantise(
    matrix: tl.tensor,
    factors: tl.tensor,
    direction: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    shares: tl.tensor,
    peaks: tl.tensor,
    values: tl.tensor,
    values_row_stride: tl.tensor,
    values_stride: tl.tensor,
    scales: tl.tensor,
    LARGEST: tl.constexpr,
    IS_FLOAT8: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, split, start, end = _area(depth, splits, span, ROWS)
    peak, other = tl.zeros([ROWS], tl.int32), split * 0
    while other < splits:
        peak = tl.maximum(peak, tl.load(peaks + other * rows + row, row < rows, 0))
        other += 1
    size = tl.maximum(peak.to(tl.float32, bitcast=True), _LEAST_PEAK)
    largest = tl.full([ROWS], LARGEST, tl.float32)
    nan = tl.full([ROWS], _NAN_BITS, tl.int32).to(tl.float32, bitcast=True)
    back = tl.where(peak < _INF_BITS, tl.div_rn(size, largest), nan)
    if split == 0:
        tl.store(scales + row, back, row < rows)
    scale = tl.div_rn(largest, size)
    lines = matrix + row * row_stride
    share = 0.0 if shares is None else tl.load(shares + row, row < rows, 0.0)
    while start < end:
        at = tl.multiple_of(start, _BLOCK) + tl.arange(0, _BLOCK)
        x = _rotated(lines, row < rows, stride, factors, direction, share, at, depth, ROWS)
        x *= scale[:, None]
        # Adding 1.5 * 2^23 rounds, to even, and leaves the integer in the sum's last bits.
        code = _float8_bits(x) if IS_FLOAT8 else (x + 12582912.0).to(tl.int32, bitcast=True)
        places = values + row[:, None] * values_row_stride + at[None, :] * values_stride
        tl.store(places, code.to(tl.int8), (row < rows)[:, None])
        start += _BLOCK


@triton.jit(do_not_specialize=["lines"])
def _rescale(
    sums: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    lines: tl.tensor,
    row_scales: tl.tensor,
    row_shares: tl.tensor,
    column_scales: tl.tensor,
    column_shares: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    LINE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row, at = program // lines, program % lines * LINE + tl.arange(0, LINE)
    x = tl.load(sums + row * stride + at, at < columns).to(tl.float32)
    x = x * tl.load(row_scales + row) * tl.load(column_scales + at, at < columns)
    if row_shares is not None:
        x += tl.load(row_shares + row) * tl.load(column_shares + at, at < columns)
    if bias is not None:
        x += tl.load(bias + at, at < columns)
    tl.store(out + row * columns + at, x.to(out.dtype.element_ty), at < columns)
