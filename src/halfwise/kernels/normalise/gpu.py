"""The norms for which CUDA's own kernels would need float32 copies.

Those are layer and RMS norm with parameters of another type than the input's, and the gradient of
a batch norm whose channels do not come last. No kernel here uses atomics.
"""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfwise.kernels._triton.launch import Launch, ceil_div, power_of_two, run
from halfwise.kernels.normalise.gpu_batch import batch_backward as batch_backward
from halfwise.kernels.normalise.reference import Grads, Normalised, RowNorm

TILE = 2048
# A program holds whole rows in its registers.
_WIDEST = 16_384
# Each program of the backward pass writes sums of its own, so it should have rows enough.
_MOST_PROGRAMS, _LEAST_ROWS = 512, 16
_PARTS, _COLUMNS = 64, 32


def rows_forward(
    plan: RowNorm, input: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Normalised | None:
    rows, width, height, padded = _tiling(plan, input)
    out, rstd = torch.empty_like(input), input.new_empty(rows, dtype=torch.float32)
    if width > _WIDEST or type(out) is not Tensor:  # It is not under a fake tensor mode.
        return None
    mean = torch.empty_like(rstd) if plan.centred else None
    numbers = rows, width, float(width), float(plan.eps), height, padded
    arguments = (input, weight, bias, out, mean, rstd, *numbers)
    launch = Launch(_rows_forward, ceil_div(rows, height), arguments, _options(height * padded))
    return (out, mean, rstd) if run(input.device, launch) else None


def rows_backward(
    plan: RowNorm,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    wanted: Sequence[bool],
) -> Grads | None:
    rows, width, height, padded = _tiling(plan, input)
    has_sums = wanted[1] or wanted[2]
    programs = ceil_div(rows, height)
    if has_sums:
        programs = min(programs, ceil_div(rows, _LEAST_ROWS), _MOST_PROGRAMS)
    parts = rstd.new_empty((programs * has_sums, 2, width))
    if width > _WIDEST or type(parts) is not Tensor:
        return None
    by_input = torch.empty_like(input) if wanted[0] else None
    totals = [rstd.new_empty(plan.shape) if is_wanted else None for is_wanted in wanted[1:]]
    tensors = grad, input, weight, mean, rstd, by_input, parts if has_sums else None
    arguments = (*tensors, rows, width, float(width), height, padded)
    launches = [Launch(_rows_backward, programs, arguments, _options(height * padded))]
    if has_sums:
        summing = (parts, *totals, programs, width, _PARTS, _COLUMNS)
        launches.append(Launch(_sum_parts, ceil_div(width, _COLUMNS), summing, {}))
    return (by_input, *totals) if run(input.device, *launches) else None


def _tiling(plan: RowNorm, input: Tensor) -> tuple[int, int, int, int]:
    """Return the number of rows and their width, and the same for a tile."""
    width = math.prod(plan.shape)
    padded = max(power_of_two(width), 2)
    return input.numel() // width, width, max(TILE // padded, 1), padded


def _options(tile: int) -> dict[str, int]:
    """Give a thread eight elements, which is one wide load, while there are threads to be had."""
    return {"num_warps": min(tile // 256, 16)}


@triton.jit(do_not_specialize=["rows"])
def _rows_forward(
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at, live = row * width + column, (row < rows) & (column < width)
    x = tl.load(input + at, live, 0.0).to(tl.float32)
    if means is not None:
        mean = tl.div_rn(tl.sum(x, 1, keep_dims=True), count)
        tl.store(means + row, mean, row < rows)
        x = tl.where(live, x - mean, 0.0)
    variance = tl.div_rn(tl.sum(x * x, 1, keep_dims=True), count)
    rstd = tl.div_rn(1.0, tl.sqrt_rn(variance + eps))
    tl.store(rstds + row, rstd, row < rows)
    y = x * rstd
    if weight is not None:
        y *= tl.load(weight + column, column < width, 0.0)
    if bias is not None:
        y += tl.load(bias + column, column < width, 0.0)
    tl.store(out + at, y.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["rows"])
def _rows_backward(
    grad: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    by_input: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)[None, :]
    scale = 1.0 if weight is None else tl.load(weight + column, column < width, 0.0)
    by_weight = tl.zeros([HEIGHT, WIDTH], tl.float32)
    by_bias = tl.zeros([HEIGHT, WIDTH], tl.float32)
    first = program * HEIGHT
    while first < rows:
        row = first + tl.arange(0, HEIGHT)[:, None]
        at, live = row * width + column, (row < rows) & (column < width)
        g = tl.load(grad + at, live, 0.0).to(tl.float32)
        x = tl.load(input + at, live, 0.0).to(tl.float32)
        if means is not None:
            x = tl.where(live, x - tl.load(means + row, row < rows, 0.0), 0.0)
        rstd = tl.load(rstds + row, row < rows, 0.0)
        z = x * rstd
        by_weight += g * z
        by_bias += g
        if by_input is not None:
            h = g * scale
            result = h - z * tl.div_rn(tl.sum(h * z, 1, keep_dims=True), count)
            if means is not None:
                result -= tl.div_rn(tl.sum(h, 1, keep_dims=True), count)
            tl.store(by_input + at, (result * rstd).to(by_input.dtype.element_ty), live)
        first += tl.num_programs(0).to(tl.int64) * HEIGHT
    if parts is not None:
        own = parts + program * 2 * width + column
        tl.store(own, tl.sum(by_weight, 0, keep_dims=True), column < width)
        tl.store(own + width, tl.sum(by_bias, 0, keep_dims=True), column < width)


@triton.jit(do_not_specialize=["count"])
def _sum_parts(
    parts: tl.tensor,
    by_weight: tl.tensor,
    by_bias: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    weights = tl.zeros([HEIGHT, WIDTH], tl.float32)
    biases = tl.zeros([HEIGHT, WIDTH], tl.float32)
    first = tl.zeros([], tl.int64)
    while first < count:
        part = first + tl.arange(0, HEIGHT)[:, None]
        at, live = parts + part * 2 * width + column, (part < count) & (column < width)
        weights += tl.load(at, live, 0.0)
        biases += tl.load(at + width, live, 0.0)
        first += HEIGHT
    if by_weight is not None:
        tl.store(by_weight + column, tl.sum(weights, 0, keep_dims=True), column < width)
    if by_bias is not None:
        tl.store(by_bias + column, tl.sum(biases, 0, keep_dims=True), column < width)
