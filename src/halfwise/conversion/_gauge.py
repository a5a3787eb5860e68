"""Judging a converted model's outputs: by the metric, and for the report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from halfwise._core import Metric, Outputs, check_metric, divergence, likely_logits
from halfwise.conversion._source import Source


class Agreement(NamedTuple):
    """How closely one output's logits predict what float32's do."""

    name: str
    divergence: float  # on the worst example
    same: int  # rows whose top choice is float32's
    rows: int


class Gauge:
    """A run is what a source gives for one example."""

    def __init__(self, source: Source, metric: Metric, tolerance: float) -> None:
        self._labelled, self.metric, self.tolerance = source.labelled, metric, tolerance

    def check(self, run: Any) -> None:
        """Raise if the metric cannot measure this float32 run."""
        check_metric(self.metric, self._labelled(run), self.tolerance)

    def error(self, got: Sequence[Any], wanted: Sequence[Any]) -> float:
        """Return the error of the worst run."""
        if len(got) != len(wanted):  # The converted model failed.
            return float("inf")
        return max(self.metric.error(*pair) for pair in self._pairs(got, wanted))

    def agreements(self, got: Sequence[Any], wanted: Sequence[Any]) -> list[Agreement]:
        found = defaultdict(list)
        for pair in self._pairs(got, wanted):
            ours, exact = (side.with_classes_last() for side in pair)
            for place in likely_logits(exact.names, exact.arrays):
                one, other = ours.arrays[place], exact.arrays[place]
                if one.shape == other.shape and other.ndim <= 3:  # Else it may be an image.
                    is_same = one.argmax(-1) == other.argmax(-1)
                    figures = divergence(one, other), int(is_same.sum()), is_same.size
                    found[place, exact.names[place]].append(figures)
        return [
            Agreement(name, max(divergences), sum(same), sum(rows))
            for (_, name), figures in sorted(found.items())
            for divergences, same, rows in [zip(*figures, strict=True)]
        ]

    def _pairs(self, got: Sequence[Any], wanted: Sequence[Any]) -> list[tuple[Outputs, Outputs]]:
        return list(zip(map(self._labelled, got), map(self._labelled, wanted), strict=True))
