"""The rule "wide": a product of half operands, whose float32 result is never rounded to half.

Any product can get that by widening its narrowed operands. The matrix products here are faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_distributed, torch_kernels, torch_tensors
from halfwise.ops._floats import HALVES
from halfwise.ops._op import Floats, Op, provides
from halfwise.ops._products import cpu_multiplies, linear
from halfwise.policy import Args, Kwargs, Trait

# With fewer multiplications than this, the CPU's float32 kernel is as quick as two half passes.
_LEAST_FOR_TWO_PASSES = 1 << 22


def addends(op: Op, args: Args, kwargs: Kwargs) -> Floats:
    """Return a product's bias, which a float32 result has no reason to narrow."""
    is_first = op.name in Trait.BIAS_FIRST
    bias = (
        args[0] if is_first and args else op.argument(args, kwargs, "input" if is_first else "bias")
    )
    factors = sum(value is bias for value in (*args, *kwargs.values())) - 1
    return [bias] if isinstance(bias, Tensor) and not factors else []


def factors(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Floats:
    """Return what a product multiplies: its inputs, without a bias or a mask."""
    others = [*addends(op, args, kwargs), op.mask and op.mask(op, args, kwargs)]
    return [tensor for tensor in floats if not any(tensor is other for other in others)]


def features(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> int:
    """Return how many numbers a product gives for each row or pixel."""
    weight = op.argument(args, kwargs, "weight")
    if not isinstance(weight, Tensor):
        sizes = floats[-1].shape if floats[-1].ndim > 1 and not floats[-1].is_nested else (1,)
        return max(sizes) if op.name in ("einsum", "tensordot", "inner") else sizes[-1]
    return weight.shape["transpose" in op.name] if weight.ndim > 1 else 1


def wide_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear` in float32 or float64, by the fastest way. The factors have one type."""
    result = _linear(input, weight, bias) if input.dtype in HALVES else NotImplemented
    if result is not NotImplemented:
        return result
    dtype = torch.promote_types(input.dtype, torch.float32)
    return F.linear(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


@provides("wide_product", F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    is_plain = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    if not (is_plain and _is_served(input, weight)):
        return NotImplemented
    if input.is_cuda:
        result = _OnePass.apply(input.reshape(-1, input.shape[-1]), weight)
    else:
        result = _in_two_passes(input.reshape(-1, input.shape[-1]), weight)
    return (result if bias is None else result.add_(bias)).view(*input.shape[:-1], -1)


@provides("wide_product", torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(*args: Any, **kwargs: Any) -> Any:
    is_plain = len(args) == 2 and not kwargs and getattr(args[1], "ndim", 0) == 2
    return _linear(args[0], args[1].t()) if is_plain else NotImplemented


@provides("wide_product", torch.mm, Tensor.mm)
def _mm(*args: Any, **kwargs: Any) -> Any:
    return _matmul(*args, **kwargs) if args and args[0].ndim == 2 else NotImplemented


@provides("wide_product", torch.addmm, Tensor.addmm)
def _addmm(*args: Any, **kwargs: Any) -> Any:
    is_plain = len(args) == 3 and not kwargs and args[1].ndim == args[2].ndim == 2
    return _linear(args[1], args[2].t(), args[0]) if is_plain else NotImplemented


def _is_served(input: Tensor, weight: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() and not torch_tensors.is_transforming()
    if not (is_traced or torch_tensors.is_ordinary(input, weight)):
        return False
    for t in input, weight:
        if t.layout is not torch.strided or t.is_nested or torch_distributed.is_sharded(t):
            return False
    if input.shape[-1:] != weight.shape[1:] or not (input.numel() and weight.numel()):
        return False
    if input.is_cuda:
        return weight.is_cuda and torch_kernels.cuda_gives_float32(input)
    # A first pass in float16 could overflow. The size of a traced input may not be known.
    size = weight.numel() * (1 << 10 if is_traced else input.numel() // input.shape[-1])
    is_native = cpu_multiplies(input.dtype) and "avx512_bf16" in torch_kernels.cpu_features()
    is_native = is_native and input.is_cpu and input.dtype == torch.bfloat16
    return is_native and size >= _LEAST_FOR_TWO_PASSES


def _in_two_passes(rows: Tensor, weight: Tensor) -> Tensor:
    """The CPU has no half product with a float32 result, so a second finds what the first lost.

    It subtracts before it rounds. Every derivative is the first pass's.
    """
    high = linear(rows, weight)
    high = F.linear(rows, weight) if high is NotImplemented else high
    low = torch.addmm(high.detach(), rows.detach(), weight.detach().t(), beta=-1)
    return high.float().add_(low.nan_to_num_(0.0, 0.0, 0.0))  # An infinite result stays so.


class _OnePass(torch.autograd.Function):
    """CUDA's product with a float32 result has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(rows if needs[1] else None, weight if needs[0] else None)
        ctx.half = rows.dtype
        return torch.mm(rows, weight.t(), out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, weight), grad = ctx.saved_tensors, grad.to(ctx.half)
        with torch_dispatch.without_autocast():
            return (
                None if weight is None else grad @ weight,
                None if rows is None else grad.t() @ rows,
            )
