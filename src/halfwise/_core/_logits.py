"""Telling which outputs are logits, and measuring them as a softmax sees them."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Rows are widened to float64 about this many values at a time, since logits can be huge.
_BLOCK = 1 << 20
_OTHER_NAMES = re.compile("hidden|embed|pool|feature|attention|box|state|cache|past|present", re.I)
# A value this far below its row's top is a mask, which is commonly -10,000 or less.
_MASKED = 5e3
# Outside these standard deviations, a softmax would be uniform, or all or nothing.
_FLATTEST, _STEEPEST = 1e-3, 200.0
_WIDEST_MAP = 4  # times its height


def named_logits(names: Sequence[str]) -> list[int]:
    return [place for place, name in enumerate(names) if "logit" in name.lower()]


def likely_logits(names: Sequence[str], arrays: Sequence[Any]) -> list[int]:
    """Return the places of the outputs that a softmax may read."""
    named = named_logits(names)
    return [
        place
        for place, (name, array) in enumerate(zip(names, arrays, strict=True))
        if is_float_vector(array) and array.shape[-1] > 1
        if place in named or (not _OTHER_NAMES.search(name) and _has_their_range(array))
    ]


def with_classes_last(array: Any) -> Any:
    """Return logits of four or more dimensions as rows. Others already have their classes last.

    A map has its classes in dimension 1. It is known by its height and width, which are alike.
    """
    if not is_float_vector(array) or array.ndim <= 3:
        return array
    sizes = np.log(array.shape)
    if abs(sizes[-1] - sizes[-2]) < min(abs(sizes[1] - sizes[2]), math.log(_WIDEST_MAP)):
        array = np.moveaxis(array, 1, -1)
    return array.reshape(-1, array.shape[-1])


def is_float_vector(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.ndim * array.size > 0


def _has_their_range(array: Any) -> bool:
    """Rule out probabilities, and what has passed a ReLU."""
    if (lowest := array.min()) == 0 or (lowest > 0 and array.max() <= 1):
        return False
    rows = array.reshape(-1, array.shape[-1])
    sample = torch.from_numpy(rows[:: rows.size // _BLOCK + 1].astype(np.float64))
    is_open = _is_open(sample)
    variance = _centred_squares(sample, is_open) / max(int(is_open.sum()), 1)
    return _FLATTEST**2 < variance < _STEEPEST**2


def row_blocks(got: Any, wanted: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield two arrays as float64 matrices, a few rows at a time."""
    width = wanted.shape[-1]
    got, wanted, step = got.reshape(-1, width), wanted.reshape(-1, width), _BLOCK // width + 1
    for start in range(0, len(wanted), step):
        one, other = (side[start : start + step].astype(np.float64) for side in (got, wanted))
        yield torch.from_numpy(one), torch.from_numpy(other)


def mean_over_rows(of_rows: Callable[[Tensor, Tensor], Tensor], got: Any, wanted: Any) -> float:
    mean = torch.cat([of_rows(*pair) for pair in row_blocks(got, wanted)]).mean().item()
    return math.inf if math.isnan(mean) else max(mean, 0.0)


def centred_distance(got: Any, wanted: Any) -> float:
    """Return the relative L2 error without what softmax ignores: each row's mean, and its masks.

    It is 0 if those are no larger than chance makes a mean, since they then hide nothing.
    """
    if wanted.ndim > 3:  # It may be an image, so only its whole mean goes.
        got, wanted = got.reshape(len(got), -1), wanted.reshape(len(got), -1)
    error = size = whole = 0.0
    for ours, exact in row_blocks(got, wanted):
        is_open = _is_open(exact) | (_is_open(ours) & exact.isfinite())
        error += _centred_squares(ours - exact, is_open)
        size += _centred_squares(exact, is_open)
        whole += exact.nan_to_num_(0, 0, 0).square_().sum().item()
    by_chance = min(3**2 / max(wanted.shape[-1] - 1, 1), 1)  # Three standard deviations
    if whole <= (1 + by_chance) * size:
        return 0.0
    # A few logits may nearly tie. An error of 1% of 0.1 moves a probability by only 0.1%.
    ratio = error / max(size, min(wanted.size, 16) * 0.1**2)
    return math.inf if math.isnan(ratio) else math.sqrt(ratio)


def _is_open(rows: Tensor) -> Tensor:
    rows = rows.nan_to_num(-math.inf, -math.inf, -math.inf)
    return rows.amax(1, keepdim=True) - rows < _MASKED


def _centred_squares(rows: Tensor, is_open: Tensor) -> float:
    rows = rows.where(is_open, 0)
    rows -= rows.sum(1, keepdim=True) / is_open.sum(1, keepdim=True)
    return rows.where(is_open, 0).square_().sum().item()


def divergence(got: Any, wanted: Any) -> float:
    """Return the mean KL divergence over the last dimension, of logits or of probabilities."""
    # A second softmax would flatten probabilities, and hide nearly all of their error.
    if wanted.shape[-1] > 1 and wanted.min() >= 0 and np.allclose(wanted.sum(-1), 1, atol=1e-4):
        return mean_over_rows(_divergences_of_probabilities, got, wanted)
    return mean_over_rows(_divergences, got, wanted)


def _divergences_of_probabilities(got: Tensor, wanted: Tensor) -> Tensor:
    least = torch.finfo(torch.float32).tiny  # In float16 a small one is rounded to zero.
    return _divergences(got.clamp(min=least).log(), wanted.clamp(min=least).log())


def _divergences(got: Tensor, wanted: Tensor) -> Tensor:
    if wanted.shape[1] == 1:  # A lone logit is a sigmoid's, which weighs it against zero.
        got, wanted = F.pad(got, (0, 1)), F.pad(wanted, (0, 1))
    is_same = (got == wanted).all(1)  # A row that is all masked has no distribution.
    is_same |= (got.isnan() & wanted.isnan()).any(1)
    got, wanted = got.log_softmax(1), wanted.log_softmax(1)
    terms = (wanted.exp() * (wanted - got)).masked_fill(wanted == -math.inf, 0)
    return terms.sum(1).masked_fill(is_same, 0)
