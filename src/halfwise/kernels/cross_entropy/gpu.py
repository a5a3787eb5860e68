"""Cross-entropy, with one pass over the logits in each direction.

Rows of a vocabulary such as 50,257 start at odd addresses. So each row is cut into a body of whole
groups of eight elements, which gets wide loads, and the few elements at its two edges.
"""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from halfwise.kernels._triton.launch import (
    INTERPRETED,
    WITH_ASSERTS,
    Launch,
    ceil_div,
    power_of_two,
    run,
)

TILE = 2048
_OPTIONS = {"num_warps": 4, **WITH_ASSERTS}
_INTERPRETED = tl.constexpr(INTERPRETED)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def cross_entropy_forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor] | None:
    rows = logits.shape[0]
    losses = torch.empty(rows, dtype=torch.float32, device=logits.device)
    stats = torch.empty((rows, 3), dtype=torch.float32, device=logits.device)
    if type(losses) is not Tensor:  # Under a fake tensor mode.
        return None
    height, width = _tile(logits)
    problem = _problem(logits, target, weight, ignore_index, smoothing)
    arguments = (*problem, stats, losses, smoothing != 0, height, width)
    launch = Launch(_forward, ceil_div(rows, height), arguments, _OPTIONS)
    return (losses, stats) if run(logits.device, launch) else None


def cross_entropy_backward(
    grad_losses: Tensor,
    stats: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    out: Tensor | None = None,
) -> Tensor | None:
    if out is None:
        out = torch.empty(logits.shape, dtype=logits.dtype, device=logits.device)
    if type(out) is not Tensor:
        return None
    rows, classes = logits.shape
    height, width = _tile(logits)
    problem = _problem(logits, target, weight, ignore_index, smoothing)
    weight_total = weight.detach().float().sum() if smoothing and weight is not None else None
    grad_losses = grad_losses.float()
    saved = stats.float().contiguous(), grad_losses, grad_losses.stride(0), weight_total
    # Triton reads in vectors only if it is told that the two strides differ by a multiple of 16.
    shift = problem[0].stride(0) - out.stride(0)
    arguments = (*problem, *saved, out, shift, smoothing != 0, height, width)
    programs = ceil_div(rows, height) * ceil_div(classes, width)
    return out if run(logits.device, Launch(_backward, programs, arguments, _OPTIONS)) else None


def _tile(logits: Tensor) -> tuple[int, int]:
    width = min(max(power_of_two(logits.shape[1]), 16), TILE)
    return TILE // width, width


def _problem(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Any, ...]:
    if logits.stride(1) != 1:
        logits = logits.detach().contiguous()
    if weight is not None:
        weight = weight.detach().float().contiguous()
    rows, classes = logits.shape
    sizes = rows, classes, logits.stride(0) - classes
    shares = float(1 - smoothing), float(smoothing / classes)
    return logits, *sizes, target.contiguous(), weight, int(ignore_index), *shares


@triton.jit(do_not_specialize=["rows", "classes", "target", "ignore_index"])
def _forward(
    logits: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    gap: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    ignore_index: tl.tensor,
    hard_share: tl.tensor,
    soft_share: tl.tensor,
    stats: tl.tensor,
    losses: tl.tensor,
    SMOOTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    label, counted, valid = _labels(target, row, rows, classes, ignore_index)
    start = row * classes + row * gap
    body, end, edges, on_edge = _cut(start, classes)

    # A finite first peak keeps a leading run of -inf from making NaN.
    zero = tl.zeros([HEIGHT, 1], tl.float32)
    sums = zero + _LOWEST, zero, zero, zero
    sums = _gather(sums, logits + edges, edges - start, on_edge & valid, label, weight, SMOOTH)
    done = tl.zeros([], classes.dtype)
    while classes - done > 0:
        lanes = tl.multiple_of(done, WIDTH) + tl.arange(0, WIDTH)[None, :]
        live = (lanes < (end - body).to(classes.dtype)) & valid
        columns = (body - start).to(classes.dtype) + lanes
        sums = _gather(sums, logits + body + lanes, columns, live, label, weight, SMOOTH)
        done += WIDTH
    peak, others, depth, mass = sums

    own = tl.load(logits + start + label, valid, 0.0).to(tl.float32) - peak
    total = others + _exp(own)
    log_total = _log1p(tl.where(own == 0, others, total - 1))
    loss = (log_total - own) * _weights(weight, label, valid)
    if SMOOTH:
        loss = hard_share * loss + soft_share * (log_total * mass + depth)
    loss = tl.where(valid, loss, tl.where(counted, float("nan"), 0.0))
    tl.store(losses + row, loss, row < rows)
    tl.store(stats + row * 3, peak, row < rows)
    tl.store(stats + row * 3 + 1, total, row < rows)
    tl.store(stats + row * 3 + 2, others, row < rows)


@triton.jit
def _gather(
    sums: tl.tuple,
    pointers: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    label: tl.tensor,
    weight: tl.tensor,
    SMOOTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add logits to the sums. `depth` sums `weight * (peak - logit)`, and `mass` the weights."""
    old_peak, others, depth, mass = sums
    x = tl.load(pointers, live, -float("inf")).to(tl.float32)
    peak = tl.maximum(old_peak, tl.max(x, 1, keep_dims=True))
    terms = tl.where(columns == label, 0.0, _exp(x - peak))
    others = others * _exp(old_peak - peak) + tl.sum(terms, 1, keep_dims=True)
    if SMOOTH:
        weights = _weights(weight, columns, live)
        depth += tl.where(mass == 0, 0.0, mass * (peak - old_peak))
        depth += tl.sum(tl.where(live, weights * (peak - x), 0.0), 1, keep_dims=True)
        mass += tl.sum(tl.where(live, weights, 0.0), 1, keep_dims=True)
    return peak, others, depth, mass


@triton.jit(do_not_specialize=["rows", "classes", "target", "ignore_index", "grads", "grad_stride"])
def _backward(
    logits: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    gap: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    ignore_index: tl.tensor,
    hard_share: tl.tensor,
    soft_share: tl.tensor,
    stats: tl.tensor,
    grads: tl.tensor,
    grad_stride: tl.tensor,
    weight_total: tl.tensor,
    out: tl.tensor,
    shift: tl.tensor,
    SMOOTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pieces = (classes - 1) // WIDTH + 1
    piece = tl.program_id(0) % pieces
    row = (tl.program_id(0) // pieces).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    label, counted, valid = _labels(target, row, rows, classes, ignore_index)
    peak = tl.load(stats + row * 3, valid, 0.0)
    total = tl.load(stats + row * 3 + 1, valid, 1.0)
    others = tl.load(stats + row * 3 + 2, valid, 0.0)
    grad = tl.load(grads + row * grad_stride, valid, 0.0)

    hard = _weights(weight, label, valid) * hard_share
    soft_total = 0.0
    if SMOOTH:
        mass = classes.to(tl.float32) if weight is None else tl.load(weight_total)
        soft_total = mass * soft_share
    # The gradient is exp(logit - peak) * scale - offset, with other factors at the target.
    inverse = tl.div_rn(1.0, total)
    factors = (hard + soft_total) * inverse, soft_total * inverse, hard * (others * inverse)
    grad = tl.where(counted & ~valid, float("nan"), grad)
    facts = peak, grad, label, valid, soft_share, factors

    start = row * classes + row * (gap - shift)
    source = logits + row * shift
    body, end, edges, on_edge = _cut(start, classes)
    lanes = piece * WIDTH + tl.arange(0, WIDTH)[None, :]
    live = (lanes < (end - body).to(classes.dtype)) & (row < rows)
    columns = (body - start).to(classes.dtype) + lanes
    _write(out + body + lanes, source + body + lanes, columns, live, facts, weight, SMOOTH)
    if piece == 0:
        on_edge &= row < rows
        _write(out + edges, source + edges, edges - start, on_edge, facts, weight, SMOOTH)


@triton.jit
def _write(
    out: tl.tensor,
    pointers: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    facts: tl.tuple,
    weight: tl.tensor,
    SMOOTH: tl.constexpr,
) -> None:
    """Write gradients. An ignored row is not read, so its own are zero whatever it holds."""
    peak, grad, label, valid, soft_share, factors = facts
    scale, own_scale, own_offset = factors
    e = _exp(tl.load(pointers, live & valid, 0.0).to(tl.float32) - peak)
    result = tl.where(columns == label, e * own_scale - own_offset, e * scale)
    if SMOOTH:
        result -= _weights(weight, columns, live & valid) * soft_share
    tl.store(out, (result * grad).to(out.dtype.element_ty), live)


@triton.jit
def _labels(
    target: tl.tensor, row: tl.tensor, rows: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the targets, which of them count, and which of those are in range."""
    label = tl.load(target + row, row < rows, 0)
    counted = (row < rows) & (label != ignore_index)
    valid = counted & (label >= 0) & (label < classes)
    tl.device_assert(valid == counted, "cross_entropy: a target is out of range for the classes")
    return tl.where(valid, label, 0).to(classes.dtype), counted, valid


@triton.jit
def _cut(start: tl.tensor, classes: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return where each row's body starts and ends, and the offsets and mask of its edges."""
    stop = start + classes
    body = (start + 7) // 8 * 8
    end = tl.maximum(stop // 8, body // 8) * 8
    lanes = tl.arange(0, 16)[None, :]
    edges = tl.where(lanes < 8, body - 8, end - 8) + lanes
    return body, end, edges, (edges >= start) & (edges < stop)


@triton.jit
def _weights(weight: tl.tensor, columns: tl.tensor, live: tl.tensor) -> tl.tensor:
    return 1.0 if weight is None else tl.load(weight + columns, live, 0.0)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    # On a GPU, the error of tl.exp grows with its argument. The interpreter has no libdevice.
    return tl.exp(x) if _INTERPRETED else libdevice.exp(x)


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """Return `log(1 + x)`, corrected for the rounding of that sum."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * tl.div_rn(x, rounded - 1))
