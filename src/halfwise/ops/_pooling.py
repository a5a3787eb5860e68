"""Max pooling on the CPU. It runs channels-last, and keeps its input's layout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.kernels.max_pool import (
    Pool,
    max_pool_backward,
    max_pool_forward,
    pooled_size,
    reference as pool_formula,
)
from halfwise.kernels.transpose import channels_first, layout_of
from halfwise.ops._floats import as_numbers
from halfwise.ops._op import Floats, Op, implements, provides
from halfwise.ops._rerun import needs_rerun
from halfwise.policy import Args, Kind, Kwargs, Trait

_LEAST_POOLED = 1 << 12


@implements(F.max_pool2d, torch.max_pool2d)
def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Any:
    """`F.max_pool2d` of a batch of half images, or `NotImplemented`."""
    if stride is None or (isinstance(stride, tuple | list) and not stride):
        stride = kernel_size
    numbers = [_per_axis(value) for value in (kernel_size, stride, padding)]
    if ceil_mode or return_indices or _per_axis(dilation) != (1, 1) or not all(numbers):
        return NotImplemented
    is_served = torch_tensors.is_ordinary(input) or torch_tensors.is_compiled(input)
    if not (is_served and input.is_cpu and input.dim() == 4):
        return NotImplemented
    # The kernel works across channels.
    if input.shape[1] < 2 or torch_tensors.likely_size(input) < _LEAST_POOLED:
        return NotImplemented
    plan = Pool(tuple(input.shape[2:]), *numbers)
    return _MaxPool.apply(input, plan) if pooled_size(plan) else NotImplemented


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, plan: Pool) -> Tensor:
        output, choices = max_pool_forward(plan, input)
        ctx.plan, ctx.is_last = plan, layout_of(input) != torch.contiguous_format
        ctx.save_for_backward(choices)
        return output if ctx.is_last else channels_first(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (choices,) = ctx.saved_tensors
        if needs_rerun(grad):
            return pool_formula.backward(ctx.plan, grad, choices), None
        result = max_pool_backward(ctx.plan, grad, choices)
        return result if ctx.is_last else channels_first(result), None


def _per_axis(value: Any) -> tuple[int, ...]:
    """Return a number for each axis, or none if `value` is anything else."""
    numbers = tuple(value) if isinstance(value, tuple | list) else (value,)
    is_plain = len(numbers) in (1, 2) and all(type(number) is int for number in numbers)
    return numbers * (2 // len(numbers)) if is_plain else ()


@provides("kind_for", "max_pool1d max_pool2d max_pool3d")
def _kind(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    """The gradient is a sum only if the windows overlap."""
    if op.name in Trait.ROUNDS_ONCE_ON_CUDA and floats[0].is_cuda:
        return Kind.STOCK
    names = "kernel_size", "stride", "dilation"
    size, stride, dilation = (as_numbers(op.argument(args, kwargs, name)) for name in names)
    overlaps = bool(stride) and min(stride) <= (max(size) - 1) * max(dilation, default=1)
    return Kind.SUM if overlaps else Kind.STOCK
