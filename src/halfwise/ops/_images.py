"""Convolution and max pooling on the CPU. Both run channels-last, and keep their input's layout.

PyTorch reorders a convolution's tensors itself, more slowly. That only matters where the images
are large beside the weights.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise import _torch, kernels
from halfwise.kernels import channels_first, channels_last
from halfwise.kernels._reference import max_pool as pool_formula
from halfwise.ops import _products
from halfwise.ops._rerun import needs_rerun

# With fewer multiplications, the gain does not pay for the Python.
_LEAST_WORK = 1 << 25
# With fewer of these, reordering the weights costs more than the images gain.
_LEAST_VALUES, _LEAST_PIXELS, _LEAST_CHANNELS = 1 << 18, 1 << 11, 4
# Grouped kernels gain only from this width on.
_LEAST_GROUPED_TAPS = 31
_LEAST_POOLED = 1 << 12


class _Options(NamedTuple):
    """The last arguments of `torch.convolution`."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


def convolution(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Any:
    """`F.conv1d`, `F.conv2d` or `F.conv3d`, by `rank`; else `NotImplemented`."""
    if not (_torch.is_ordinary(input, weight, bias) and _gains(rank, input, weight)):
        return NotImplemented
    stride, padding, dilation = (_per_axis(value, rank) for value in (stride, padding, dilation))
    if not (
        stride and padding and dilation
        and all(t.is_cpu and t.dtype == input.dtype for t in (weight, bias) if t is not None)
        and (rank == 1 or (_is_channels_first(input) and _is_channels_first(weight)))
        and all(map(_is_safe, input.shape[2:], weight.shape[2:], stride, padding, dilation))
        and _products.cpu_multiplies(input.dtype)
    ):  # fmt: skip
        return NotImplemented
    if rank > 1:
        options = _Options(stride, padding, dilation, False, (0,) * rank, groups)
        return _Convolution.apply(input, weight, bias, options)
    options = _Options((1, *stride), (0, *padding), (1, *dilation), False, (0, 0), groups)
    return _Convolution.apply(input.unsqueeze(2), weight.unsqueeze(2), bias, options).squeeze(2)


def _gains(rank: int, input: Tensor, weight: Tensor) -> bool:
    """Tell whether a convolution of these shapes is faster channels-last."""
    values = input.numel()
    if values < _LEAST_VALUES or not input.dim() == weight.dim() == rank + 2:
        return False
    batch, channels = input.shape[:2]
    if channels < _LEAST_CHANNELS or values * weight.numel() < _LEAST_WORK * channels:
        return False
    if weight.shape[1] != channels:
        return rank < 3 and math.prod(weight.shape[2:]) >= _LEAST_GROUPED_TAPS
    # The stock op copies a sequence that is channels-last already, and then reorders it.
    return values >= _LEAST_PIXELS * batch * channels or (rank == 1 and input.stride(1) == 1)


def _is_channels_first(tensor: Tensor) -> bool:
    # A 1x1 or depthwise weight is contiguous in either layout, yet its strides decide the result's.
    steps = tensor.stride()
    return tensor.is_contiguous() and (steps[1], steps[-1]) == (math.prod(tensor.shape[2:]), 1)


def _is_safe(size: int, window: int, stride: int, padding: int, dilation: int) -> bool:
    """Check one axis. Channels-last kernels crash, or give garbage, where padding outweighs it."""
    return padding <= dilation * (window - 1) < size and stride <= size


class _Convolution(torch.autograd.Function):
    """Saves the tensors as they came, since the op before often holds the input too."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, options: _Options
    ) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(input, weight)
        output = torch.convolution(channels_last(input), channels_last(weight), bias, *options)
        return channels_first(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = grad, *ctx.saved_tensors
        rest = [len(tensors[2])], *ctx.options, ctx.needs_input_grad[:3]
        with _torch.without_autocast():
            if needs_rerun(grad):
                return *torch.ops.aten.convolution_backward(*tensors, *rest), None
            *grads, bias = torch.ops.aten.convolution_backward(*map(channels_last, tensors), *rest)
        return *(None if found is None else channels_first(found) for found in grads), bias, None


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
    numbers = [_per_axis(value, 2) for value in (kernel_size, stride, padding)]
    if ceil_mode or return_indices or _per_axis(dilation, 2) != (1, 1) or not all(numbers):
        return NotImplemented
    if not (input.is_cpu and _torch.is_ordinary(input) and input.dim() == 4):
        return NotImplemented
    if input.shape[1] < 2 or input.numel() < _LEAST_POOLED:  # The kernel works across channels.
        return NotImplemented
    plan = kernels.Pool(tuple(input.shape[2:]), *numbers)
    return _MaxPool.apply(input, plan) if kernels.pooled_size(plan) else NotImplemented


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, plan: kernels.Pool) -> Tensor:
        output, choices = kernels.max_pool_forward(plan, input)
        ctx.plan, ctx.is_last = plan, layout_of(input) != torch.contiguous_format
        ctx.save_for_backward(choices)
        return output if ctx.is_last else channels_first(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (choices,) = ctx.saved_tensors
        if needs_rerun(grad):
            return pool_formula.backward(ctx.plan, grad, choices), None
        result = kernels.max_pool_backward(ctx.plan, grad, choices)
        return result if ctx.is_last else channels_first(result), None


def layout_of(input: Tensor) -> torch.memory_format:
    """Return channels-last for a tensor in that order, gaps or not; otherwise contiguous."""
    if input.dim() not in (4, 5) or input.is_contiguous() or input.stride(1) == 0:
        return torch.contiguous_format
    sizes, strides, span = input.shape, input.stride(), 0
    for dim in (1, *range(input.dim() - 1, 1, -1), 0):
        if strides[dim] < span or (dim == 0 and span == strides[1]):
            return torch.contiguous_format
        span = strides[dim] * sizes[dim]
    return torch.channels_last if input.dim() == 4 else torch.channels_last_3d


def _per_axis(value: Any, rank: int) -> tuple[int, ...]:
    """Return a number for each axis, or none if `value` is anything else."""
    numbers = tuple(value) if isinstance(value, tuple | list) else (value,)
    is_plain = len(numbers) in (1, rank) and all(type(number) is int for number in numbers)
    return numbers * (rank // len(numbers)) if is_plain else ()


KERNELS = {
    F.conv1d: functools.partial(convolution, 1),
    F.conv2d: functools.partial(convolution, 2),
    F.conv3d: functools.partial(convolution, 3),
    F.max_pool2d: max_pool2d,
    torch.max_pool2d: max_pool2d,
}
