"""Telling whether one op, given undamaged inputs, has done damage."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfwise.diagnosis import _measure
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
from halfwise.diagnosis._ops import OpCall
from halfwise.diagnosis._records import Record, Records, Suspect
from halfwise.diagnosis._sites import Site, Sites
from halfwise.policy import Trait

# Relative errors that are damage, and not just rounding.
_KERNEL_ERROR = {torch.float16: 0.01, torch.bfloat16: 0.03}
_UNDERFLOW_ERROR, _SUM_ERROR, _VARIATION_ERROR = 0.05, 0.015, 0.1
_MOST_UNMOVED = 0.5
_ANGLE_ERROR = 0.25  # radians
_LARGE = 64.0
# One line that adds to its own result this often is a running sum.
_RUNNING_SUM = 4

# Damage, with the true values if they are known.
Found = tuple[Suspect, Tensor | None]


class Outcome(NamedTuple):
    """One tensor that a call wrote."""

    call: OpCall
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

    def find(self, outcome: Outcome) -> Found | None:
        """Return the damage, if any."""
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
                variant = "" if site.phase == STEP else "by hand"
                yield Suspect(UPDATE, place, outcome.dtype, variant, share, layers={path: share})
        if site.phase != FORWARD:
            return
        if true is not None and call.op.name in ("to", "copy", "arange", "cumsum", "add"):
            yield from positions(outcome.low, true, site, outcome.dtype, outcome.peak)
        if "batch_norm" in call.op.name:
            yield from _running_variance(call, site)
        if call.op.name in Trait.READS_ANGLES:
            yield from self.angles(call, site)

    def angles(self, call: OpCall, site: Site) -> Iterator[Suspect]:
        angles = call.inputs[-1] if call.inputs else None
        record = None if angles is None else self._records.find(angles)
        coarse = record and record.coarse
        if angles is not None and not coarse and angles.itemsize == 2:
            coarse = site, angles.dtype, True
        if angles is not None and coarse and not (record and record.damage):
            largest = _measure.finite_peak(angles)
            if largest * torch.finfo(coarse[1]).eps / 2 > _ANGLE_ERROR:
                variant = "stored angles" if coarse[2] else "angles"
                yield Suspect(ROUNDING, *coarse[:2], variant, largest, site.source)

    def mark(self, outcome: Outcome) -> None:
        """Note what is harmless now, but may explain damage further on."""
        call, site, name = outcome.call, outcome.site, outcome.call.op.name
        if site.is_backward:
            return
        given = self._given(call)
        flushed = coarse = None
        if outcome.dtype == torch.float16 and outcome.true is not None and not call.op.is_product:
            flushed = site if _measure.share_flushed(outcome.low, outcome.true) else None
        if not flushed and (call.op.moves or name in Trait.KEEPS_ZEROS):
            flushed = next((record.flushed for record in given if record.flushed), None)
        is_outer = call.op.is_product and bool(call.inputs) and call.inputs[0].shape[-1:] == (1,)
        if call.op.moves or name in Trait.ARITHMETIC or name == "outer" or is_outer:
            coarse = next((record.coarse for record in given if record.coarse), None)
            if not coarse and outcome.tensor.itemsize == 2 and outcome.true is not None:
                is_exact = _is_exact(outcome.true, outcome.dtype)
                coarse = None if is_exact else (site, outcome.dtype, not call.op.is_cast)
            elif not coarse and outcome.tensor.itemsize > 2:
                halves = [t for t in call.inputs if t.itemsize == 2 and not _is_exact(t, t.dtype)]
                coarse = (site, halves[0].dtype, True) if halves else None
        saturated = (site, outcome.dtype) if _saturates(outcome) else None
        if not saturated and (call.op.moves or name in Trait.KEEPS_ZEROS or name == "sub"):
            saturated = next((record.saturated for record in given if record.saturated), None)
        if flushed or coarse or saturated or self._records.find(outcome.tensor):
            record = self._records.of(outcome.tensor)
            record.flushed, record.coarse, record.saturated = flushed, coarse, saturated

    def _given(self, call: OpCall) -> list[Record]:
        return [record for tensor in call.inputs if (record := self._records.find(tensor))]

    def _non_finite(self, outcome: Outcome) -> Found | None:
        call, site, low, dtype = outcome.call, outcome.site, outcome.low, outcome.dtype
        if suspect := overflow(outcome):
            return suspect, outcome.true
        if call.op.moves or call.has_literal_beyond(math.inf):
            is_read = call.op.name in ("to", "embedding") and not site.is_loading
            is_bad = is_read and not _measure.only_masked(low)
            return self._bad_weight(call.inputs[0], site) if is_bad and call.inputs else None
        is_masked = _measure.only_masked(low)
        unsound = [t for t in call.inputs if not _measure.is_finite(t)]
        if outcome.inputs_were_finite or not unsound:
            for record in self._given(call):
                if record.saturated:
                    return Suspect(ROUNDING, *record.saturated, "one", 1.0, site.label), None
                if place := record.flushed:
                    return Suspect(UNDERFLOW, place, torch.float16, "zero", detail=site.label), None
            if outcome.true is None and dtype.itemsize == 2:
                return Suspect(OVERFLOW, site, dtype, "unknown"), None
            return Suspect(INVALID, site, dtype, is_mask=is_masked), None
        takes_mask = not call.op.is_product or "attention" in call.op.name
        for tensor in unsound:
            if found := self._bad_weight(tensor, site):
                return found
            if not (takes_mask and _measure.only_masked(tensor)):
                return Suspect(DATA, site, dtype, detail=_measure.non_finite(tensor)), None
        if is_masked or (site.is_backward and not low.isnan().any()):
            return None
        return Suspect(INVALID if "softmax" in call.op.name else DATA, site, dtype, "masked"), None

    def _bad_weight(self, tensor: Tensor, site: Site) -> tuple[Suspect, None] | None:
        if (name := self._sites.weight_name(tensor)) is None:
            return None
        kind = OVERFLOW if tensor.dtype == torch.float16 and not tensor.isnan().any() else DATA
        name = name or f"of shape {tuple(tensor.shape)}"
        return Suspect(kind, site, tensor.dtype, "weight", detail=name), None

    def _inexact(self, outcome: Outcome, true: Tensor) -> Suspect | None:
        site, low, dtype, name = outcome.site, outcome.low, outcome.dtype, outcome.call.op.name
        error = _measure.error(low, true)
        if error > _KERNEL_ERROR[dtype]:
            if _measure.finite_peak(true) < 64 * torch.finfo(dtype).tiny:
                share = _measure.share_flushed(low, true)
                variant = "gradients" if site.is_backward else ""
                # A norm's mean may well be next to nothing.
                is_statistic = "_norm" in name and low.numel() < outcome.call.inputs[0].numel()
                is_lost = error > _UNDERFLOW_ERROR and (site.is_backward or not is_statistic)
                return Suspect(UNDERFLOW, site, dtype, variant, share) if is_lost else None
            if error < math.inf:
                return Suspect(STALL, site, dtype, value=error, detail=_measure.worst(low, true))
        is_large = site.phase == FORWARD and _LARGE < outcome.peak < 1e30
        if (
            is_large
            and name in ("to", "copy", "add", "sub", "linspace", "arange")
            and low.numel() > 1
            and self._run_so_far(outcome)[0] < _RUNNING_SUM
        ):
            lost = _measure.error(low, true, about_mean=True)
            if _VARIATION_ERROR < lost < math.inf and true.min() < true.max():
                return Suspect(
                    ROUNDING, site, dtype, value=outcome.peak, detail=f"{min(lost, 1):.0%}"
                )
        return None

    def _run_so_far(self, outcome: Outcome) -> tuple[int, Tensor | None]:
        runs = (record.sums for record in self._given(outcome.call) if record.sums)
        return next((run[1:] for run in runs if run[0] == outcome.site), (0, None))

    def _running_sum(self, outcome: Outcome, true: Tensor) -> tuple[Suspect, Tensor] | None:
        """Each addition of a long loop rounds once, and yet the sum stalls."""
        site = outcome.site
        if outcome.call.op.name not in ("add", "sub") or site.phase == STEP:
            return None
        count, lost = self._run_so_far(outcome)
        if count >= _RUNNING_SUM and self._sites.weight_name(outcome.tensor) is None:
            rounding = true - outcome.low
            lost = rounding if lost is None or lost.shape != true.shape else lost + rounding
            total = outcome.low + lost
            if _SUM_ERROR < (error := _measure.error(outcome.low, total)) < math.inf:
                detail = _measure.worst(outcome.low, total)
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
    largest = _measure.peak(lost)
    variant = "" if largest > torch.finfo(outcome.dtype).max else "inside"
    is_mask = lost.max().item() < 0 and _may_mask(outcome)
    return Suspect(OVERFLOW, outcome.site, outcome.dtype, variant, largest, is_mask=is_mask)


def _may_mask(outcome: Outcome) -> bool:
    """A mask starts from a huge constant. Ordinary values that grow too negative are not one."""
    call, huge = outcome.call, torch.finfo(outcome.dtype).max / 2
    if call.op.is_product or call.op.name in Trait.TOTALS or outcome.site.is_backward:
        return False
    given = [outcome.before if t is outcome.tensor else t for t in call.inputs]
    peaks = (_measure.finite_peak(tensor) for tensor in given if tensor is not None)
    return call.has_literal_beyond(huge) or any(peak >= huge for peak in peaks)


def _running_variance(call: OpCall, site: Site) -> Iterator[Suspect]:
    """An infinite running variance shows in no result until evaluation, where it gives zeros."""
    stored = call.named.get("running_var")
    is_half = stored is not None and stored.dtype == torch.float16
    if stored is None or not is_half or _measure.peak(stored) != math.inf:
        return
    x = call.inputs[0]
    if not call.named.get("training", "no_training" not in call.op.name):
        yield Suspect(OVERFLOW, site, stored.dtype, "weight", detail="running_var")
    elif _measure.is_finite(x):
        variance = _measure.peak(x.float().transpose(0, 1).flatten(1).var(1))
        yield Suspect(OVERFLOW, site, stored.dtype, "variance", variance)


def _saturates(outcome: Outcome) -> bool:
    """Tell whether values just short of 1 were rounded to it."""
    low, true = outcome.low, outcome.true
    if outcome.peak != 1 or true is None or outcome.call.op.name not in Trait.NEARS_ONE:
        return False
    return outcome.dtype.itemsize == 2 and bool(((low.abs() == 1) & (true.abs() < 1)).any())


def positions(
    low: Tensor, true: Tensor, site: Site, dtype: torch.dtype, peak: float
) -> Iterator[Suspect]:
    """Yield the loss of consecutive integers, if rounding has merged many."""
    if dtype.itemsize == 2 and peak > 2 / torch.finfo(dtype).eps and _measure.is_count(true):
        left, given = (t.flatten()[-65536:].unique().numel() for t in (low, true))
        if left < 0.9 * given:
            yield Suspect(ROUNDING, site, dtype, "positions", peak, f"{left:,} of {given:,}")


def _is_exact(tensor: Tensor, half: torch.dtype) -> bool:
    """Tell whether these are a few integers, in the range where a half type has them all."""
    is_whole = tensor.numel() <= 1 << 16 and _measure.is_whole(tensor)
    return is_whole and _measure.peak(tensor) <= 2 / torch.finfo(half).eps
