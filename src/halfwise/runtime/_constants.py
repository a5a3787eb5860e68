"""Keeping large constants, such as the -1e9 of an attention mask, finite in a half type."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from halfwise.ops._floats import map_floats, saturated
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
