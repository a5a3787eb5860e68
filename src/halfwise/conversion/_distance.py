"""How far one run's outputs are from another's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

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
    error, size = (float(np.linalg.norm(a[finite])) for a in (_less(got, wanted), wanted))
    if error == 0:
        return 0.0
    return error / size if size and math.isfinite(error) else math.inf


def has_nan(outputs: Any) -> bool:
    return any(a.dtype.kind in "fc" and np.isnan(a).any() for a in _arrays(outputs))


def is_blank(outputs: Any) -> bool:
    """Tell whether outputs hold no finite float to compare; or, if none is a float, nothing."""
    arrays = list(_arrays(outputs))
    if floats := [array for array in arrays if array.dtype.kind in "fc"]:
        return not any(np.isfinite(array).any() for array in floats)
    return not any(array.size for array in arrays)


def _arrays(outputs: Any) -> Iterator[Any]:
    if isinstance(outputs, list | tuple | dict):
        for item in outputs.values() if isinstance(outputs, dict) else outputs:
            yield from _arrays(item)
    elif outputs is not None:
        yield np.asarray(outputs)


def _less(a: Any, b: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return a - b
