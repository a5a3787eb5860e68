"""Constants that a half type cannot hold, such as the -1e9 of a mask or the 1e-8 in a log."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfwise.ops._floats import HALVES, map_floats, saturated
from halfwise.policy._arguments import Args, Kwargs

# Ops that write a number they are given into their result.
WRITE_CONSTANTS = frozenset(
    """
    masked_fill fill index_fill setitem index_put scatter where full full_like new_full pad
    constant_pad_nd clamp clamp_min clamp_max maximum minimum threshold hardtanh nan_to_num
    fill_diagonal pad_sequence pad_packed_sequence hardshrink softshrink
    """.split()  # noqa: SIM905
)
# The position of a number that is an index or a length, as in `x[70_000] = value`.
_COUNTS = {"setitem": 1, "pad_packed_sequence": 4}
_BOUNDS = frozenset({"clamp", "clamp_min", "clamp_max"})
# Ops that may need float32 for the sake of a number.
USE_CONSTANTS = _BOUNDS | {"add", "sub", "mul"}
# For each half type: the largest number that rounds to 0, the distance from 1 within which a number
# below it rounds to 1, and the largest finite number.
_LIMITS = {
    dtype: (info.smallest_normal * info.eps / 2, info.eps / 4, info.max)
    for dtype in HALVES
    for info in [torch.finfo(dtype)]
}


def loses_constant(op: str, values: Iterable[Any], dtype: torch.dtype) -> bool:
    """Tell whether a result in `dtype` would defeat the purpose of a number among `values`.

    `p + 1e-8` and `p.clamp(1e-9, 1 - 1e-9)` are meant to keep off 0 and 1, and `mask * -1e9` to
    stay finite.
    """
    tiny, gap, largest = _LIMITS[dtype]
    for value in values:
        if isinstance(value, Tensor) or not isinstance(value, numbers.Real):
            continue
        size = abs(float(value))
        vanishes = op != "mul" and 0 < size <= tiny
        if vanishes or (1 - gap <= size < 1 if op in _BOUNDS else largest < size < math.inf):
            return True
    return False


def with_finite_constants(
    op: str, args: Args, kwargs: Kwargs, dtype: torch.dtype
) -> tuple[Args, Kwargs]:
    """Clamp a call's numbers and zero-dimensional tensors to the range of `dtype`."""
    limit = torch.finfo(dtype).max

    def clamp(value: Any) -> Any:
        if isinstance(value, Tensor):
            is_constant = not value.dim() and value.is_floating_point() and value.dtype != dtype
            return saturated(value, dtype) if is_constant else value
        if isinstance(value, numbers.Real) and limit < abs(float(value)) < math.inf:
            return math.copysign(limit, value)
        return value

    kept = _COUNTS.get(op)
    args = tuple(arg if place == kept else clamp(arg) for place, arg in enumerate(args))
    return args, {key: clamp(value) for key, value in kwargs.items()}


def finite_mask(mask: Any, dtype: torch.dtype) -> Any:
    """Cast an additive attention mask, leaving room to add a second mask and the scores."""
    limit = torch.finfo(dtype).max / 4
    return map_floats(lambda m: m if m.dtype == dtype else saturated(m, dtype, limit), mask)
