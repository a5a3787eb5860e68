"""Choosing an op's handler. Most calls need next to nothing, and a shortcut finds that out cheaply.

A shortcut gives just what the general handler would, and passes on any call that it is unsure of.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_dispatch, torch_tensors
from halfwise.ops._compute import stock
from halfwise.ops._floats import HALVES, cast, half_type
from halfwise.ops._handlers import Context, General, Handler, Settings
from halfwise.ops._op import Op
from halfwise.policy import Args, Kind, Kwargs, op_set, with_torch_names

# A set of float types, as bits.
_BITS = {torch.float32: 1, torch.float64: 2, torch.float16: 4, torch.bfloat16: 8}
_NO_HALF, _ONE_HALF = frozenset({0, 1, 2, 3}), frozenset({4, 8})
_OPTIONS = frozenset({bool, int, float, str, tuple, list, type(None)})
# Common ops whose first input gives the result's type, and that torch's autocast never narrows.
_ONE_INPUT = op_set("""
    relu silu neg tanh sigmoid sin cos sqrt abs leaky_relu hardswish rsqrt exp log pow square
    mean sum softmax log_softmax layer_norm
""")


def handler_for(op: Op, settings: Settings) -> Handler:
    """Return what runs this op under these settings."""
    general = General(op, settings)
    handler: Handler = general
    if (rule := plain_rule(general)) and rule != "half":
        handler = _stock_if_sound(op, rule, general)
        if op.kernel and rule == "follow" and op.kind in (Kind.NORM, Kind.STOCK):
            handler = _kernel_first(op, handler)
        widens = op.kind is Kind.SUM or (op.kind is Kind.STOCK and op.rule == rule == "float32")
        if widens and not op.in_place and _has_no_special_case(op):
            handler = _widened_if_tiny(op, rule, handler)
        if op.name in _ONE_INPUT and not (op.kernel and op.kind is Kind.STOCK):
            handler = _unguarded(op, _served(op, rule), handler)
    handler = op.handler(op, general, handler) if op.handler else handler
    if op.eight_bits and settings.products != "half":
        return op.eight_bits(op, general, handler)
    return handler


def plain_rule(general: General) -> str | None:
    """Return an op's rule, if no setting asks for more than that."""
    settings = general.settings
    return None if settings.strict or settings.accumulate != "float32" else general.fixed_rule


def _served(op: Op, rule: str) -> frozenset[int]:
    """Return the sets of input types for which the stock op is right as it is."""
    is_simple = op.kind in (Kind.STOCK, Kind.PROMOTING)
    if op.unfused or (op.kernel and is_simple):
        return frozenset()
    is_special = op.rule_for or op.needs_float32 or op.with_finite_constants
    is_sound = rule == "follow" and is_simple and not is_special
    served = _NO_HALF | _ONE_HALF if is_sound else _NO_HALF
    return served - {_BITS[torch.float32]} if op.stand_in or op.wide_kernel else served


def _unguarded(op: Op, served: frozenset[int], otherwise: Handler) -> Handler:
    """Look at one type, and leave torch's autocast on: it does nothing to these calls."""
    func, dtypes = op.func, {dtype for dtype, bit in _BITS.items() if bit in served}
    dtypes -= HALVES if op.rule != "follow" else set()  # On CUDA, autocast would widen those.

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        source = args[0] if args and "out" not in kwargs else None
        # A tensor with no dimensions counts as a number, so another input could decide the type.
        if type(source) is Tensor and source.dtype in dtypes and source.ndim:
            try:
                return func(*args, **kwargs)
            except RuntimeError:  # A half kernel may be missing, or a norm's weight be half.
                pass
        return otherwise(args, kwargs, context)

    return handler


def _stock_if_sound(op: Op, rule: str, general: General) -> Handler:
    """Call the stock op if no input is half, or if all are of one half type that it rounds once."""
    if not (served := _served(op, rule)):
        return general
    func, without_autocast = op.func, torch_dispatch.without_autocast

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        found = _types(args) | _types(kwargs.values()) if kwargs else _types(args)
        if found and found in served:
            try:
                with without_autocast():
                    return func(*args, **kwargs)
            except RuntimeError:
                if found in _NO_HALF:
                    raise
                # The kernel may lack the half type.
        return general(args, kwargs, context) if found else func(*args, **kwargs)

    return handler


def _has_no_special_case(op: Op) -> bool:
    rule_for = None if op.suits_cuda else op.rule_for  # Such a rule is for CUDA's kernel alone.
    parts = op.stand_in, rule_for, op.kind_for, op.needs_float64, op.written, op.is_sparse
    # Our other kernels also avoid cancellations that the stock float32 ones have.
    return not any(parts) and not op.reads_numbers and (not op.kernel or op.name == "softmax")


def _widened_if_tiny(op: Op, rule: str, otherwise: Handler) -> Handler:
    """Run an op on one tiny half tensor in float32. Keeping its copy for backward is cheap."""
    func, rounds = op.func, rule == "follow"
    spares_cuda = bool(op.suits_cuda or op.cuda_reduction)

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        source = args[0] if args else None
        if (
            type(source) is Tensor
            and source.dtype in HALVES
            and not (spares_cuda and source.is_cuda)
            and {*map(type, (*args[1:], *kwargs.values()))} <= _OPTIONS
            and half_type(source)
            and torch_tensors.is_ordinary(source)
            and kernels.is_tiny(source.numel())
            and not _types((*args[1:], *kwargs.values()))
        ):
            with torch_dispatch.without_autocast():
                result = func(source.float(), *args[1:], **kwargs)
            if rounds:
                return cast(result, source.dtype)
            # Our kernel's result may be changed in place, but the stock op saves its own.
            return result.clone() if op.kernel and result.requires_grad else result
        return otherwise(args, kwargs, context)

    return handler


def _types(values: Iterable[Any]) -> int:
    found = 0
    for value in values:
        if isinstance(value, Tensor):
            found |= _BITS.get(value.dtype, 0)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found |= _types(value)
    return found


def _kernel_first(op: Op, otherwise: Handler) -> Handler:
    """Give a half input straight to our kernel, for an op whose result has its input's type."""
    kernel, is_optional = op.kernel, op.kind is Kind.STOCK
    assert kernel is not None

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        source = args[0] if args else None
        is_half = type(source) is Tensor and source.dtype in HALVES
        # Where the stock kernel is sound too, an island keeps it.
        if is_half and "out" not in kwargs and not (is_optional and half_type(source) is None):  # type: ignore[arg-type]
            result = kernel(*args, **(kwargs and with_torch_names(kwargs)))
            if result is not NotImplemented:
                return result
            if is_optional:
                with torch_dispatch.without_autocast():
                    return stock(op, args, kwargs, op.in_place)
        return otherwise(args, kwargs, context)

    return handler
