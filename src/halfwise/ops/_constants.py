"""Constants that a half type cannot hold, such as the -1e9 of a mask or the 1e-8 in a log."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.ops._floats import HALVES, float_tensors, mask_limit, saturated
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Floats, Op, provides
from halfwise.policy import Args, Kwargs

# Ops that write a number they are given into their result.
_WRITERS = """
    masked_fill fill index_fill setitem index_put scatter where full full_like new_full pad
    constant_pad_nd clamp clamp_min clamp_max maximum minimum threshold hardtanh nan_to_num
    fill_diagonal pad_sequence pad_packed_sequence hardshrink softshrink
"""
# The position of a number that is an index or a length, as in `x[70_000] = value`.
_COUNTS = {"setitem": 1, "pad_packed_sequence": 4}
_BOUNDS = frozenset({"clamp", "clamp_min", "clamp_max"})
# Ops that may add a mask to half scores: its position and name, its factor's name, and its sign.
_ADD_MASKS = {
    "add": (1, "other", "alpha", 1),
    "sub": (1, "other", "alpha", -1),
    **dict.fromkeys(["addmm", "addmv", "addbmm", "baddbmm"], (0, "input", "beta", 1)),
}
# An addend above this may be a real value, whose overflow has to show.
_MASKED = -1e8
# For each half type: the largest number that rounds to 0, the distance from 1 within which a number
# below it rounds to 1, and the largest finite number.
_LIMITS = {
    dtype: (info.smallest_normal * info.eps / 2, info.eps / 4, info.max)
    for dtype in HALVES
    for info in [torch.finfo(dtype)]
}


@provides("rule_for", *_BOUNDS)
def rule_for_constants(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> str | None:
    """Ask for float32 where a half result would defeat the purpose of a number."""
    if op.in_place or (dtype := floats[0].dtype) not in HALVES:
        return None
    if len(floats) == 1:
        is_lost = _loses_constant(op.name, (*args, *kwargs.values()), dtype)
    else:
        is_lost = "alpha" in kwargs and _loses_constant("mul", [kwargs["alpha"]], dtype)
    return "float32" if is_lost else None


def _loses_constant(op: str, values: Iterable[Any], dtype: torch.dtype) -> bool:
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


@provides("handler", "full full_like new_full", torch.nn.init.constant_)
def _filling_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """These take no rule, but the number that they write must fit."""

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        floats = float_tensors((*args, *kwargs.values()))
        dtype = kwargs.get("dtype") or (floats[0].dtype if floats and op.name != "full" else None)
        if dtype in HALVES:
            args, kwargs = _with_finite_constants(op, args, kwargs, dtype)
        return op.func(*args, **kwargs)

    return handler


@provides("with_finite_constants", _WRITERS)
def _with_finite_constants(
    op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype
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

    kept = _COUNTS.get(op.name)
    args = tuple(arg if place == kept else clamp(arg) for place, arg in enumerate(args))
    return args, {key: clamp(value) for key, value in kwargs.items()}


@provides("with_finite_addend", *_ADD_MASKS)
def _with_finite_addend(
    op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype
) -> tuple[Args, Kwargs]:
    """Bring the masked entries of what an op adds to a result in `dtype` within its range."""
    place, name, factor, sign = _ADD_MASKS[op.name]
    addend = args[place] if place < len(args) else kwargs.get(name)
    if isinstance(addend, Tensor):
        if addend.dtype != torch.float32:
            return args, kwargs
        if op.name != "baddbmm" and (
            addend.requires_grad or isinstance(addend, torch.nn.Parameter)
        ):
            return args, kwargs  # Usually a bias or a residual, and not worth the extra passes.
    elif not isinstance(addend, numbers.Real):
        return args, kwargs
    if kwargs.get(factor, 1) != 1:
        return args, kwargs
    addend = _finite_addend(addend, sign, mask_limit(dtype))
    if place < len(args):
        return (*args[:place], addend, *args[place + 1 :]), kwargs
    return args, {**kwargs, name: addend}


def _finite_addend(addend: Any, sign: int, limit: float) -> Any:
    bound = min(_MASKED, -limit)
    if not isinstance(addend, Tensor):
        return -sign * limit if -math.inf < sign * float(addend) <= bound else addend
    if addend.layout != torch.strided or addend.is_nested or not addend.numel():
        return addend
    added = addend.detach() if sign > 0 else -addend.detach()
    if addend.is_cpu and torch_tensors.is_ordinary(addend) and added.amin() > bound:
        return addend  # Elsewhere, asking would wait for the device.
    return addend.masked_fill((added <= bound) & (added > -math.inf), -sign * limit)
