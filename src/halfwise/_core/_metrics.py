"""The measures of error that `metric=` names."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from halfwise._core import _logits
from halfwise._core._contents import named_arrays
from halfwise._core._distance import distance
from halfwise._core._errors import suggest
from halfwise._core._nested import flattened

# What an output is called that is a buffer's or an input's new value.
STATE = "<state>"
_CACHE = re.compile(rf"past_key_values|^present|cache|^{STATE}")


class Outputs(NamedTuple):
    """What one run of a model gave."""

    names: Sequence[str]
    arrays: Sequence[Any]
    as_returned: Callable[[], Any]  # Only a metric that is a function calls this.

    @classmethod
    def of(cls, result: Any) -> "Outputs":
        found = named_arrays(result)
        return cls([name for name, _ in found], [array for _, array in found], lambda: result)

    def only(self, places: Sequence[int]) -> "Outputs":
        names, arrays = ([items[place] for place in places] for items in self[:2])
        return Outputs(names, arrays, self.as_returned)

    def with_classes_last(self) -> "Outputs":
        """Make rows of the outputs that are named as logits, and have over three dimensions."""
        arrays = list(self.arrays)
        for place in _logits.named_logits(self.names):
            arrays[place] = _logits.with_classes_last(arrays[place])
        return self._replace(arrays=arrays)

    def without_caches(self) -> "Outputs":
        """A cache's many tensors would hide the logits. Transformers return one in training too."""
        places = [place for place, name in enumerate(self.names) if not _CACHE.search(name)]
        return self.only(places) if places else self


class Metric(NamedTuple):
    """A measure of how far a model's result is from its float32 result."""

    name: str | None  # `None` for the user's function
    measure: Callable[[Outputs, Outputs], float]
    power: int = 1  # Twice the rounding error makes it 2**power times as large.

    def __call__(self, got: Any, wanted: Any) -> float:
        """Measure two results, each as the model returned it."""
        return self.measure(*(Outputs.of(result).without_caches() for result in (got, wanted)))

    def error(self, got: Outputs, wanted: Outputs) -> float:
        """Return what a tolerance bounds. An overflow counts even in an output that is not read."""
        if self.name == "l2":
            return self.measure(got, wanted)
        if len(got.arrays) != len(wanted.arrays) or any(map(_is_lost, got.arrays, wanted.arrays)):
            return math.inf
        try:
            return self.measure(got, wanted)
        except Exception:
            if _shapes(got) == _shapes(wanted):
                raise
            return math.inf  # A function need not expect a changed shape.


def as_metric(metric: str | Callable[[Any, Any], Any]) -> Metric:
    """Return the measure that `metric` names or is. It gives infinity in place of NaN."""
    if isinstance(metric, str) and metric.lower() in _NAMED:
        return _NAMED[metric.lower()]
    choices = "'l2', 'kl', 'cosine', or a function of the result and the float32 result"
    if isinstance(metric, str):
        raise ValueError(f"Unknown metric {metric!r}.{suggest(metric, _NAMED)} Give {choices}.")
    if not callable(metric) or isinstance(metric, type):
        raise TypeError(f"metric must be {choices}, not {metric!r}.")

    def checked(got: Outputs, wanted: Outputs) -> float:
        value = metric(got.as_returned(), wanted.as_returned())
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            shape = getattr(value, "shape", None)
            found = type(value).__name__ if shape is None else f"shape {tuple(shape)}"
            raise TypeError(f"metric must return one number, not {found}.") from None
        return math.inf if math.isnan(number) else number

    return Metric(None, checked)


def check_metric(metric: Metric, exact: Outputs, tolerance: float) -> None:
    """Raise before a search if the metric cannot measure this model, or is a score."""
    if metric.name != "l2" and not abs(error := metric.measure(exact, exact)) <= tolerance:
        raise ValueError(
            f"The metric gives {error:g} for the float32 result against itself, and the tolerance "
            f"is {tolerance:g}. It must measure error: 0 if the two agree."
        )


def _is_lost(got: Any, wanted: Any) -> bool:
    def is_finite(output: Any) -> bool:
        arrays = map(np.asarray, flattened(output))
        return all(np.isfinite(array).all() for array in arrays if array.dtype.kind in "fc")

    return not is_finite(got) and (is_finite(wanted) or distance(got, wanted) == math.inf)


def _shapes(outputs: Outputs) -> list[Any]:
    return [np.shape(array) for array in flattened(list(outputs.arrays))]


def _l2(got: Outputs, wanted: Outputs) -> float:
    """A large mean would hide the error of logits, so they are also measured without it."""
    if (plain := distance(got.arrays, wanted.arrays)) in (0, math.inf):
        return plain
    errors, named = [plain], _logits.named_logits(wanted.names)
    for place in _logits.likely_logits(wanted.names, wanted.arrays):
        pair = got.arrays[place], wanted.arrays[place]
        errors.append(_logits.centred_distance(*pair))
        if place in named and pair[1].ndim > 3:
            errors.append(_logits.centred_distance(*map(_logits.with_classes_last, pair)))
    return max(errors)


def _kl(got: Outputs, wanted: Outputs) -> float:
    """A result that names its logits, as Transformers' do, is judged by those alone."""
    if len(got.arrays) == len(wanted.arrays) and (places := _logits.named_logits(wanted.names)):
        got, wanted = got.only(places), wanted.only(places)
        if _shapes(got) == _shapes(wanted):
            got, wanted = got.with_classes_last(), wanted.with_classes_last()
    return _worst("kl", _logits.divergence, got, wanted)


def _cosine(got: Outputs, wanted: Outputs) -> float:
    def mean(got: Any, wanted: Any) -> float:
        return _logits.mean_over_rows(_cosine_distances, got, wanted)

    return _worst("cosine", mean, got, wanted)


def _worst(name: str, measure: Callable[[Any, Any], float], got: Outputs, wanted: Outputs) -> float:
    got, wanted = got.without_caches(), wanted.without_caches()
    if _shapes(got) != _shapes(wanted):
        return math.inf
    pairs = list(zip(flattened(list(got.arrays)), flattened(list(wanted.arrays)), strict=True))
    errors = [measure(*pair) for pair in pairs if _logits.is_float_vector(pair[1])]
    if not errors and all(np.size(exact) for _, exact in pairs):
        raise ValueError(f"metric={name!r} needs an output that is a vector of floats. Use 'l2'.")
    return max(errors, default=0.0)


def _cosine_distances(got: Tensor, wanted: Tensor) -> Tensor:
    if wanted.shape[1] == 1:  # A column of scores is one vector.
        got, wanted = got.T, wanted.T
    is_masked = (wanted.isinf() & (got == wanted)) | (wanted.isnan() & got.isnan())
    got, wanted = got.masked_fill(is_masked, 0), wanted.masked_fill(is_masked, 0)
    similarities = F.cosine_similarity(got, wanted, eps=1e-150)
    return (1 - similarities).masked_fill((got == wanted).all(1), 0)


_NAMED = {
    "l2": Metric("l2", _l2),
    "kl": Metric("kl", _kl, power=2),
    "cosine": Metric("cosine", _cosine, power=2),
}
