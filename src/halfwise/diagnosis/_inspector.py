"""Examining one call: running it again in a wider type, and judging what it wrote."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwise.diagnosis import _causes, _forecast, _measure
from halfwise.diagnosis._causes import Causes, Found, Outcome
from halfwise.diagnosis._choices import Choices
from halfwise.diagnosis._findings import DATA, FORWARD, INVALID, OVERFLOW, STEP
from halfwise.diagnosis._ledger import Ledger
from halfwise.diagnosis._magnified import magnified
from halfwise.diagnosis._magnitudes import Layers
from halfwise.diagnosis._ops import OpCall, floats, is_examinable
from halfwise.diagnosis._propagation import Follower
from halfwise.diagnosis._records import Damage, Records, Suspect
from halfwise.diagnosis._rerun import rerun, results
from halfwise.diagnosis._sites import Site, Sites
from halfwise.diagnosis._unrounded import Run, Unrounded, subtracts
from halfwise.ops import HALVES
from halfwise.policy import Kind, Trait, default_entry


class Notes(NamedTuple):
    """What must be worked out before a call that may change its inputs."""

    damages: list[Damage]
    other: list[Any] | None  # the results from the shadows; or, if none, in a wider type
    before: list[Tensor] | None
    were_finite: bool | None
    unrounded: Run | None


class Inspector:
    def __init__(self, sites: Sites, ledger: Ledger, target: torch.dtype | None) -> None:
        self.records, self.layers = Records(), Layers()
        self.follower = Follower(self.records, ledger, target is not None)
        self.unrounded = Unrounded()
        self._choices = Choices(self.unrounded, ledger)
        self.halves: dict[torch.dtype, int] = {}
        self._causes, self._ledger, self._target = Causes(self.records, sites), ledger, target

    def before(self, call: OpCall, site: Site) -> Notes:
        if site.phase == STEP or call.op.name == "local_scalar_dense":
            for tensor in call.inputs:
                self.follower.reach(tensor)
        elif call.op.name == "ones_like" and is_examinable(call.args[0]) and not site.in_module:
            self.follower.reach(call.args[0], is_loss=True)  # Backward starts with this.
        damages = [damage for t in call.inputs if (damage := self.records.damage(t))]
        if site.phase == FORWARD:
            self._choices.read(call.args)
        else:  # Rounding that was magnified counts only if it changes a forward result.
            damages = [damage for damage in damages if not damage.is_magnified]
            self.unrounded.twins.clear()
        other = before = were_finite = unrounded = None
        rounds = self._target is None and self._rounds(call)
        if damages:
            other = self._on_shadows(call) if all(d.shadow is not None for d in damages) else None
        elif rounds:
            other = rerun(call, torch.float32)
            if call.op.name in Trait.ADDS:
                before = [target.clone() for target in call.targets]
        if call.targets and not call.op.moves:
            changed = [t for t in call.targets if any(t is given for given in call.inputs)]
            were_finite = all(map(_measure.is_finite, changed))
        if all(damage.is_magnified for damage in damages):
            unrounded = self.unrounded.run(call, site, rounds, None if damages else other)
        return Notes(damages, other, before, were_finite, unrounded)

    def after(self, call: OpCall, site: Site, notes: Notes, returned: Any) -> None:
        for index, tensor in enumerate(results(call, returned)):
            other, run = _result(notes.other, index, tensor), notes.unrounded
            if not is_examinable(tensor):
                if other is not None and notes.damages:
                    self._compare_choices(call, tensor, other, notes.damages)
                elif run and (exact := _result(run.results, index, tensor)) is not None:
                    self._choices.compare(call, site, run, tensor, exact)
            elif call.targets or not any(tensor is given for given in call.inputs):
                self._examine(call, site, notes, index, tensor, other)

    def take_outputs(self, outputs: list[Tensor]) -> None:
        """Take what a model has returned for results."""
        self._choices.read(outputs)
        for tensor in floats(outputs):
            self.follower.reach(tensor)
            self.unrounded.mark_output(tensor)

    def _examine(
        self,
        call: OpCall,
        site: Site,
        notes: Notes,
        index: int,
        tensor: Tensor,
        other: Tensor | None,
    ) -> None:
        if tensor.dtype in HALVES:
            self.halves[tensor.dtype] = self.halves.get(tensor.dtype, 0) + 1
        low, true, dtype, is_minor = tensor, other, tensor.dtype, False
        if self._target is not None and site.phase != STEP:
            true, dtype, is_minor = (
                tensor.float(),
                self._target,
                _forecast.stays_wide(self.records, call, site, tensor),
            )
            low = _forecast.values(
                dtype, call, site, index, true, other, is_minor and bool(notes.damages)
            )
        peak = _measure.peak(low)
        were_finite = notes.were_finite
        if were_finite and not math.isfinite(peak):
            rest = [t for t in call.inputs if not any(t is target for target in call.targets)]
            were_finite = all(map(_measure.is_finite, rest))
        if true is None and not notes.damages and not call.targets and not math.isfinite(peak):
            wider = None if call.op.moves else rerun(call, torch.float64)
            true = wider[index] if wider else None
        before = notes.before[index] if notes.before else None
        outcome = Outcome(call, site, tensor, low, true, dtype, peak, before, were_finite)
        is_new = not call.op.moves or call.op.name == "embedding"
        is_new = is_new or (other is not None and call.op.name == "to" and site.op != "to")
        is_new = is_new and not site.is_loading
        if is_new and site.phase != STEP and (site.is_backward or not index):
            self.layers.add(site, low if true is None else true, peak, not self._is_wide(outcome))
        run = notes.unrounded
        found: Found | None = None
        exact = _result(run.results, index, tensor) if run else None
        if run and exact is not None and not index:
            suspect = magnified(outcome, exact, run, self.unrounded, self.records)
            found = (suspect, exact) if suspect else None
        if notes.damages:
            self._follow(outcome, notes.damages, found)
        else:
            found = self._judge(outcome, is_minor or call.op.name in Trait.SCATTERS, found)
        if site.phase == FORWARD:
            # A fault's error is followed as damage, and not blamed twice. But a wide product
            # subtracts to find its own rounding, and the sum that follows needs both terms.
            is_blamed = found is not None and not subtracts(call)
            self.unrounded.keep(tensor, None if is_blamed else exact, run.chain if run else None)
        is_total = not tensor.dim() and bool(call.inputs) and call.inputs[0].dim() > 0
        if is_total and site.phase == FORWARD and not site.in_module and not call.targets:
            self.follower.reach(tensor)

    def _judge(self, outcome: Outcome, is_minor: bool, inherited: Found | None) -> Found | None:
        """Return the damage that an op did. `inherited` is what it made of its inputs' rounding."""
        found = self._causes.find(outcome)
        if inherited and (not found or found[0].kind == INVALID):
            found = inherited
        if found:
            suspect, true = found
            suspect.is_minor = is_minor and self._target is not None
            suspect.is_in_place = bool(outcome.call.targets) and suspect.site.is_written_in_place
            suspects = [self._ledger.opened(suspect)]
            self.follower.settle(outcome.tensor, outcome.site, suspects, outcome.low, true)
            if suspect.kind == DATA:  # Backward reads it again.
                self.follower.blame(outcome.call.inputs, suspects)
        else:
            self.follower.heal(outcome.tensor)
        certain = (
            self._causes.certain(outcome)
            if self._target is None
            else _forecast.merged_positions(outcome)
        )
        for suspect in certain:
            self._ledger.confirm(self._ledger.opened(suspect))
            if suspect.kind != OVERFLOW:
                self.follower.heal(outcome.tensor)
        self._causes.mark(outcome)
        return found

    def _follow(self, outcome: Outcome, damages: list[Damage], found: Found | None) -> None:
        call, site, true = outcome.call, outcome.site, outcome.true
        suspects = self.follower.suspects(damages)
        for damage in damages:
            damage.is_loose_end = False
        is_known = all(damage.shadow is not None for damage in damages)
        if is_known and not call.can_repeat:
            for damage in damages:  # It cannot be followed through here, so assume the worst.
                self.follower.confirm(damage)
        if is_known and true is not None and call.inputs and (call.op.moves or not call.targets):
            suspects += self._further_overflow(outcome, true, suspects)
        if found:  # The same fault again, as in the next layer.
            suspects.append(self._ledger.opened(found[0]))
        self.follower.settle(
            outcome.tensor, site, suspects, outcome.low, true if is_known else None
        )

    def _further_overflow(
        self, outcome: Outcome, true: Tensor, suspects: list[Suspect]
    ) -> list[Suspect]:
        """Return an overflow of this op's own. Note those that would follow the suspects' fix."""
        call, site, limit = outcome.call, outcome.site, torch.finfo(outcome.dtype).max
        pairs = [(t, self.records.shadow(t)) for t in call.inputs]
        lows, trues = zip(*(p[::-1] if self._target else p for p in pairs), strict=True)
        # The most negative values may be masks, which need no room.
        largest = max(t.nan_to_num(0, 0, 0).max().item() for t in trues)
        highest = true.nan_to_num(0, 0, 0).max().item()
        if (
            largest <= limit
            and not math.isfinite(outcome.peak)
            and all(map(_measure.is_finite, lows))
        ):
            fresh = _causes.overflow(outcome)
            if fresh and not fresh.variant and max(map(_measure.finite_peak, trues)) <= limit:
                return [self._ledger.opened(fresh)]
        is_half = not self._is_wide(outcome)
        is_next = is_half and (
            (largest > limit and call.op.is_product) or largest <= limit < highest
        )
        if call.op.is_cast and site.op not in Trait.CASTS:
            # An op that halfwise widens meets the half type in its casts, and not in its kernel.
            is_read = call.inputs[0].itemsize == 2 and default_entry(site.op).kind is Kind.PRODUCT
            is_next = (is_half or is_read) and highest > torch.finfo(torch.float16).max
        for suspect in suspects if is_next and not site.is_backward else ():
            is_itself = (suspect.site.module, suspect.site.op) == (site.module, site.op)
            if suspect.kind == OVERFLOW and not suspect.is_mask and not is_itself:
                suspect.carriers.add((site.module, site.op))
        return []

    def _is_wide(self, outcome: Outcome) -> bool:
        record = self.records.find(outcome.tensor)
        return outcome.dtype.itemsize > 2 or (record is not None and record.is_wide)

    def _rounds(self, call: OpCall) -> bool:
        """Tell whether a call may round to a half type."""
        dtype = call.named.get("dtype")
        types = {tensor.dtype for tensor in (*call.inputs, *call.targets)} | {dtype}
        if types.isdisjoint(HALVES):
            return False
        if not call.op.is_cast:
            return not call.op.moves
        source = call.args[call.op.name == "copy"]
        written = call.targets[0].dtype if call.targets else dtype
        return written in HALVES and getattr(source, "dtype", written) != written

    def _on_shadows(self, call: OpCall) -> list[Any] | None:
        if self._target is None and call.op.name in Trait.CLAMPS and _hides_overflow(call):
            shadow = self.records.shadow(call.inputs[0])
            return [shadow.float().clone()]
        return rerun(call, torch.float32, self.records.shadow)

    def _compare_choices(
        self, call: OpCall, tensor: Any, other: Tensor, damages: list[Damage]
    ) -> None:
        """Damage cannot be followed through integers, so it counts if an index changes."""
        is_index = call.op.name in Trait.CHOOSES and tensor.dtype != torch.bool
        if call.op.name in ("max", "min"):  # The nearest code's index is read, not its distance.
            is_index = all(damage.is_magnified for damage in damages)
        is_choice = is_index or call.op.name == "to"
        if tensor.layout != torch.strided or not (is_choice or call.op.name in Trait.COMPARES):
            return
        is_same = torch.equal(tensor, other.to(tensor.dtype))
        for damage in damages:
            if is_choice and not is_same:
                self.follower.confirm(damage)
            elif is_same and all(map(_measure.is_finite, call.inputs)):
                damage.is_loose_end = False


def _result(results: list[Any] | None, index: int, like: Any) -> Tensor | None:
    """Return the result of another run that stands for this one, if it has one."""
    other = results[index] if results and index < len(results) else None
    is_alike = isinstance(other, Tensor) and isinstance(like, Tensor) and other.shape == like.shape
    return other if is_alike else None


def _hides_overflow(call: OpCall) -> bool:
    """Tell whether a clamp only cuts at the type's limit, as T5's does. That heals nothing."""
    first, *rest = call.args
    if not is_examinable(first) or first.dtype != torch.float16 or call.targets:
        return False
    bounds = [b.item() if is_examinable(b) and b.numel() == 1 else b for b in rest if b is not None]
    return bool(bounds) and all(isinstance(b, int | float) and abs(b) > 30_000 for b in bounds)
