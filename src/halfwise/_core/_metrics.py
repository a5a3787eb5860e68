"""The measures of error that `metric=` names."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._core._contents import arrays
from halfwise._core._distance import distance
from halfwise._core._errors import suggest

# A function of a model's result and its float32 result, each as the model returned it.
Metric = Callable[[Any, Any], float]

# Rows are widened to float64 about this many values at a time, since logits can be huge.
_BLOCK = 1 << 20


def as_metric(metric: str | Callable[[Any, Any], Any]) -> Metric:
    """Return the measure that `metric` names or is. It gives infinity in place of NaN."""
    if isinstance(metric, str) and metric.lower() in _NAMED:
        return _NAMED[metric.lower()]
    choices = "'l2', 'kl', 'cosine', or a function of the result and the float32 result"
    if isinstance(metric, str):
        raise ValueError(f"Unknown metric {metric!r}.{suggest(metric, _NAMED)} Give {choices}.")
    if not callable(metric):
        raise TypeError(f"metric must be {choices}, not {metric!r}.")

    def checked(got: Any, wanted: Any) -> float:
        value = metric(got, wanted)
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            shape = getattr(value, "shape", None)
            found = type(value).__name__ if shape is None else f"shape {tuple(shape)}"
            raise TypeError(f"metric must return one number, not {found}.") from None
        return math.inf if math.isnan(number) else number

    return checked


def _l2(got: Any, wanted: Any) -> float:
    return distance(_outputs(got), _outputs(wanted))


def _outputs(result: Any) -> list[Any]:
    """Transformers return a cache even in training. Its many tensors would hide the logits."""
    if isinstance(result, Mapping) and len(result) > 1:
        result = [value for key, value in result.items() if key != "past_key_values"]
    return arrays(result)


def _kl(got: Any, wanted: Any) -> float:
    """A result that names its logits, as Transformers' do, is judged by those alone."""
    names = [key for key in wanted if "logits" in str(key)] if isinstance(wanted, Mapping) else []
    if names and isinstance(got, Mapping):
        got, wanted = ([result.get(name) for name in names] for result in (got, wanted))
    return _worst_mean("kl", _divergences, got, wanted)


def _cosine(got: Any, wanted: Any) -> float:
    return _worst_mean("cosine", _cosine_distances, got, wanted)


def _worst_mean(name: str, of_rows: Callable[..., Tensor], got: Any, wanted: Any) -> float:
    """Average a measure over each float output's last dimension's rows, and return the worst."""
    got, wanted = _outputs(got), _outputs(wanted)
    if [array.shape for array in got] != [array.shape for array in wanted]:
        return math.inf
    means = []
    for pair in zip(got, wanted, strict=True):
        if pair[1].dtype.kind == "f" and pair[1].ndim and pair[1].size:
            width = pair[1].shape[-1]
            rows = (torch.from_numpy(np.reshape(array, (-1, width))) for array in pair)
            blocks = zip(*(each.split(_BLOCK // width + 1) for each in rows), strict=True)
            mean = torch.cat([of_rows(a.double(), b.double()) for a, b in blocks]).mean().item()
            means.append(math.inf if math.isnan(mean) else max(mean, 0.0))
    if not means:
        raise ValueError(f"metric={name!r} needs an output that is a vector of floats. Use 'l2'.")
    return max(means)


def _divergences(got: Tensor, wanted: Tensor) -> Tensor:
    if wanted.shape[1] == 1:  # A lone logit is a sigmoid's, which weighs it against zero.
        got, wanted = F.pad(got, (0, 1)), F.pad(wanted, (0, 1))
    is_same = (got == wanted).all(1)  # A row that is all masked has no distribution.
    got, wanted = got.log_softmax(1), wanted.log_softmax(1)
    terms = (wanted.exp() * (wanted - got)).masked_fill(wanted == -math.inf, 0)
    return terms.sum(1).masked_fill(is_same, 0)


def _cosine_distances(got: Tensor, wanted: Tensor) -> Tensor:
    if wanted.shape[1] == 1:  # A column of scores is one vector.
        got, wanted = got.T, wanted.T
    is_masked = wanted.isinf() & (got == wanted)
    got, wanted = got.masked_fill(is_masked, 0), wanted.masked_fill(is_masked, 0)
    similarities = F.cosine_similarity(got, wanted, eps=1e-150)
    return (1 - similarities).masked_fill((got == wanted).all(1), 0)


_NAMED: dict[str, Metric] = {"l2": _l2, "kl": _kl, "cosine": _cosine}
