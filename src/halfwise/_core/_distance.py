"""How far one run's outputs are from another's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfwise._core._nested import flattened

# Two float32 forms of a model may differ by this much, from the order of their sums.
MOST_DRIFT = 1e-3


def distance(got: Any, wanted: Any) -> float:
    """Return the worst relative L2 error over arrays, which may be nested in lists.

    A changed shape, or a NaN or infinity that moved, is infinitely wrong. For integers and
    booleans it is the square root of the share that changed.
    """
    if isinstance(wanted, Sequence) and not isinstance(wanted, str):
        if not isinstance(got, Sequence) or len(got) != len(wanted):
            return math.inf
        return max(map(distance, got, wanted), default=0.0)
    if isinstance(wanted, dict):
        # A classifier's scores by label are one vector.
        join = np.array if all(map(np.isscalar, wanted.values())) else list
        return distance(join([*got.values()]), join([*wanted.values()]))
    got, wanted = np.asarray(got), np.asarray(wanted)
    if got.shape != wanted.shape:
        return math.inf
    if wanted.dtype.kind not in "fc":
        return math.sqrt(np.count_nonzero(got != wanted) / max(wanted.size, 1))
    wide = np.result_type(wanted.dtype, np.float64)
    got, wanted = got.astype(wide), wanted.astype(wide)
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    got, wanted = got[finite], wanted[finite]
    error, size = float(np.linalg.norm(got - wanted)), float(np.linalg.norm(wanted))
    if error == 0:
        return 0.0
    return error / size if size and math.isfinite(error) else math.inf


def has_nan(outputs: Any) -> bool:
    return any(a.dtype.kind in "fc" and np.isnan(a).any() for a in _arrays(outputs))


def is_blank(outputs: Any) -> bool:
    """Tell whether outputs hold no finite float to compare; or, if none is a float, nothing."""
    arrays = _arrays(outputs)
    if floats := [array for array in arrays if array.dtype.kind in "fc"]:
        return not any(np.isfinite(array).any() for array in floats)
    return not any(array.size for array in arrays)


def as_array(value: Any) -> Any:
    """Return a tensor or a number as a NumPy array that shares no memory with it."""
    if not isinstance(value, Tensor):
        return np.array(value)
    dtype = torch.float32 if value.dtype in (torch.float16, torch.bfloat16) else value.dtype
    return value.detach().to_dense().to("cpu", dtype, copy=True).numpy(force=True)


def _arrays(outputs: Any) -> list[Any]:
    return [np.asarray(item) for item in flattened(outputs) if item is not None]
