"""Following damage from op to op, until it heals or reaches a result.

A damaged tensor has a shadow with its true values, and each op that reads it runs again on those.
Where the two runs agree, as they do once a softmax has taken a mask's infinities, it has healed.
"""

import math
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from halfwise.diagnosis import _measure
from halfwise.diagnosis._findings import ROUNDING, STEP, UNDERFLOW
from halfwise.diagnosis._ledger import Ledger
from halfwise.diagnosis._records import Damage, Records, Suspect, fills_block
from halfwise.diagnosis._sites import Site
from halfwise.policy import Trait

_HEALED, _HEALED_IF_MAGNIFIED = 0.01, 0.03
_MOST_SUSPECTS = 64


class Follower:
    def __init__(self, records: Records, ledger: Ledger, is_forecast: bool) -> None:
        self._records, self._ledger, self._is_forecast = records, ledger, is_forecast

    def suspects(self, damages: Iterable[Damage]) -> list[Suspect]:
        found = dict.fromkeys(suspect for damage in damages for suspect in damage.suspects)
        return sorted(found, key=lambda suspect: suspect.order)[:_MOST_SUSPECTS]

    def settle(
        self, tensor: Tensor, site: Site, suspects: list[Suspect], low: Tensor, true: Tensor | None
    ) -> None:
        """Record that a tensor has healed, or that it is damaged."""
        if true is None:
            is_damaged, is_masked = not _measure.is_finite(low), _measure.only_masked(low)
            shadow = None
        else:
            about_mean = any(s.kind == ROUNDING and not s.variant for s in suspects)
            healed = _HEALED_IF_MAGNIFIED if Damage(suspects).is_magnified else _HEALED
            is_damaged = _measure.error(low, true, about_mean) > healed
            unmasked = low != -math.inf
            is_masked = is_damaged and not unmasked.all()
            is_masked = is_masked and _measure.error(low, true.where(unmasked, low)) <= _HEALED
            shadow = low if self._is_forecast else true if about_mean else _snapped(low, true)
            if is_damaged and site.is_backward:
                _note_gradient(suspects, site, low, true)
            for loop in (s for s in suspects if s.variant == "loop" and s.site == site):
                loop.value, loop.detail = _measure.error(low, true), _measure.worst(low, true)
        if not is_damaged and true is not None and not _measure.only_masked(low):
            is_damaged, shadow = True, None  # The shadow has NaNs too, but these are not data.
        if not tensor.dim() and (site.kernel in Trait.TOTALS or site.kernel in Trait.ARITHMETIC):
            is_masked = False  # One number is a loss or a score, and masks nothing.
        if not is_damaged:
            self.heal(tensor, shadow)
            return
        block = None if shadow is None else self._records.with_values(tensor, shadow)
        self._hold(tensor, site, Damage(suspects, block, is_masked))

    def blame(self, tensors: list[Tensor], suspects: list[Suspect]) -> None:
        """Blame the suspects for the NaNs and infinities that these tensors already hold."""
        for tensor in tensors:
            if not self._records.damage(tensor) and not _measure.only_masked(tensor):
                self._records.of(tensor).damage = Damage(suspects)

    def heal(self, tensor: Tensor, values: Tensor | None = None) -> None:
        record = self._records.find(tensor)
        if record is None or record.damage is None:
            return
        if fills_block(tensor):
            record.damage.is_loose_end, record.damage = False, None
        elif record.damage.shadow is not None:
            self._records.with_values(tensor, tensor if values is None else values)

    def reach(self, tensor: Tensor, is_loss: bool = False) -> None:
        """Take a tensor for a result. From here on only its NaNs and infinities are followed."""
        record = self._records.find(tensor)
        if record is None or (damage := record.damage) is None:
            return
        if not fills_block(tensor) and not self._shows_in(tensor):
            return
        if not self.confirm(damage):
            return
        for suspect in damage.suspects if is_loss else ():
            self._ledger.spoil_loss(suspect)
        if fills_block(tensor):
            damage.shadow = None
            if _measure.is_finite(tensor):
                record.damage = None

    def confirm(self, damage: Damage) -> bool:
        damage.is_loose_end = False
        real = [suspect for suspect in damage.suspects if not suspect.is_mask]
        if not real and damage.is_masked:
            return False
        for suspect in real or damage.suspects:
            self._ledger.confirm(suspect)
        return True

    def tie_loose_ends(self) -> None:
        for damage in self._records.all_damage():
            self._tie(damage)

    def adopt(self, tensor: Tensor, twin: Tensor, site: Site) -> None:
        """Give a tensor the damage of another that holds the same values."""
        if damage := self._records.damage(twin):
            damage.is_loose_end = False
            shadow = self._records.shadow(twin)
            values = None if shadow is twin else shadow.reshape(tensor.shape)
            block = None if values is None else self._records.with_values(tensor, values)
            self._hold(tensor, site, Damage(damage.suspects, block, damage.is_masked))

    def _hold(self, tensor: Tensor, site: Site, damage: Damage) -> None:
        record = self._records.of(tensor)
        if record.damage:
            record.damage.is_loose_end = False
        record.damage = damage
        if site.phase == STEP and tensor.dim():
            self.confirm(damage)
        elif site.is_backward or not site.in_module:
            damage.is_loose_end = True
            weakref.finalize(damage, _tie_later, weakref.ref(self), vars(damage)).atexit = False

    def _tie(self, damage: Damage) -> None:
        if damage.is_loose_end:
            self.confirm(damage)

    def _shows_in(self, view: Tensor) -> bool:
        other = self._records.shadow(view)
        if other is view:
            return not _measure.is_finite(view)
        low, true = (other, view.float()) if self._is_forecast else (view, other)
        return _measure.error(low, true) > _HEALED


def _tie_later(follower: "weakref.ref[Follower]", fields: dict[str, object]) -> None:
    """A value that is freed before any op reads it was a result, so its damage counts."""
    if (alive := follower()) is not None:
        alive._tie(Damage(**fields))  # type: ignore[arg-type]


def _snapped(low: Tensor, true: Tensor) -> Tensor:
    """Keep the ordinary roundings, so that only the damage makes the two runs differ."""
    is_close = (true - low).abs() <= true.abs() * torch.finfo(low.dtype).eps
    return torch.where(is_close, low, true)


def _note_gradient(suspects: list[Suspect], site: Site, low: Tensor, true: Tensor) -> None:
    lost = [s for s in suspects if s.kind == UNDERFLOW and s.variant == "gradients"]
    if lost and (typical := _measure.size(true) / math.sqrt(true.numel())) < math.inf:
        share = _measure.share_flushed(low, true)
        for suspect in lost:
            suspect.layers[site.module] = max(suspect.layers.get(site.module, 0.0), share)
            suspect.faintest = min(suspect.faintest, typical or math.inf)
