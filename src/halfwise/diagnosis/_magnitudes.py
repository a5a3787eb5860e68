"""How large each layer's activations and gradients are."""

import math

import torch
from torch import Tensor

from halfwise.diagnosis import _measure
from halfwise.diagnosis._findings import Layer, Magnitudes
from halfwise.diagnosis._sites import Site

_SAMPLE = 1024
_LOWEST, _HIGHEST = -160, 160  # powers of two
# Anything below this is a mask, whose size says nothing about the layer.
_MASK = -1e30


class _Histogram:
    def __init__(self) -> None:
        self.counts = torch.zeros(_HIGHEST - _LOWEST + 1, dtype=torch.int64, device="cpu")
        self.largest = 0.0

    def magnitudes(self) -> Magnitudes | None:
        totals = self.counts.cumsum(0)
        if not totals[-1]:
            return None
        places = (int((totals < share * totals[-1]).sum()) for share in (0.01, 0.5, 0.99))
        low, median, high = (min(2.0 ** (p + _LOWEST + 0.5), self.largest) for p in places)
        return Magnitudes(low, median, high, self.largest)


class Layers:
    def __init__(self) -> None:
        self._wide: dict[str, tuple[_Histogram, _Histogram]] = {}
        self._half: dict[str, tuple[_Histogram, _Histogram]] = {}

    @property
    def largest_gradient(self) -> float:
        return max((gradients.largest for _, gradients in self._half.values()), default=0.0)

    def add(self, site: Site, values: Tensor, peak: float, is_half: bool) -> None:
        if not 0 < peak < -_MASK:
            values = values.nan_to_num(0, 0, 0)
            values = (
                values.masked_fill_(values < _MASK, 0) if values.dtype != torch.float16 else values
            )
            peak = _measure.peak(values)
        for table in (self._wide, self._half) if is_half else (self._wide,):
            if site.module not in table:
                table[site.module] = _Histogram(), _Histogram()
        histogram = (self._half if is_half else self._wide)[site.module][site.is_backward]
        histogram.largest = max(histogram.largest, peak)
        # An odd step, so that the sample does not keep to one column.
        step = values.numel() // _SAMPLE | 1
        sample = values.take(torch.arange(0, values.numel(), step, device=values.device))
        powers = sample.cpu().float().abs().log2().floor()
        powers = powers[powers.abs() < math.inf].clamp(_LOWEST, _HIGHEST).long() - _LOWEST
        histogram.counts += powers.bincount(minlength=len(histogram.counts))

    def layers(self) -> list[Layer]:
        """A layer's float32 values are shown only if it has no half ones: they need no room."""
        pairs = {path: self._half.get(path, wide) for path, wide in self._wide.items()}
        found = [(path, a.magnitudes(), g.magnitudes()) for path, (a, g) in pairs.items()]
        return [Layer(*layer) for layer in found if layer[1] or layer[2]]
