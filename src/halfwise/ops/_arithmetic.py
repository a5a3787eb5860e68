"""Arithmetic, comparisons and `cat`, whose stock kernels take mixed types."""

import inspect
from typing import Any

import torch
from torch import Tensor

from halfwise.ops._constants import rule_for_constants
from halfwise.ops._floats import FLOATS, HALVES, cast, half_type
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Floats, Op, describe, provides
from halfwise.ops._shortcuts import handler_for, plain_rule
from halfwise.policy import Args, Kwargs

_OPS = "add sub mul div eq ne lt le gt ge"
# Both half types hold every number between these, give or take a rounding.
_SMALL, _LARGE = 1e-7, 6e4
_PLAIN = frozenset({Tensor, torch.nn.Parameter})


@provides("rule_for", "div eq ne lt le gt ge")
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


@provides("handler", Tensor.__rdiv__)
def _reflected_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """The stock op takes the reciprocal first, which overflows float16 where the quotient fits."""
    divide = handler_for(describe(torch.div), general.settings)

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        if len(args) != 2 or args[0].dtype not in HALVES or not half_type(args[0]):
            return otherwise(args, kwargs, context)
        if isinstance(args[1], Tensor):
            return divide(args[::-1], kwargs, context)
        result = otherwise((args[0].float(), args[1]), kwargs, context)
        return cast(result, args[0].dtype) if general.fixed_rule == "follow" else result

    return handler


@provides("handler", _OPS)
def _handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """These are half of a model's calls. torch's autocast leaves them alone, so it can stay on."""
    # One that is written in Python, as `__rdiv__` is, may call ops that autocast does change.
    if plain_rule(general) != "follow" or inspect.isfunction(op.func):
        return otherwise
    func, in_place = op.func, op.in_place

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        if len(args) != 2 or kwargs or type(left := args[0]) not in _PLAIN:
            return otherwise(args, kwargs, context)
        dtype, kind = left.dtype, type(right := args[1])
        if kind in _PLAIN:
            # A tensor with no dimensions counts as a number, which may not fit.
            is_plain = (other := right.dtype) is dtype or (
                not in_place and dtype in FLOATS and other in FLOATS and left.ndim and right.ndim
            )
        else:
            is_number = kind is float or kind is int
            is_plain = is_number and (
                dtype not in HALVES or _SMALL < abs(right) < _LARGE or not right
            )
        if is_plain:
            try:
                return func(left, right)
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
                return op.func(*args, **kwargs)
            except RuntimeError:  # Autocast refuses the half type that it is not set to.
                pass
        return otherwise(args, kwargs, context)

    return handler
