"""Stand-ins for stock ops that are wrong even in float32, as of PyTorch 2.13."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_kernels, torch_tensors
from halfwise.ops._op import implements, provides
from halfwise.ops._rerun import needs_rerun, rerun_gradients


@provides("stand_in", torch_kernels.weight_norm)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel treats the norm as a constant in its second derivative.

    The public layers get the true one. A direct call of the private op keeps PyTorch's, so that it
    agrees with the same call in float64.
    """
    if not torch_dispatch.is_called_by_weight_norm():
        return torch_kernels.weight_norm(v, g, dim)
    return _WeightNorm.apply(v, g, dim) if _is_fusable(v, g, dim) else _formula(v, g, dim)


@implements(torch_kernels.weight_norm)
def _half_weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    """On the CPU the fused half kernels sum in float32 and round once, so they need no copies."""
    is_served = v.is_cpu and _is_fusable(v, g, dim) and torch_dispatch.is_called_by_weight_norm()
    return _WeightNorm.apply(v, g, dim) if is_served else NotImplemented


def _formula(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _is_fusable(v: Tensor, g: Tensor, dim: int) -> bool:
    return (
        torch_tensors.is_ordinary(v, g)
        and (v.is_cpu or v.is_cuda)
        and (dim, v.dtype, v.device) == (0, g.dtype, g.device)
        and v.dim() > 1
        and v.numel() > 0
        and g.shape == (len(v), *[1] * (v.dim() - 1))
    )


class _WeightNorm(torch.autograd.Function):
    """The fused kernels for the result and the gradient, and the formula beyond them."""

    @staticmethod
    def forward(ctx: Any, v: Tensor, g: Tensor, dim: int) -> Tensor:
        weight, norms = torch_kernels.fused_weight_norm(v.contiguous(), g.contiguous(), dim)
        ctx.dim = dim
        ctx.save_for_backward(v, g, norms)
        return weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        v, g, norms = ctx.saved_tensors
        if needs_rerun(grad):
            formula = functools.partial(_formula, dim=ctx.dim)
            return tuple(rerun_gradients(formula, [v, g], ctx.needs_input_grad, [grad]))
        tensors = (tensor.contiguous() for tensor in (grad, v, g, norms))
        return *torch_kernels.fused_weight_norm_backward(*tensors, ctx.dim), None


def _group_norm(stock: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """On the CPU, the channels-last kernel cancels at a large mean, and can crash in backward."""
    if not (input.is_cpu and torch_tensors.is_ordinary(input)) or input.is_contiguous():
        return stock(input, *args, **kwargs)
    return torch.empty_like(input).copy_(stock(input.contiguous(), *args, **kwargs))


for _func in F.group_norm, torch.group_norm:
    provides("stand_in", _func)(functools.partial(_group_norm, _func))
