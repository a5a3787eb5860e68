"""Telling whether one op, given sound inputs, has done damage."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfwise.diagnosis import _measure, _ops
from halfwise.diagnosis._findings import (
    DATA,
    FORWARD,
    INVALID,
    OVERFLOW,
    ROUNDING,
    STALL,
    STEP,
    UNDERFLOW,
    UPDATE,
)
from halfwise.diagnosis._ops import Call
from halfwise.diagnosis._records import Record, Records, Suspect
from halfwise.diagnosis._sites import Site, Sites

# Relative errors that are damage, and not just rounding.
_KERNEL_ERROR = {torch.float16: 0.01, torch.bfloat16: 0.03}
_UNDERFLOW_ERROR, _SUM_ERROR, _VARIATION_ERROR = 0.05, 0.015, 0.1
_MOST_UNMOVED = 0.5
_ANGLE_ERROR = 0.25  # radians
_LARGE = 64.0
# One line that adds to its own result this often is a running sum.
_RUNNING_SUM = 4

_KEEPS_ZEROS = {"sqrt", "mul", "div", "add", "mean", "sum", "pow", "clamp_min", "clamp"}
_MAKES_ANGLES = {"mul", "div", "add", "sub", "outer"}


class Outcome(NamedTuple):
    """One tensor that a call wrote."""

    call: Call
    site: Site
    tensor: Tensor
    low: Tensor  # its values in half precision: the tensor itself, unless this is a forecast
    true: Tensor | None  # its values from the same inputs in a wider type, if they were computed
    dtype: torch.dtype  # what `low` was rounded to
    peak: float  # of `low`
    before: Tensor | None  # what a half tensor held, if the call added to it in place
    inputs_were_finite: bool | None  # known for a call that changed an input


class Causes:
    def __init__(self, records: Records, sites: Sites) -> None:
        self._records, self._sites = records, sites

    def find(self, outcome: Outcome) -> tuple[Suspect, Tensor | None] | None:
        """Return the damage, if any, with the true values if they are known."""
        if not math.isfinite(outcome.peak):
            return self._non_finite(outcome)
        if outcome.true is None or outcome.dtype not in _KERNEL_ERROR:
            return None
        if suspect := self._inexact(outcome, outcome.true):
            return suspect, outcome.true
        return self._running_sum(outcome, outcome.true)

    def certain(self, outcome: Outcome) -> Iterator[Suspect]:
        """Yield damage that is a finding wherever it goes next."""
        call, site, true = outcome.call, outcome.site, outcome.true
        if outcome.before is not None and true is not None and not site.is_backward:
            name = self._sites.weight_name(outcome.tensor)
            share = 0 if name is None else _measure.share_unmoved(outcome.before, outcome.low, true)
            if name is not None and share > _MOST_UNMOVED:
                path = name.rpartition(".")[0]
                place = site._replace(phase=STEP, module=path)
                yield Suspect(UPDATE, place, outcome.dtype, value=share, layers={path: share})
        if site.phase != FORWARD:
            return
        if true is not None and call.op.name in (*_ops.CASTS, "arange", "cumsum", "add"):
            yield from positions(outcome.low, true, site, outcome.dtype, outcome.peak)
        if call.op.name in _ops.WAVES:
            yield from self.angles(call, site)

    def angles(self, call: Call, site: Site) -> Iterator[Suspect]:
        angles = call.inputs[-1] if call.inputs else None
        record = None if angles is None else self._records.find(angles)
        coarse = record and record.coarse
        if angles is not None and not coarse and angles.itemsize == 2:
            coarse = site, angles.dtype
        if angles is not None and coarse and not (record and record.damage):
            largest = _measure.finite_peak(angles)
            if largest * torch.finfo(coarse[1]).eps / 2 > _ANGLE_ERROR:
                yield Suspect(ROUNDING, *coarse, "angles", largest, site.source)

    def mark(self, outcome: Outcome) -> None:
        """Note what is harmless now, but may explain damage further on."""
        call, site, name = outcome.call, outcome.site, outcome.call.op.name
        if site.is_backward:
            return
        given = self._given(call)
        flushed = coarse = None
        if outcome.dtype == torch.float16 and outcome.true is not None and not call.op.is_product:
            flushed = site if _measure.share_flushed(outcome.low, outcome.true) else None
        if not flushed and (call.op.moves or name in _KEEPS_ZEROS):
            flushed = next((record.flushed for record in given if record.flushed), None)
        is_outer = call.op.is_product and bool(call.inputs) and call.inputs[0].shape[-1:] == (1,)
        if call.op.moves or name in _MAKES_ANGLES or is_outer:
            coarse = next((record.coarse for record in given if record.coarse), None)
            if not coarse and outcome.tensor.itemsize == 2 and outcome.true is not None:
                is_exact = outcome.peak < 2049 and _is_small_and_whole(outcome.true)
                coarse = None if is_exact else (site, outcome.dtype)
            elif not coarse and outcome.tensor.itemsize > 2:
                halves = [t for t in call.inputs if t.itemsize == 2 and not _is_small_and_whole(t)]
                coarse = (site, halves[0].dtype) if halves else None
        if flushed or coarse or self._records.find(outcome.tensor):
            record = self._records.of(outcome.tensor)
            record.flushed, record.coarse = flushed, coarse

    def _given(self, call: Call) -> list[Record]:
        return [record for tensor in call.inputs if (record := self._records.find(tensor))]

    def _non_finite(self, outcome: Outcome) -> tuple[Suspect, Tensor | None] | None:
        call, site, low, dtype = outcome.call, outcome.site, outcome.low, outcome.dtype
        if suspect := overflow(outcome):
            return suspect, outcome.true
        if call.op.moves or call.has_infinite_literal():
            return None
        is_masked = _measure.only_masked(low)
        unsound = [t for t in call.inputs if not _measure.is_finite(t)]
        if outcome.inputs_were_finite or not unsound:
            flushed = next((record.flushed for record in self._given(call) if record.flushed), None)
            if flushed:
                return Suspect(UNDERFLOW, flushed, torch.float16, "zero", detail=site.label), None
            return Suspect(INVALID, site, dtype, is_mask=is_masked), None
        takes_mask = not call.op.is_product or "attention" in call.op.name
        for tensor in unsound:
            if (name := self._sites.weight_name(tensor)) is not None:
                is_overflow = tensor.dtype == torch.float16 and not tensor.isnan().any()
                kind = OVERFLOW if is_overflow else DATA
                return Suspect(kind, site, tensor.dtype, "weight", detail=name), None
            if not (takes_mask and _measure.only_masked(tensor)):
                counts = (
                    f"{int(tensor.isnan().sum()):,} NaN and {int(tensor.isinf().sum()):,} infinite"
                )
                detail = f"{counts} values in a tensor of shape {tuple(tensor.shape)}"
                return Suspect(DATA, site, dtype, detail=detail), None
        if is_masked or site.is_backward and not low.isnan().any():
            return None
        return Suspect(INVALID if "softmax" in call.op.name else DATA, site, dtype, "masked"), None

    def _inexact(self, outcome: Outcome, true: Tensor) -> Suspect | None:
        site, low, dtype, name = outcome.site, outcome.low, outcome.dtype, outcome.call.op.name
        error = _measure.error(low, true)
        if error > _KERNEL_ERROR[dtype]:
            if _measure.finite_peak(true) < 64 * torch.finfo(dtype).tiny:
                share = _measure.share_flushed(low, true)
                variant = "gradients" if site.is_backward else ""
                is_lost = error > _UNDERFLOW_ERROR
                return Suspect(UNDERFLOW, site, dtype, variant, share) if is_lost else None
            if error < math.inf:
                return Suspect(STALL, site, dtype, value=error, detail=_worst(low, true))
        is_large = site.phase == FORWARD and _LARGE < outcome.peak < 1e30
        if (
            is_large
            and name in (*_ops.CASTS, "add", "sub", "linspace", "arange")
            and low.numel() > 1
        ):
            lost = _measure.error(low, true, about_mean=True)
            if _VARIATION_ERROR < lost < math.inf and true.min() < true.max():
                return Suspect(
                    ROUNDING, site, dtype, value=outcome.peak, detail=f"{min(lost, 1):.0%}"
                )
        return None

    def _running_sum(self, outcome: Outcome, true: Tensor) -> tuple[Suspect, Tensor] | None:
        """Each addition of a long loop rounds once, and yet the sum stalls."""
        site = outcome.site
        if outcome.call.op.name not in ("add", "sub") or site.phase == STEP:
            return None
        runs = (record.sums for record in self._given(outcome.call) if record.sums)
        _, count, lost = next((run for run in runs if run[0] == site), (site, 0, None))
        if count >= _RUNNING_SUM and self._sites.weight_name(outcome.tensor) is None:
            rounding = true - outcome.low
            lost = rounding if lost is None or lost.shape != true.shape else lost + rounding
            total = outcome.low + lost
            if _SUM_ERROR < (error := _measure.error(outcome.low, total)) < math.inf:
                detail = _worst(outcome.low, total)
                return Suspect(STALL, site, outcome.dtype, "loop", error, detail), total
        self._records.of(outcome.tensor).sums = site, count + 1, lost
        return None


def overflow(outcome: Outcome) -> Suspect | None:
    """Return the overflow, if some value is finite in truth but not in the result."""
    if outcome.true is None:
        return None
    lost = outcome.true[~outcome.low.isfinite() & outcome.true.isfinite()]
    if not lost.numel():
        return None
    largest, op = _measure.peak(lost), outcome.call.op
    variant = "" if largest > torch.finfo(outcome.dtype).max else "inside"
    is_mask = not op.is_product and not outcome.site.is_backward and lost.max().item() < 0
    return Suspect(OVERFLOW, outcome.site, outcome.dtype, variant, largest, is_mask=is_mask)


def positions(
    low: Tensor, true: Tensor, site: Site, dtype: torch.dtype, peak: float
) -> Iterator[Suspect]:
    """Yield the loss of consecutive integers, if rounding has merged many."""
    if dtype.itemsize == 2 and peak > 2 / torch.finfo(dtype).eps and _measure.is_count(true):
        left, given = (t.flatten()[-65536:].unique().numel() for t in (low, true))
        if left < 0.9 * given:
            yield Suspect(ROUNDING, site, dtype, "positions", peak, f"{left:,} of {given:,}")


def _is_small_and_whole(tensor: Tensor) -> bool:
    return tensor.numel() <= 1 << 16 and _measure.is_whole(tensor)


def _worst(low: Tensor, true: Tensor) -> str:
    place = int((true - low).abs().nan_to_num(0, 0).argmax())
    return f"{low.flatten()[place].item():.6g} where the true value is {true.flatten()[place].item():.6g}"
