"""Running one op with a chosen result type: on the stock kernel, on ours, or widened."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from halfwise._core import warn
from halfwise.ops._floats import (
    HALVES,
    asked_type,
    cast,
    float_tensors,
    is_eager_cuda_half,
    map_call,
    widest,
)
from halfwise.ops._op import Op
from halfwise.ops._second_order import twice_differentiable
from halfwise.ops._widen import widened
from halfwise.policy import Args, Kind, Kwargs, Trait, with_torch_names

_SUMMING = (Kind.SUM, Kind.NORM, Kind.PRODUCT, Kind.UNSOUND)
_NOT_IN_HALF = ("not implemented for '", "Half without overflow", "BFloat16 without overflow")


def compute(op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype, accumulate: str) -> Any:
    """Return the op's result in `dtype`, rounded once. Inputs are never narrowed here."""
    floats = float_tensors((*args, *kwargs.values()))
    kind = op.kind_of(args, kwargs, floats)
    if kind is Kind.FLOAT32_ONLY:
        if all(tensor.dtype not in HALVES for tensor in floats):
            return op.func(*args, **kwargs)
        return widened(op.func, args, kwargs, torch.float32, dtype, _written(op, args, kwargs))
    wide = _working_type(op, kind, args, kwargs, floats, dtype, accumulate)
    if op.cuda_reduction and wide == torch.float32 and _widens_on_cuda(op, args, kwargs):
        result = op.cuda_reduction(op, args, kwargs)
        if result is not NotImplemented:
            return cast(result, asked_type(args, kwargs) or dtype)
    is_unrounded = dtype == wide == torch.float32 and accumulate != "native"
    if op.unrounded_kernel and is_unrounded:
        result = op.unrounded_kernel(*args, **with_torch_names(kwargs))
        if result is not NotImplemented:
            return result
    elif op.kernel and _suits_kernel(op, floats[0], dtype, wide, accumulate):
        result = op.kernel(*args, **with_torch_names(kwargs))
        if result is not NotImplemented:
            return result if asked_type(args, kwargs) else cast(result, dtype)
    if wide == dtype and all(tensor.dtype == wide for tensor in floats):
        return stock(op, args, kwargs)
    result_type = None if wide == dtype else dtype
    func = op.func if accumulate == "native" else op.stand_in or op.func
    is_sparse = bool(op.is_sparse and op.is_sparse(op, args, kwargs))
    return widened(func, args, kwargs, wide, result_type, _written(op, args, kwargs), is_sparse)


def compute_fused(op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype, accumulate: str) -> Any:
    """`compute` for attention and recurrent layers, whose stock kernels lack a double backward."""
    if op.kernel and dtype in HALVES and accumulate != "native":
        result = op.kernel(*args, **kwargs)
        if result is not NotImplemented:
            return result
    run = functools.partial(compute, _without_kernel(op), dtype=dtype, accumulate=accumulate)
    return twice_differentiable(op, args, kwargs, run)


@functools.cache
def _without_kernel(op: Op) -> Op:
    return dataclasses.replace(op, kernel=None)


def _widens_on_cuda(op: Op, args: Args, kwargs: Kwargs) -> bool:
    if not (args and is_eager_cuda_half(args[0]) and op.name in Trait.WIDENS_ON_CUDA):
        return False
    return asked_type(args, kwargs) in (None, torch.float32, *HALVES)


def _suits_kernel(
    op: Op, source: Tensor, dtype: torch.dtype, wide: torch.dtype, accumulate: str
) -> bool:
    if source.dtype not in HALVES:
        return False
    if op.kind is Kind.PRODUCT:
        return dtype in HALVES and source.is_cpu
    if op.kind is Kind.STOCK:
        return dtype == source.dtype and accumulate != "native"
    gives_type = dtype in HALVES or op.rule == "float32"  # A loss's kernel has a float32 result.
    return gives_type and wide == torch.float32 and accumulate != "native"


def compute_wide(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op that has no half input, in a program that does use a half type."""
    if op.unfused:
        return twice_differentiable(op, args, kwargs, lambda a, k: op.func(*a, **k))
    if op.wide_kernel and (result := op.wide_kernel(*args, **kwargs)) is not NotImplemented:
        return result
    return (op.stand_in or op.func)(*args, **kwargs)


def compute_in_place(
    op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype, accumulate: str
) -> Any:
    """Update the op's first argument, which keeps its type, computing in at least `dtype`."""
    target = args[0]
    floats = float_tensors((*args, *kwargs.values()))
    if (kind := op.kind_of(args, kwargs, floats)) is Kind.MOVE:
        wide = target.dtype
    else:
        least = widest([dtype, target.dtype])
        wide = _working_type(op, kind, args, kwargs, floats, least, accumulate)
    if op.kernel and target.dtype in HALVES and wide == torch.float32 and accumulate != "native":
        result = op.kernel(*args, **with_torch_names(kwargs))
        if result is not NotImplemented:
            return result
    args, kwargs = map_call(lambda tensor: tensor.to(wide), args, kwargs)
    if wide != target.dtype and asked_type((), kwargs) == target.dtype:
        kwargs = {**kwargs, "dtype": wide}
    result = stock(op, args, kwargs, in_place=True)
    return result if args[0] is target else target.copy_(args[0])


def stock(op: Op, args: Args, kwargs: Kwargs, in_place: bool = False) -> Any:
    """Call the stock kernel; if it lacks the half type, or refuses a number for it, widen."""
    try:
        return op.func(*args, **kwargs)
    except RuntimeError as error:
        halves = [t for t in float_tensors((*args, *kwargs.values())) if t.dtype in HALVES]
        if not halves or not any(text in str(error) for text in _NOT_IN_HALF) or "out" in kwargs:
            raise
    if in_place or kwargs.get("inplace") is True:
        target, (args, kwargs) = args[0], map_call(Tensor.float, args, kwargs)
        op.func(*args, **kwargs)
        return target.copy_(args[0])
    return widened(op.func, args, kwargs, result=halves[0].dtype)


def _working_type(
    op: Op,
    kind: Kind,
    args: Args,
    kwargs: Kwargs,
    floats: list[Tensor],
    dtype: torch.dtype,
    accumulate: str,
) -> torch.dtype:
    """Return the type to compute in, for a result of type `dtype`."""
    is_half = floats[0].dtype in HALVES and accumulate != "native"
    if (
        is_half
        and kind is Kind.SUM
        and op.needs_float64
        and op.needs_float64(op, args, kwargs, floats[0])
    ):
        return torch.float64
    if dtype not in HALVES:
        return torch.float64 if accumulate == "float64" and kind in _SUMMING else dtype
    if kind is Kind.UNSOUND or any(tensor.dtype != dtype for tensor in floats):
        return torch.float32
    if kind is Kind.PRODUCT:
        return torch.float32 if op.widens and op.widens(op, floats[0]) else dtype
    return torch.float32 if kind in _SUMMING and accumulate != "native" else dtype


@functools.cache
def warn_native() -> None:
    """Say, once, what `accumulate="native"` gives up."""
    warn(
        "accumulate='native' runs PyTorch's own half kernels, and some of them sum in half: a sum "
        "of ones stalls at 2048 in float16 and at 256 in bfloat16. Use accumulate='float32'."
    )


def _written(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor | None]:
    return op.written(op, args, kwargs) if op.written else []
