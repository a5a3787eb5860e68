"""Merging confirmed suspects into findings."""

import itertools
import math
from dataclasses import dataclass, field, replace

import torch

from halfwise.diagnosis import _advice
from halfwise.diagnosis._case import Case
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
    roots: dict[Site, None] = field(default_factory=dict)
    also_in: dict[str, None] = field(default_factory=dict)

    def absorb(self, suspect: Suspect) -> None:
        if suspect.value is not None:
            self.value = max(self.value or 0.0, suspect.value)
        self.faintest = min(self.faintest, suspect.faintest)
        self.spoils_loss |= suspect.spoils_loss
        self.carriers |= suspect.carriers
        self.roots |= dict.fromkeys(suspect.roots)
        if suspect.kind == OVERFLOW and suspect.site.is_backward:
            self.carriers.add((suspect.site.module, suspect.site.op))
        for path, share in suspect.layers.items():
            self.layers[path] = max(self.layers.get(path, 0.0), share)

    def join(self, other: "_Entry") -> None:
        """Take in the same fault from another layer."""
        self.count += other.count
        self.value = max(filter(None, (self.value, other.value)), default=self.value)
        self.carriers |= other.carriers
        self.roots |= other.roots
        self.also_in[other.first.site.module] = None


@dataclass
class _Tally:
    """The choices that one op has made, over all its runs."""

    changed: int = 0
    total: int = 0

    def is_telling(self, suspect: Suspect) -> bool:
        """Tell whether clearly more changed than the near ties of any half run explain."""
        usual = self.total * (0.1 if suspect.variant == "prediction" else 0.02)
        return self.changed == self.total or self.changed > usual + 3 * math.sqrt(usual)


class Ledger:
    def __init__(self, sites: Sites) -> None:
        self._sites, self.step, self.call = sites, 1, 0
        self.scale: float | None = None  # the largest that a dynamic loss scaler was seen to use
        self._entries: dict[object, _Entry] = {}
        self._choices: dict[object, _Tally] = {}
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

    def tally(self, suspect: Suspect, changed: int, total: int) -> None:
        """Count one call's choices. Only all the calls together tell whether they are a finding."""
        tally = self._choices.setdefault(_key(suspect), _Tally())
        tally.changed, tally.total = tally.changed + changed, tally.total + total
        if changed:
            self.confirm(self.opened(suspect))

    def spoil_loss(self, suspect: Suspect) -> None:
        suspect.spoils_loss = True
        if suspect.key:
            self.confirm(suspect)

    def findings(self, largest_gradient: float) -> tuple[list[Finding], int]:
        """Return the findings, worst first, and how many overflows were a loss scaler's probing."""
        entries = []
        for key, entry in self._entries.items():
            entry.absorb(entry.last)
            if tally := self._choices.get(key):
                entry.value = tally.changed / tally.total
                entry.first.detail = f"{tally.changed:,} of {tally.total:,}"
            if not tally or tally.is_telling(entry.first):
                entries.append(entry)
        # Where a function has no value, it has no derivative either.
        undefined = {_place(e.first) for e in entries if _is_undefined(e.first)}
        entries = [
            e for e in entries if not e.first.site.is_backward or _place(e.first) not in undefined
        ]
        probes = [entry for entry in entries if self._is_probe(entry)]
        shown = sorted((entry for entry in entries if not self._is_probe(entry)), key=_rank)
        return [self._finding(entry, largest_gradient) for entry in _grouped(shown)], len(probes)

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
        advice = _advice.advise(
            Case(
                first,
                value or 0.0,
                entry.carriers,
                entry.layers,
                scale,
                entry.roots,
                entry.also_in,
                self._sites.setup,
            )
        )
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
            tuple(entry.also_in),
        )


def _grouped(entries: list[_Entry]) -> list[_Entry]:
    """Return one entry for each fault that one line has in several modules."""
    groups: dict[object, _Entry] = {}
    for entry in entries:
        first, site = entry.first, entry.first.site
        key = first.kind, first.variant, first.is_minor, site.phase, site.source, site.op
        if not site.module or _is_widespread(first):
            groups[id(entry)] = entry
        elif key in groups:
            groups[key].join(entry)
        else:  # A report may be read in mid-run, so the entries themselves must not change.
            groups[key] = replace(
                entry, carriers={*entry.carriers}, roots={**entry.roots}, also_in={}
            )
    return list(groups.values())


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
