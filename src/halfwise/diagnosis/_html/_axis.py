"""Where a magnitude goes on the chart."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple, final

import numpy as np
import torch

from halfwise.diagnosis._findings import Magnitudes

_TAIL = 12.0  # the most that a compressed end takes, in percent of the axis
_REACH = 6  # decades beyond the usual medians, past which a value is an outlier
_NARROW = 20  # decades: a format's range up to this is always drawn to scale
_MOST_TICKS = 7


class Limits(NamedTuple):
    subnormal: float
    normal: float
    largest: float


def limits_of(dtype: str | None) -> Limits | None:
    if dtype not in ("float16", "bfloat16"):
        return None
    info = torch.finfo(getattr(torch, dtype))
    return Limits(info.tiny * info.eps, info.tiny, info.max)


@final
class Axis:
    """A log axis that holds every value and limit, with its far ends compressed if need be.

    bfloat16 spans 78 decades and a model about ten, and one attention mask can reach 3e38.
    Drawn to scale, either would leave the layers a sliver of the width.
    """

    def __init__(self, magnitudes: Sequence[Magnitudes], limits: Limits | None) -> None:
        decades = np.array([[*map(_decade, astuple(each))] for each in magnitudes])
        lows, medians, _, peaks = decades.T
        low = max(np.percentile(lows, 2), np.percentile(medians, 10) - _REACH)
        high = min(np.percentile(peaks, 98), np.percentile(medians, 90) + _REACH)
        first, last = decades.min(), decades.max()
        if limits is not None:
            least, most = _decade(limits.subnormal), _decade(limits.largest)
            first, last = min(first, least), max(last, most)
            if most - least <= _NARROW:
                low, high = min(low, least), max(high, most)
        low, high = math.floor(min(low, high)) - 1, math.ceil(max(low, high)) + 1
        # An end that fits in a tail at the middle's scale needs no compressing.
        room = (high - low) * _TAIL / (100 - 2 * _TAIL)
        knots = [(min(low, first - 0.5), 0.0), (max(high, last + 0.5), 100.0)]
        if low - first > room:
            knots[:1] = [(first - (low - first) / 4, 0.0), (low, _TAIL)]
        if last - high > room:
            knots[-1:] = [(high, 100 - _TAIL), (last + (last - high) / 4, 100.0)]
        self._decades, self._places = zip(*knots, strict=True)
        self.breaks = [place for place in self._places if 0 < place < 100]
        if _TAIL not in self.breaks:
            low = math.ceil(knots[0][0])
        if 100 - _TAIL not in self.breaks:
            high = math.floor(knots[-1][0])
        step = math.ceil((high - low) / _MOST_TICKS)
        powers = [power for power in range(low, high + 1) if power % step == 0]
        self.ticks = [(p, self._place(p)) for p in powers if 3 < self._place(p) < 97]

    def place(self, value: float) -> float:
        """Return how far along the axis a magnitude is, in percent."""
        return self._place(_decade(value))

    def _place(self, decade: float) -> float:
        return round(float(np.interp(decade, self._decades, self._places)), 1)


def _decade(value: float) -> float:
    # A loaded report may hold any number.
    return math.log10(min(value, 1e300)) if value > 1e-300 else -300.0
