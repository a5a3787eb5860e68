"""Arithmetic, comparisons and `cat`, whose stock kernels take mixed types."""

import functools
import inspect
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.ops._constants import blurs, loses_constant, rule_for_constants
from halfwise.ops._floats import FLOATS, HALVES, cast, half_type, has_wide_integers
from halfwise.ops._gated import gated_product
from halfwise.ops._gates import with_half_gate
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Floats, Op, describe, provides
from halfwise.ops._shortcuts import handler_for, plain_rule
from halfwise.policy import Args, Kwargs

_OPS = "add sub mul div eq ne lt le gt ge"
# These too cast an integer tensor to the type of the half tensor beside it.
_TAKE_INTEGERS = """
    addcmul addcdiv addr outer kron remainder fmod floor_divide atan2 hypot fmax fmin copysign
    cat stack hstack vstack dstack column_stack block_diag
"""
_PLAIN = frozenset({Tensor, torch.nn.Parameter})


@provides("rule_for", "div")
def _rule_for_complex(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> str | None:
    """Few ops take the complex32 that float16 would give."""
    if len(args) != 2:
        return None
    left, right = args
    if isinstance(right, Tensor):
        is_complex = right.dtype.is_complex or (isinstance(left, Tensor) and left.dtype.is_complex)
    else:
        is_complex = isinstance(right, complex)
    return "float32" if is_complex else None


@provides("rule_for", "add sub mul")
def _rule_for(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> str | None:
    call = op, args, kwargs, floats
    return _rule_for_complex(*call) or rule_for_constants(*call)


@provides("rule_for", "eq ne lt le gt ge bucketize searchsorted isin")
def _rule_for_comparison(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> str | None:
    call = op, args, kwargs, floats
    return "float32" if _has_integers(*call) else _rule_for_complex(*call)


@provides("needs_float32", _TAKE_INTEGERS)
def _has_integers(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> bool:
    return has_wide_integers((*args, *kwargs.values()))


@provides("needs_float32", "add sub mul div")
def _needs_float32(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> bool:
    if (dtype := floats[0].dtype) not in HALVES:
        return False
    values = *args, *kwargs.values()
    if has_wide_integers(values):
        return True
    if op.in_place and op.name in ("mul", "div"):
        return False  # Unlike `add_` on the CPU, these do not round their number first.
    if op.name == "mul" and len(floats) > 1 and _is_square(floats[0], floats[1]):
        return True
    numbers = (value for value in values if isinstance(value, Real))
    return any(blurs(op.name, float(number), dtype) for number in numbers)


def _is_square(left: Tensor, right: Tensor) -> bool:
    """Tell whether a product is a square, and so has the rule that `square` has.

    In float16, which such a product overflows from 256 on, two parts of one tensor count too.
    """
    return left is right or (left.dtype is torch.float16 and torch_tensors.is_alias(left, right))


@functools.lru_cache(maxsize=1024)
def _is_plain(op: str, number: float, dtype: torch.dtype) -> bool:
    """Tell whether a number leaves an op in the half type, whether or not that is in place."""
    return not (loses_constant(op, [number], dtype) or blurs(op, number, dtype))


@provides("handler", Tensor.__rdiv__)
def _reflected_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """The stock op takes the reciprocal first, which overflows float16 where the quotient fits."""
    divide = handler_for(describe(torch.div, op.is_narrow), general.settings)
    # Unless the policy says otherwise, the result is float32, as that of `reciprocal` is.
    rounds = (op.is_narrow or general.is_ruled) and general.fixed_rule == "follow"

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        if len(args) != 2 or args[0].dtype not in HALVES or not half_type(args[0]):
            return otherwise(args, kwargs, context)
        if isinstance(args[1], Tensor):
            return divide(args[::-1], kwargs, context)
        result = otherwise((args[0].float(), args[1]), kwargs, context)
        return cast(result, args[0].dtype) if rounds else result

    return handler


@provides("handler", _OPS)
def _handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """These are half of a model's calls. torch's autocast leaves them alone, so it can stay on."""
    # One that is written in Python, as `__rdiv__` is, may call ops that autocast does change.
    if plain_rule(general) != "follow" or inspect.isfunction(op.func):
        return otherwise
    func, name, in_place = op.func, op.name, op.in_place
    multiplies = name == "mul" and not (in_place or op.is_narrow or general.is_ruled)

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        if len(args) != 2 or kwargs:
            return otherwise(args, kwargs, context)
        if type(left := args[0]) not in _PLAIN:  # A compiler's tensors come this way.
            if multiplies and isinstance(left, Tensor) and isinstance(args[1], Tensor):
                args = with_half_gate(*args)
            return otherwise(args, kwargs, context)
        dtype, kind, may_be_gated = left.dtype, type(right := args[1]), False
        if kind in _PLAIN:
            # A tensor with no dimensions counts as a number, which may not fit.
            if (other := right.dtype) is dtype:
                # This is a quick test for `_is_square`.
                is_plain = not (
                    multiplies
                    and (dtype in HALVES if left is right else dtype is torch.float16)
                    and _is_square(left, right)
                )
                may_be_gated = multiplies and dtype in HALVES and left.requires_grad
            else:
                is_plain = not in_place and dtype in FLOATS and other in FLOATS
                is_plain = is_plain and left.ndim and right.ndim
                if is_plain and multiplies and kind is type(left):  # A weight is no gate.
                    left, right = with_half_gate(left, right)
        else:
            is_number = kind is float or kind is int
            is_plain = is_number and (dtype not in HALVES or _is_plain(name, right, dtype))
        if is_plain:
            try:
                return gated_product(func, left, right) if may_be_gated else func(left, right)
            except RuntimeError:  # A sparse kernel may lack the half type.
                pass
        return otherwise(args, kwargs, context)

    return handler


@provides("handler", "cat")
def _joining_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """The stock op takes the widest of its inputs' types itself, under autocast too."""
    if plain_rule(general) != "follow":
        return otherwise

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        if "out" not in kwargs:
            try:
                result = op.func(*args, **kwargs)
                if result.dtype not in HALVES or not has_wide_integers(
                    args[0] if args else kwargs.values()
                ):
                    return result
            except RuntimeError:  # Autocast refuses the half type that it is not set to.
                pass
        return otherwise(args, kwargs, context)

    return handler
