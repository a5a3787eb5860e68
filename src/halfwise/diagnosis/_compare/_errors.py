"""How far one setting's outcome is from float32's."""

import math
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwise._core import Metric, arrays, as_metric, map_tensors, tensors_in
from halfwise.diagnosis._compare._steps import Outcome
from halfwise.diagnosis._trial import fresh

_L2 = as_metric("l2")


class Errors(NamedTuple):
    """One setting's errors on one example."""

    by_metric: float = math.inf
    l2: float = math.inf  # It decides whether they are normal, whatever the metric.
    gradient: float = math.inf
    checksum: int = 0  # of the result


class Reference:
    """One example's outcome in float32."""

    def __init__(self, wanted: Outcome, metric: Metric) -> None:
        self._wanted, self._metric = wanted, metric
        self._scores, self._size = _scores(wanted.result), _norm(wanted.gradients)

    def errors_of(self, got: Outcome) -> Errors:
        l2, checksum = _L2(_scores(got.result), self._scores), 0
        for array in arrays(got.result):
            checksum = zlib.crc32(array.tobytes(), checksum)
        is_known = self._metric is _L2 and self._scores is self._wanted.result
        results: Any = got.result, self._wanted.result
        if self._metric.name is None:  # The user's function may write to them.
            results = fresh(results, widen=False)
        error = l2 if is_known else self._metric(*results)
        gap = _norm(map(_difference, got.gradients, self._wanted.gradients))
        gradient = gap and (gap / self._size if self._size and math.isfinite(gap) else math.inf)
        return Errors(error, l2, gradient, checksum)


def _scores(result: Any) -> Any:
    """Leave out a result's choices if it has more, since rounding flips some in a healthy model."""
    if not any(tensor.is_floating_point() for tensor in tensors_in(result)):
        return result
    return map_tensors(lambda t: t if t.is_floating_point() or t.is_complex() else None, result)


def _difference(got: Tensor | None, wanted: Tensor | None) -> Tensor | None:
    if got is None or wanted is None:
        return wanted if got is None else got
    return got.to_dense() - wanted.to_dense()


def _norm(gradients: Iterable[Tensor | None]) -> float:
    """Return their L2 norm as one vector, in float64 but without a float64 copy of any."""
    blocks = (b for g in gradients if g is not None for b in g.to_dense().flatten().split(1 << 18))
    wide = (block.to(torch.promote_types(block.dtype, torch.float64)) for block in blocks)
    return math.hypot(*(torch.linalg.vector_norm(block).item() for block in wide))
