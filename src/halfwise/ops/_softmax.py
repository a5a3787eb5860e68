"""Softmax and log-softmax that read half, compute in float32 and round once."""

from typing import Any

import torch
from torch import Tensor

from halfwise import _torch, kernels
from halfwise.ops._floats import HALVES


def softmax(
    input: Tensor,
    dim: int,
    *,
    log: bool,
    temperature: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Any:
    """The softmax of half `input / temperature`, in its type or float32; else `NotImplemented`."""
    rank = max(1, input.dim())
    if not (
        input.dtype in HALVES
        and dtype in (None, input.dtype, torch.float32)
        and type(dim) is int
        and -rank <= dim < rank
        and 1e-30 < temperature < 1e30  # Its reciprocal is a float32.
        and _torch.is_ordinary(input)
    ):
        return NotImplemented
    options = dim % rank, bool(log), float(temperature)
    if input.requires_grad and torch.is_grad_enabled():
        return _Softmax.apply(input.contiguous(), options, dtype or input.dtype)
    return kernels.softmax_forward(input, *options, dtype or input.dtype)


class _Softmax(torch.autograd.Function):
    """Saves its input: a gradient made from the rounded result would be rounded twice."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, options: tuple[int, bool, float], dtype: torch.dtype
    ) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(input)
        return kernels.softmax_forward(input, *options, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input,) = ctx.saved_tensors
        dim, log, temperature = ctx.options
        graph = torch.is_grad_enabled() or not _torch.is_ordinary(grad)
        return kernels.softmax_backward(grad, input, dim, log, temperature, graph), None, None
