"""The derivatives of every norm: a kernel for the first, and float32 ops for the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise import _torch, kernels
from halfwise.kernels import ChannelNorm, RowNorm
from halfwise.ops._norm_blocks import second_derivative
from halfwise.ops._norm_formulas import Formulas


def normalise(
    plan: RowNorm | ChannelNorm,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Run a norm whose arguments have been checked."""
    if torch.is_grad_enabled() and (
        input.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    ):
        return _Norm.apply(input, weight, bias, plan, running)
    return kernels.norm_forward(plan, input, weight, bias, running)[0]


class _Norm(torch.autograd.Function):
    """Autograd casts each gradient that this returns to its tensor's type."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, plan: Any, running: Any
    ) -> Tensor:
        out, mean, rstd = kernels.norm_forward(plan, input, weight, bias, running)
        ctx.plan = plan
        ctx.save_for_backward(input, weight, mean, rstd)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, rstd = saved = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        if not _torch.is_ordinary(grad):
            with _torch.without_autocast():
                grads = Formulas(ctx.plan, grad, *saved).first(wanted)
        elif torch.is_grad_enabled():
            grads = _NormGradient.apply(grad, *saved, ctx.plan, wanted)
        else:
            grads = kernels.norm_backward(ctx.plan, grad, input, weight, mean, rstd, wanted)
        return *grads, None, None


class _NormGradient(torch.autograd.Function):
    """The backward pass as one op, so that its parts' derivatives are summed in float32."""

    @staticmethod
    def forward(
        ctx: Any,
        grad: Tensor,
        input: Tensor,
        weight: Tensor | None,
        mean: Tensor | None,
        rstd: Tensor,
        plan: Any,
        wanted: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, input, weight, mean, rstd)
        return tuple(kernels.norm_backward(plan, grad, input, weight, mean, rstd, wanted))

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        with _torch.without_autocast():
            wanted = ctx.needs_input_grad[:3]
            grads = second_derivative(ctx.plan, ctx.saved_tensors, directions, wanted)
        return *grads, None, None, None, None
