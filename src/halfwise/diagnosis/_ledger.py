"""Merging confirmed suspects into findings."""

import itertools
import math
from dataclasses import dataclass, field

import torch

from halfwise.diagnosis import _advice
from halfwise.diagnosis._findings import (
    BACKWARD,
    DATA,
    FORWARD,
    INVALID,
    KINDS,
    MISMATCH,
    OVERFLOW,
    STEP,
    UNDERFLOW,
    UPDATE,
    Finding,
)
from halfwise.diagnosis._records import Suspect
from halfwise.diagnosis._sites import Site, Sites

# These ruin a run, so the earliest of them is the one to mend first.
_FATAL = (MISMATCH, DATA, OVERFLOW, INVALID)


@dataclass
class _Entry:
    """One cause, over all its runs. The last suspect is kept, as it may yet learn more."""

    first: Suspect
    last: Suspect
    count: int = 1
    value: float | None = None
    faintest: float = math.inf
    spoils_loss: bool = False
    carriers: set[tuple[str, str]] = field(default_factory=set)
    layers: dict[str, float] = field(default_factory=dict)

    def absorb(self, suspect: Suspect) -> None:
        if suspect.value is not None:
            self.value = max(self.value or 0.0, suspect.value)
        self.faintest = min(self.faintest, suspect.faintest)
        self.spoils_loss |= suspect.spoils_loss
        self.carriers |= suspect.carriers
        if suspect.kind == OVERFLOW and suspect.site.is_backward:
            self.carriers.add((suspect.site.module, suspect.site.op))
        for path, share in suspect.layers.items():
            self.layers[path] = max(self.layers.get(path, 0.0), share)


class Ledger:
    def __init__(self, sites: Sites) -> None:
        self._sites, self.step, self.call = sites, 1, 0
        self.scale: float | None = None  # the largest that a dynamic loss scaler was seen to use
        self._entries: dict[object, _Entry] = {}
        self._order = itertools.count()
        self._casts: list[Suspect] = []

    def opened(self, suspect: Suspect) -> Suspect:
        suspect.order, suspect.step, suspect.call = next(self._order), self.step, self.call
        suspect.policy = self._sites.policy
        if suspect.site.op == "to" and suspect.site.phase == FORWARD:
            self._casts = [*self._casts[-7:], suspect]
        return suspect

    def name_casts(self, site: Site) -> None:
        """Autocast casts an op's inputs just before it. Their damage is that op's to the user."""
        if self._casts and site.kernel != "to":
            for suspect in self._casts:
                if suspect.site.source == site.source and not suspect.site.is_written_cast:
                    suspect.site = site._replace(kernel=f"to_copy, {site.kernel}")
            self._casts = []

    def confirm(self, suspect: Suspect) -> None:
        is_new, suspect.key = suspect.key is None, suspect.key or _key(suspect)
        if (entry := self._entries.get(suspect.key)) is None:
            self._entries[suspect.key] = entry = _Entry(suspect, suspect)
        elif is_new:
            entry.absorb(entry.last)
            if _is_widespread(suspect):
                entry.count += suspect.step != entry.last.step
            else:
                entry.count += suspect.call != entry.last.call
            entry.first, entry.last = min(entry.first, suspect, key=lambda s: s.order), suspect
        entry.absorb(suspect)

    def spoil_loss(self, suspect: Suspect) -> None:
        suspect.spoils_loss = True
        if suspect.key:
            self.confirm(suspect)

    def findings(self, largest_gradient: float) -> tuple[list[Finding], int]:
        """Return the findings, worst first, and how many overflows were a loss scaler's probing."""
        entries = list(self._entries.values())
        for entry in entries:
            entry.absorb(entry.last)
        # Where a function has no value, it has no derivative either.
        undefined = {_place(e.first) for e in entries if _is_undefined(e.first)}
        entries = [
            e for e in entries if not e.first.site.is_backward or _place(e.first) not in undefined
        ]
        probes = [entry for entry in entries if self._is_probe(entry)]
        shown = sorted((entry for entry in entries if not self._is_probe(entry)), key=_rank)
        return [self._finding(entry, largest_gradient) for entry in shown], len(probes)

    def _is_probe(self, entry: _Entry) -> bool:
        """Tell whether a loss scaler caused this overflow, as it does to find its limit."""
        first = entry.first
        if self.scale is None or first.kind != OVERFLOW or not first.site.is_backward:
            return False
        return (
            not entry.spoils_loss
            and (entry.value or 0) / self.scale <= torch.finfo(first.dtype).max
        )

    def _finding(self, entry: _Entry, largest_gradient: float) -> Finding:
        first, scale, value = entry.first, None, entry.value
        if first.variant == "gradients":
            scale = _saving_scale(entry.faintest, largest_gradient, first.dtype)
            scale = scale and scale * (self.scale or 1)
            value = max(entry.layers.values(), default=value)
        advice = _advice.advise(first, value, entry.carriers, entry.layers, scale)
        return Finding(
            first.kind,
            first.site.label,
            first.site.phase,
            first.site.module,
            first.site.source,
            advice.message,
            advice.fix,
            value,
            scale,
            dict(sorted(entry.layers.items(), key=lambda item: -item[1])),
            advice.policy,
            entry.count,
            first.step,
        )


def _is_undefined(suspect: Suspect) -> bool:
    return suspect.kind == INVALID and not suspect.site.is_backward


def _place(suspect: Suspect) -> object:
    return suspect.kind, suspect.site.module, suspect.site.source, suspect.site.op


def _is_widespread(suspect: Suspect) -> bool:
    """These have one cause and one cure, however many layers they show in."""
    is_scale = suspect.kind == OVERFLOW and suspect.site.phase == BACKWARD
    is_state = suspect.site.phase == STEP and suspect.kind in (UPDATE, UNDERFLOW, OVERFLOW)
    is_sum = suspect.variant == "loop" and suspect.site.is_backward
    return is_scale or is_state or is_sum or suspect.variant == "gradients"


def _key(suspect: Suspect) -> object:
    site = suspect.site
    if _is_widespread(suspect):
        return suspect.kind, site.phase == STEP, suspect.is_minor
    return suspect.kind, site.phase, site.module, site.source, site.op


def _rank(entry: _Entry) -> tuple[bool, int, int]:
    first = entry.first
    is_fatal = first.kind in _FATAL or first.variant in ("zero", "one")
    return first.is_minor, 0 if is_fatal else KINDS.index(first.kind), first.order


def _saving_scale(faintest: float, largest: float, dtype: torch.dtype) -> float | None:
    """Return a power of two that lifts the faintest gradients, with room for the largest."""
    info = torch.finfo(dtype)
    wanted = math.ceil(math.log2(16 * info.tiny / faintest)) if faintest < math.inf else 16
    allowed = math.floor(math.log2(info.max / 4 / largest)) if largest else wanted
    # Each power of two below `wanted` costs one of float16's ten bits.
    return 2.0 ** max(min(wanted, allowed), 1) if allowed > max(wanted - 10, 0) else None
