"""Applying a policy to one call: find its rule, settle its types, and run it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwise import _torch
from halfwise.ops._compute import compute, compute_fused, compute_in_place, compute_wide, stock
from halfwise.ops._describe import Op
from halfwise.ops._floats import FLOATS, HALVES, float_tensors, map_call, widest
from halfwise.ops._large import converted
from halfwise.ops._recurrent import GATES, with_packed_weights
from halfwise.ops._second_order import FUSED
from halfwise.policy._arguments import Args, Kwargs, argument, with_torch_names
from halfwise.policy._table import Kind
from halfwise.runtime._constants import (
    ADD_MASKS,
    USE_CONSTANTS,
    WRITE_CONSTANTS,
    finite_mask,
    loses_constant,
    with_finite_addend,
    with_finite_constants,
)
from halfwise.runtime._copies import Copies
from halfwise.runtime._outer import is_outer_product
from halfwise.runtime._scope import Scope
from halfwise.runtime._strict import mixed_types

# Casts an input of a half op. It gives `None` for a weight that the type cannot hold.
_Narrow = Callable[[Tensor, torch.dtype], Tensor | None]

_SIMPLE = (Kind.STOCK, Kind.PROMOTING)
FACTORIES = ("full", "full_like", "new_full")


def apply(op: Op, args: Args, kwargs: Kwargs, scope: Scope, copies: Copies | None = None) -> Any:
    """Run an op under the scope's policy."""
    if op.name == "getitem" and _is_view(args[1]):
        return op.func(*args, **kwargs)
    floats = float_tensors((*args, *kwargs.values()) if kwargs else args)
    if op.name in FACTORIES:
        return _filled(op, args, kwargs, floats)
    if not floats:
        return op.func(*args, **kwargs)
    half = half_type(floats[0])
    chosen = chosen_rule(op, args, kwargs, scope, half)
    rule = chosen or (_default_rule(op, args, kwargs, floats) if half else "follow")
    dtypes = {tensor.dtype for tensor in floats}
    # torch's autocast is on only so that other code can see it. The casts are ours to make.
    with _torch.without_autocast():
        if half and op.name in ADD_MASKS:
            if op.kind is not Kind.PRODUCT:
                if op.in_place and floats[0].dtype in HALVES:
                    args, kwargs = with_finite_addend(op.name, args, kwargs, floats[0].dtype)
            elif rule == "half" and not op.in_place and torch.float64 not in dtypes:
                args, kwargs = with_finite_addend(op.name, args, kwargs, half)
        accumulate = scope.accumulate or scope.rules.policy.accumulate
        if rule == "follow" and op.kind in _SIMPLE and len(dtypes) == 1:
            if op.kernel and half and accumulate != "native":
                result = op.kernel(*args, **(kwargs and with_torch_names(kwargs)))
                if result is not NotImplemented:
                    return result
            if op.name in WRITE_CONSTANTS and floats[0].dtype in HALVES:
                args, kwargs = with_finite_constants(op.name, args, kwargs, floats[0].dtype)
            return stock(op, args, kwargs, op.in_place)
        if scope.strict and rule == "follow" and not chosen and _governs(scope, half):
            _check_strictly(op, args, kwargs, floats, scope)
        if rule == "half" and (half is None or torch.float64 in dtypes):
            rule = "follow" if half else "float32"
        if rule != "half" and accumulate != "float64" and dtypes.isdisjoint(HALVES):
            is_mixed = half and torch.float64 not in dtypes
            return compute_wide(op, args, kwargs) if is_mixed else op.func(*args, **kwargs)
        narrow: _Narrow = converted
        if rule == "half" and copies is not None:
            keeps = scope.owner is not None and scope.owner.policy.weights == "master"
            narrow = functools.partial(copies.read, keeps=keeps)
        if kwargs.get("out") is not None:
            return _into(kwargs["out"], op, args, kwargs, rule, half, accumulate, narrow)
        return _run(op, args, kwargs, floats, rule, half, accumulate, narrow)


def half_type(tensor: Tensor) -> torch.dtype | None:
    """Return the half type in force on the tensor's device; `None` where autocast is turned off."""
    device = "cpu" if tensor.is_cpu else _flagged_as(tensor.device.type)
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def chosen_rule(
    op: Op, args: Args, kwargs: Kwargs, scope: Scope, half: torch.dtype | None
) -> str | None:
    """Return the rule that the policy's `modules` or `ops` give this call, if any."""
    policy = scope.rules.policy
    if not (policy.ops or policy.modules or scope.rule) or not _governs(scope, half):
        return None
    by_module = (scope.located() if policy.modules else scope).rule
    return by_module or scope.rules.for_op(op, args, kwargs)


def _governs(scope: Scope, half: torch.dtype | None) -> bool:
    """Tell whether we are outside every `torch.autocast(enabled=False)` island."""
    return half is not None or scope.rules.policy.dtype == torch.float32


@functools.cache
def _flagged_as(device: str) -> str:
    return device if torch.amp.is_autocast_available(device) else "cpu"


def _is_view(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return not any(isinstance(p, list | tuple | range) or getattr(p, "ndim", 0) for p in parts)


def _default_rule(op: Op, args: Args, kwargs: Kwargs, floats: list[Tensor]) -> str:
    """Return the table's rule, unless this call's arguments need another."""
    if op.kind is Kind.PROMOTING and len(args) == 2 and _is_complex(args[0], args[1]):
        return "float32"  # Few ops take the complex32 that float16 would give.
    if op.name in USE_CONSTANTS and not op.in_place and floats[0].dtype in HALVES:
        if len(floats) == 1:
            if loses_constant(op.name, (*args, *kwargs.values()), floats[0].dtype):
                return "float32"
        elif "alpha" in kwargs and loses_constant("mul", [kwargs["alpha"]], floats[0].dtype):
            return "float32"
    if op.rule != "half":
        return op.rule
    if _torch.is_called_by_solver():
        return "float32"
    return "follow" if is_outer_product(op, args, kwargs, floats) else "half"


def _is_complex(left: Any, right: Any) -> bool:
    if isinstance(right, Tensor):
        return right.dtype.is_complex or (isinstance(left, Tensor) and left.dtype.is_complex)
    return isinstance(right, complex)


def _deciding(op: Op, args: Args, kwargs: Kwargs, floats: list[Tensor]) -> set[torch.dtype]:
    """Return the types that a `follow` op follows."""
    if op.kind is Kind.NORM:
        source = args[0] if args else kwargs.get("input")
        return {(source if isinstance(source, Tensor) else floats[0]).dtype}
    # As in PyTorch, a tensor with no dimensions counts as a number.
    return {tensor.dtype for tensor in floats if tensor.dim()} or {t.dtype for t in floats}


def _check_strictly(op: Op, args: Args, kwargs: Kwargs, floats: list[Tensor], scope: Scope) -> None:
    if len(_deciding(op, args, kwargs, floats)) > 1:
        raise mixed_types(op, args, kwargs, scope)


def _run(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    floats: list[Tensor],
    rule: str,
    half: torch.dtype | None,
    accumulate: str,
    narrow: _Narrow,
) -> Any:
    in_place = op.in_place or kwargs.get("inplace") is True
    if in_place and not args and "input" in kwargs:
        kwargs = dict(kwargs)
        args = (kwargs.pop("input"),)
    if in_place and not (args and isinstance(args[0], Tensor) and args[0].dtype in FLOATS):
        return op.func(*args, **kwargs)

    if rule == "half":
        assert half is not None
        dtype = half
        if op.name in GATES or any(tensor.dtype != half for tensor in floats):
            narrowed = _narrowed(op, args, kwargs, floats, half, in_place, narrow)
            dtype = half if narrowed else torch.float32
            args, kwargs = narrowed or (args, kwargs)
    else:
        dtype = widest(_deciding(op, args, kwargs, floats))
        if rule == "float32":
            dtype = widest([dtype, torch.float32])
        elif op.kind is Kind.PROMOTING and all(t.dim() or t.dtype == dtype for t in floats):
            return stock(op, args, kwargs, in_place)
    stored = args[0].dtype if in_place else dtype
    if op.name in WRITE_CONSTANTS and stored in HALVES:
        args, kwargs = with_finite_constants(op.name, args, kwargs, stored)
    if op.name in FUSED:
        return compute_fused(op, args, kwargs, dtype, accumulate)
    return (compute_in_place if in_place else compute)(op, args, kwargs, dtype, accumulate)


def _narrowed(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    floats: list[Tensor],
    half: torch.dtype,
    in_place: bool,
    narrow: _Narrow,
) -> tuple[Args, Kwargs] | None:
    """Cast the inputs to `half`, apart from those that are updated or would be ruined.

    Return `None` if a weight does not fit.
    """
    if in_place:
        kept = [args[0]]
    elif op.kind is Kind.NORM:
        kept = floats[1:]
    elif op.name == "embedding" and kwargs.get("max_norm") is not None:
        kept = floats
    else:
        kept = []
    mask = None
    if op.name == "scaled_dot_product_attention":
        mask = argument(op.name, op.func, args, kwargs, "attn_mask")

    too_large = []

    def cast(tensor: Tensor) -> Tensor:
        if tensor.dtype == half or any(tensor is other for other in kept):
            return tensor
        is_mask = tensor is mask or (op.name in WRITE_CONSTANTS and not tensor.dim())
        result = finite_mask(tensor, half) if is_mask else narrow(tensor, half)
        if result is None:
            too_large.append(tensor)
        return tensor if result is None else result

    narrow_args, kwargs = map_call(cast, args, kwargs)
    if too_large:
        return None
    if op.name in GATES:
        narrow_args = with_packed_weights(op.name, args, narrow_args)
    return narrow_args, kwargs


def _into(
    out: Any,
    op: Op,
    args: Args,
    kwargs: Kwargs,
    rule: str,
    half: torch.dtype | None,
    accumulate: str,
    narrow: _Narrow,
) -> Any:
    """Serve `out=`: the result is the one without it, stored in the type that `out` has."""
    rest = {key: value for key, value in kwargs.items() if key != "out"}
    floats = float_tensors((*args, *rest.values()))
    if not floats:
        return op.func(*args, **kwargs)
    targets = [out] if isinstance(out, Tensor) else list(out)
    if rule == "follow" and any(t.dtype in FLOATS - HALVES for t in targets):
        rule = "float32"
    result = _run(op, args, rest, floats, rule, half, accumulate, narrow)
    values = [result] if isinstance(result, Tensor) else list(result)
    for target, value in zip(targets, values, strict=True):
        if not torch.can_cast(value.dtype, target.dtype):
            return op.func(*args, **kwargs)  # for its error
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return out if isinstance(out, Tensor) else type(result)(targets)


def _filled(op: Op, args: Args, kwargs: Kwargs, floats: list[Tensor]) -> Any:
    like = floats[0].dtype if floats and op.name != "full" else None
    dtype = kwargs.get("dtype") or like
    if dtype in HALVES:
        args, kwargs = with_finite_constants(op.name, args, kwargs, dtype)
    return op.func(*args, **kwargs)
