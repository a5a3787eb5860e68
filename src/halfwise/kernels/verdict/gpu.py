"""These read a number for each tensor or each channel, so one program can do a whole reduction."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

from halfwise.kernels._triton.launch import Launch, ceil_div, run

_BLOCK = 2048


def summarise(
    norms: Tensor, evidence: Tensor, loss_is_finite: Tensor, scale: Tensor, limit: float
) -> tuple[Tensor, Tensor, Tensor] | None:
    is_good, clip = (norms.new_empty((), dtype=dtype) for dtype in (torch.bool, torch.float32))
    results = is_good, norms.new_empty(4), clip
    if type(clip) is not Tensor:  # Under a fake tensor mode.
        return None
    inputs = norms, norms.numel(), evidence, evidence.numel(), loss_is_finite, scale, float(limit)
    launch = Launch(_summarise, 1, (*inputs, *results, _BLOCK), {})
    return results if run(norms.device, launch) else None


def move_scale(
    scale: Tensor,
    good_steps: Tensor,
    is_good: Tensor,
    overflowed: Tensor,
    limits: tuple[float, float],
    growth_interval: int,
) -> bool:
    arguments = scale, good_steps, is_good, overflowed, *map(float, limits), growth_interval
    return run(scale.device, Launch(_move_scale, 1, arguments, {"num_warps": 1}))


def stayed_finite(before: Tensor, after: Tensor) -> Tensor | None:
    out = before.new_empty((), dtype=torch.bool)
    launch = Launch(_stayed_finite, 1, (before, after, before.numel(), out, _BLOCK), {})
    return out if type(out) is Tensor and run(before.device, launch) else None


def restored(now: Tensor, before: Tensor, after: Tensor, keeps: Tensor) -> Tensor | None:
    out, count = torch.empty_like(now), now.numel()
    arguments = now, before, after, keeps, count, out, _BLOCK
    launch = Launch(_restore, ceil_div(count, _BLOCK), arguments, {})
    return out if type(out) is Tensor and run(now.device, launch) else None


@triton.jit(do_not_specialize=["norm_count", "evidence_count"])
def _summarise(
    norms: tl.tensor,
    norm_count: tl.tensor,
    evidence: tl.tensor,
    evidence_count: tl.tensor,
    loss_is_finite: tl.tensor,
    scale: tl.tensor,
    limit: tl.float64,
    is_good: tl.tensor,
    figures: tl.tensor,
    clip: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    squares, faults = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.int32)
    first = tl.zeros([], tl.int64)
    while first < tl.maximum(norm_count, evidence_count):
        at = first + tl.arange(0, BLOCK)
        values = tl.load(norms + at, at < norm_count, 0.0)
        squares += values * values
        faults |= _is_faulty(tl.load(evidence + at, at < evidence_count, 0.0))
        first += BLOCK
    has_loss = tl.load(loss_is_finite).to(tl.int32)
    good = tl.where(tl.max(faults) == 0, has_loss, 0)
    norm = tl.sqrt(tl.sum(squares))
    tl.store(is_good, good != 0)
    tl.store(figures, good.to(tl.float64))
    tl.store(figures + 1, has_loss.to(tl.float64))
    tl.store(figures + 2, tl.load(scale).to(tl.float64))
    tl.store(figures + 3, norm)
    factor = limit / (norm + 1e-6)
    tl.store(clip, tl.where(factor > 1, 1.0, factor).to(tl.float32))


@triton.jit(do_not_specialize=["growth_interval"])
def _move_scale(
    scale: tl.tensor,
    good_steps: tl.tensor,
    is_good: tl.tensor,
    overflowed: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    growth_interval: tl.tensor,
) -> None:
    steps = tl.load(good_steps) + tl.load(is_good).to(tl.int64)
    grows, shrinks = steps >= growth_interval, tl.load(overflowed).to(tl.int32) != 0
    value = tl.load(scale) * tl.where(shrinks, 0.5, tl.where(grows, 2.0, 1.0))
    tl.store(scale, tl.minimum(tl.maximum(value, floor), ceiling))
    tl.store(good_steps, tl.where(grows | shrinks, 0, steps))


@triton.jit(do_not_specialize=["count"])
def _stayed_finite(
    before: tl.tensor, after: tl.tensor, count: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr
) -> None:
    faults = tl.zeros([BLOCK], tl.int32)
    first = tl.zeros([], tl.int64)
    while first < count:
        at = first + tl.arange(0, BLOCK)
        old, new = tl.load(before + at, at < count, 0.0), tl.load(after + at, at < count, 0.0)
        faults |= tl.where(_is_faulty(old) == 0, _is_faulty(new), 0)
        first += BLOCK
    tl.store(out, tl.max(faults) == 0)


@triton.jit(do_not_specialize=["count"])
def _restore(
    now: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    keeps: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    values = tl.load(now + at, live)
    if tl.load(keeps).to(tl.int32) == 0:
        values = tl.where(values == tl.load(after + at, live), tl.load(before + at, live), values)
    tl.store(out + at, values, live)


@triton.jit
def _is_faulty(values: tl.tensor) -> tl.tensor:
    """Return 1 for NaN and for either infinity, and 0 for the rest."""
    return tl.where(tl.abs(values) < float("inf"), 0, 1)
