"""Constants that a half type cannot hold, such as the -1e9 of a mask or the 1e-8 in a log.

A new tensor is float32 if that keeps the constant. Otherwise, the constant is made to fit.
"""

import functools
import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.ops._floats import HALVES, float_tensors, half_type, has_wide_integers, saturated
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Floats, Op, provides
from halfwise.policy import Args, Kwargs

# Ops that write a number they are given into their result.
_WRITERS = """
    masked_fill fill index_fill setitem index_put scatter where full full_like new_full pad
    constant_pad_nd clamp clamp_min clamp_max maximum minimum threshold hardtanh nan_to_num
    fill_diagonal pad_sequence pad_packed_sequence hardshrink softshrink
"""
# The arguments that are indices or lengths, as in `x[70_000] = value`.
_COUNTS: dict[str, tuple[int | str, ...]] = {
    "setitem": (1,),
    "index_fill": (2, "index"),
    "scatter": (2, "index"),
    "pad_packed_sequence": (1, 4),
}
_CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max"})
# For an op's bounds, by position and by name: 1 for a lower one, and -1 for an upper one.
_SIDES: dict[str, dict[int | str, int]] = {
    "clamp": {1: 1, "min": 1, 2: -1, "max": -1},
    "clamp_min": {1: 1, "min": 1},
    "clamp_max": {1: -1, "max": -1},
    "hardtanh": {1: 1, "min_val": 1, 2: -1, "max_val": -1},
    "maximum": {0: 1, "input": 1, 1: 1, "other": 1},
    "minimum": {0: -1, "input": -1, 1: -1, "other": -1},
}
# A number at or below this only stands for minus infinity. One above it may be a real value.
MASKED = -1e8
# From this factor on, a product with a few hundred overflows float16.
_LARGE = 128
# For each half type: the largest number that rounds to 0, the gap between 1 and the next number,
# and the largest finite number.
LIMITS = {
    dtype: (info.smallest_normal * info.eps / 2, info.eps, info.max)
    for dtype in HALVES
    for info in [torch.finfo(dtype)]
}


@provides("rule_for", *_CLAMPS)
def rule_for_constants(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> str | None:
    """Ask for float32, even under a strict policy, where half would defeat a number's purpose."""
    if op.in_place or (dtype := floats[0].dtype) not in HALVES:
        return None
    if len(floats) == 1:
        is_lost = loses_constant(op.name, (*args, *kwargs.values()), dtype)
    else:
        is_lost = "alpha" in kwargs and loses_constant("mul", [kwargs["alpha"]], dtype)
    return "float32" if is_lost else None


def loses_constant(op: str, values: Iterable[Any], dtype: torch.dtype) -> bool:
    """Tell whether a result in `dtype` would defeat the purpose of a number among `values`.

    `p + 1e-8` and `p.clamp(1e-9, 1 - 1e-9)` are meant to keep off 0 and 1, and `mask * -1e9` to
    stay finite.
    """
    tiny, gap, largest = LIMITS[dtype]
    for value in values:
        if isinstance(value, Tensor) or not isinstance(value, numbers.Real):
            continue
        size = abs(float(value))
        vanishes = op != "mul" and 0 < size <= tiny
        if vanishes or (1 - gap / 4 <= size < 1 if op in _CLAMPS else largest < size < math.inf):
            return True
    return False


def blurs(op: str, number: float, dtype: torch.dtype) -> bool:
    """Tell whether half would lose much of `add`, `sub`, `mul` or `div` with this number."""
    if not 0 < (size := abs(number)) < math.inf:
        return False
    if op in ("add", "sub"):
        has_no_fractions = size * LIMITS[dtype][1] >= 1
        return has_no_fractions or _hides_epsilon(size, dtype)
    overflows = dtype == torch.float16 and (size if op == "mul" else 1 / size) >= _LARGE
    return overflows or (round(size) == 1 and _hides_epsilon(size, dtype))


def _hides_epsilon(size: float, dtype: torch.dtype) -> bool:
    """Tell whether this is a round number with an epsilon folded in, as 1 + 1e-7 is."""
    nearest = round(2 * min(size, 2.0**52)) / 2
    return 0 < abs(size - nearest) <= LIMITS[dtype][1] * min(nearest, 1)


@provides("needs_float32", _WRITERS)
def _writes_lost_constant(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> bool:
    """Tell whether a new half tensor could not hold a number that the call puts in it."""
    if op.in_place or kwargs.get("inplace"):
        return False
    if (dtype := next((t.dtype for t in floats if t.dtype in HALVES), None)) is None:
        return False
    sides, counts = _SIDES.get(op.name, {}), _COUNTS.get(op.name, ())
    for key, value in _by_key(args, kwargs).items():
        if key in counts:
            continue
        if isinstance(value, Tensor):
            if value.dtype in HALVES or value.dtype == torch.bool:
                continue
            if value.dim():
                if has_wide_integers([value]):
                    return True
                continue
            if not (value.is_cpu and torch_tensors.is_ordinary(value)):
                # Reading it would wait for the device, or break the graph.
                if sides or dtype == torch.float16:
                    return True
                continue
            value = value.item()
        if isinstance(value, numbers.Real) and _is_lost(float(value), sides.get(key, 0), dtype):
            return True
    return False


def _by_key(args: Args, kwargs: Kwargs) -> dict[Any, Any]:
    return {**dict(enumerate(args)), **kwargs}


def _is_lost(number: float, side: int, dtype: torch.dtype) -> bool:
    tiny, _, largest = LIMITS[dtype]
    if not 0 < (size := abs(number)) < math.inf:
        return False
    if size > largest:  # A bound that no half value can reach does not show in the result.
        return side * number > 0 if side else number > MASKED
    return size <= tiny or _hides_epsilon(size, dtype)


@provides("handler", "full full_like new_full", torch.nn.init.constant_)
def _filling_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """These take no rule, but the number that they write must fit."""

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        floats = float_tensors((*args, *kwargs.values()))
        asked = kwargs.get("dtype")
        dtype = asked or (floats[0].dtype if floats and op.name != "full" else None)
        if dtype in HALVES:
            may_widen = not asked and op.needs_float32 and half_type(floats[0])
            if may_widen and _writes_lost_constant(op, args, kwargs, floats):
                kwargs = {**kwargs, "dtype": torch.float32}
            else:
                args, kwargs = _with_finite_constants(op, args, kwargs, dtype)
        return op.func(*args, **kwargs)

    return handler


@provides("with_finite_constants", _WRITERS)
def _with_finite_constants(
    op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype
) -> tuple[Args, Kwargs]:
    """Make a call's constants fit `dtype`: none becomes infinite or 0, and bounds round inward."""
    sides, counts = _SIDES.get(op.name, {}), _COUNTS.get(op.name, ())
    is_stored = op.in_place or kwargs.get("inplace") or kwargs.get("out") is not None
    given = _by_key(args, kwargs) if sides else {}
    bounds = {
        sides[key]: float(given[key]) for key in sides if isinstance(given.get(key), numbers.Real)
    }
    if len(bounds) == 2 and inward(bounds[1], 1, dtype) > inward(bounds[-1], -1, dtype):
        sides = {}  # No half value lies between them.

    def fit(key: int | str, value: Any) -> Any:
        side = sides.get(key, 0)
        if isinstance(value, Tensor):
            if not value.is_floating_point() or value.dtype == dtype or key == "out":
                return value
            if side and is_stored:
                return _inward_tensor(value, side, dtype)
            return value if value.dim() else saturated(value, dtype)
        if key in counts or not isinstance(value, numbers.Real):
            return value
        if side and (is_stored or _is_lost(float(value), side, dtype)):
            return inward(float(value), side, dtype)
        return fitted(value, dtype)

    args = tuple(fit(place, arg) for place, arg in enumerate(args))
    return args, {key: fit(key, value) for key, value in kwargs.items()}


def fitted(number: Any, dtype: torch.dtype) -> Any:
    """Return the number, unless `dtype` would round it to 0 or infinity: then its nearest other."""
    tiny, _, largest = LIMITS[dtype]
    if 0 < (size := abs(float(number))) <= tiny or largest < size < math.inf:
        return math.copysign(2 * tiny if size <= tiny else largest, number)
    return number


@functools.lru_cache(maxsize=256)
def inward(bound: float, side: int, dtype: torch.dtype) -> float:
    """Round a lower bound up to a number that `dtype` holds, or an upper one down."""
    tiny, gap, largest = LIMITS[dtype]
    if not math.isfinite(bound):
        return bound
    bound = min(max(bound, -largest), largest)
    step = max(2 * tiny, math.ldexp(gap, math.frexp(bound)[1] - 1))
    return float(side * math.ceil(side * bound / step) * step)


def _inward_tensor(bound: Tensor, side: int, dtype: torch.dtype) -> Tensor:
    nearest = saturated(bound, dtype)
    value = nearest.detach()
    is_outside = (side * (bound.detach() - value) > 0) & (side * value < LIMITS[dtype][2])
    step = value.nextafter(torch.full_like(value, side * math.inf)) - value
    return torch.where(is_outside, nearest + step, nearest)
