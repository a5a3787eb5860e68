"""Layer, RMS, group, instance and batch norm of half tensors, with float32 statistics."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise._errors import type_name
from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._memory import empty_like
from halfwise.kernels._observe import observed
from halfwise.kernels._plans import ChannelNorm, Grads, Normalised, Plan, RowNorm, Running
from halfwise.kernels._reference import normalise as reference
from halfwise.kernels._tensors import HALF_CODES, address_or_null

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@observed
def norm_forward(
    plan: Plan, input: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running = None
) -> Normalised:
    """Return the result and its statistics, and update the running mean and variance.

    The result is channels-last if the input of a `ChannelNorm` is, and otherwise contiguous.
    """
    count = _check(plan, input, weight, bias, *(running or ()))[1]
    if isinstance(plan, ChannelNorm):
        _check_running(plan, input, running)
    input = input.contiguous(memory_format=_layout(plan, input))
    tracked = running and (_floats(running[0]), _floats(running[1]))
    kernels = _kernels(input, weight, bias, *(running or ()))
    if kernels and (out := empty_like(input)) is not None:
        weight, bias = _floats(weight), _floats(bias)
        rstd = input.new_empty(count, dtype=torch.float32)
        mean = torch.empty_like(rstd) if _has_mean(plan) else None
        norm = HALF_CODES[input.dtype], *_addresses(input, weight, mean, rstd)
        options = *_addresses(bias), plan.eps
        last = out.data_ptr(), torch.get_num_threads()
        if isinstance(plan, RowNorm):
            kernels.row_norm_forward(norm, count, input.numel() // count, *options, *last)
        else:
            updates = *_addresses(*(tracked or (None, None))), plan.momentum
            kernels.channel_norm_forward(norm, _sizes(plan, input), *options, *updates, *last)
    else:
        out, mean, rstd = reference.forward(plan, input, weight, bias, tracked)
    if running and tracked and isinstance(plan, ChannelNorm) and plan.training:
        for original, copy in zip(running, tracked, strict=True):
            if copy is not original:
                original.data.copy_(copy)
    return out, mean, rstd


@observed
def norm_backward(
    plan: Plan,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    wanted: Sequence[bool],
) -> Grads:
    """Return the `wanted` gradients of the input, weight and bias. The last two may be float32."""
    shape, count = _check(plan, input, weight)
    if grad.shape != input.shape or grad.dtype != input.dtype:
        raise ValueError("grad must have the shape and type of the input")
    if rstd.numel() != count or (0 if mean is None else mean.numel()) != count * _has_mean(plan):
        raise ValueError("the statistics are not those of this input")
    layout = _layout(plan, input)
    grad, input = grad.contiguous(memory_format=layout), input.contiguous(memory_format=layout)
    kernels = _kernels(grad, input, weight, mean, rstd)
    if not kernels or (out := empty_like(input if wanted[0] else rstd)) is None:
        return reference.backward(plan, grad, input, weight, mean, rstd, wanted)
    weight, mean, rstd = _floats(weight), _floats(mean), _floats(rstd)
    grads = (
        out if wanted[0] else None,
        rstd.new_empty(shape) if wanted[1] else None,
        rstd.new_empty(shape) if wanted[2] else None,
    )
    norm = HALF_CODES[input.dtype], *_addresses(input, weight, mean, rstd)
    last = *_addresses(grad, *grads), torch.get_num_threads()
    if isinstance(plan, RowNorm):
        kernels.row_norm_backward(norm, count, input.numel() // count, *last)
    else:
        kernels.channel_norm_backward(norm, _sizes(plan, input), *last)
    return grads


def _check(plan: Plan, input: Tensor, *parameters: Tensor | None) -> tuple[tuple[int, ...], int]:
    """Return the shape of a parameter, and the number of statistics."""
    if input.dtype not in HALF_CODES:
        raise TypeError(f"input must be float16 or bfloat16, not {type_name(input.dtype)}")
    sizes, elements = tuple(input.shape), input.numel()
    if isinstance(plan, RowNorm):
        shape = plan.shape
        count = elements // math.prod(shape) if elements and sizes[-len(shape) :] == shape else 0
    else:
        shape = sizes[1:2]
        fits = elements and shape and plan.groups >= 0 and sizes[1] % (plan.groups or 1) == 0
        count = (sizes[0] * plan.groups or sizes[1]) if fits else 0
    if not count:
        raise ValueError(f"{plan} cannot take an input of shape {sizes}")
    for parameter in parameters:
        if parameter is not None and parameter.shape != shape:
            raise ValueError(f"a parameter must have shape {shape}, not {tuple(parameter.shape)}")
    return shape, count


def _check_running(plan: ChannelNorm, input: Tensor, running: Running) -> None:
    if not plan.training and (plan.groups or not running):
        raise ValueError("outside training, there is only batch norm with running statistics")
    if running and plan.groups not in (0, input.shape[1]):
        raise ValueError("only batch and instance norm have running statistics")


def _has_mean(plan: Plan) -> bool:
    return not isinstance(plan, RowNorm) or plan.centred


def _layout(plan: Plan, input: Tensor) -> torch.memory_format:
    if not input.is_contiguous() and isinstance(plan, ChannelNorm):
        layout = _CHANNELS_LAST.get(input.ndim)
        if layout and input.is_contiguous(memory_format=layout):
            return layout
    return torch.contiguous_format


def _sizes(plan: ChannelNorm, input: Tensor) -> tuple[int, int, int, int, bool, bool]:
    batch, channels, *plane = input.shape
    return batch, channels, math.prod(plane), plan.groups, not input.is_contiguous(), plan.training


def _kernels(*tensors: Tensor | None) -> Any:
    return kernels_for(*[tensor for tensor in tensors if tensor is not None])


def _floats(tensor: Tensor | None) -> Any:
    """Return the tensor itself if it is None or contiguous float32, or else such a copy."""
    if tensor is None or (tensor.dtype == torch.float32 and tensor.is_contiguous()):
        return tensor
    return tensor.detach().float().contiguous()


def _addresses(*tensors: Tensor | None) -> list[int]:
    return list(map(address_or_null, tensors))
