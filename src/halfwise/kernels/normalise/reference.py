"""The norms, by ATen's fused ops.

CUDA's half kernels for layer, RMS and batch norm keep float32 statistics and round once, so they
mostly read the half tensors, as cuDNN's do for float16. Everything else runs on float32 copies.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_kernels

_ATEN = torch.ops.aten


class RowNorm(NamedTuple):
    """Layer norm over the last dimensions, which have `shape`; or RMS norm, if not `centred`."""

    shape: tuple[int, ...]
    centred: bool
    eps: float


class ChannelNorm(NamedTuple):
    """Group norm of (batch, channels, ...), or batch norm if `groups` is 0.

    Instance norm has a group for each channel. A batch norm that is not `training` takes its
    statistics from the running ones.
    """

    groups: int
    training: bool
    eps: float
    momentum: float = 0.0


Plan = RowNorm | ChannelNorm
Running = tuple[Tensor, Tensor] | None
# The result, the mean (None for RMS norm) and rstd, which is 1 / sqrt(variance + eps).
Normalised = tuple[Tensor, Tensor | None, Tensor]
# Those of the input, the weight and the bias.
Grads = Sequence[Tensor | None]


@torch.no_grad()
def forward(
    plan: Plan, input: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running
) -> Normalised:
    with torch_dispatch.without_autocast():
        if isinstance(plan, RowNorm):
            out, mean, rstd = _rows_forward(plan, input, weight, bias)
        else:
            run = _groups_forward if plan.groups else _batch_forward
            out, mean, rstd = run(plan, input, _wide(weight), _wide(bias), running)
        return _like(out, input), mean, rstd


@torch.no_grad()
def backward(
    plan: Plan,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    wanted: Sequence[bool],
) -> Grads:
    wanted, mean, rstd = list(wanted), _wide(mean), _wide(rstd)
    with torch_dispatch.without_autocast():
        if isinstance(plan, RowNorm):
            grads = _rows_backward(plan, grad, input, weight, mean, rstd, wanted)
        else:
            # Some kernels give no gradient to the bias unless there is a weight.
            weight = rstd.new_ones(input.shape[1]) if weight is None else _wide(weight)
            run = _groups_backward if plan.groups else _batch_backward
            grads = run(plan, grad, input, weight, mean, rstd, wanted)
        first, *others = (g if keep else None for g, keep in zip(grads, wanted, strict=True))
        return None if first is None else _like(first, input), *others


def _wide(tensor: Tensor | None) -> Any:
    """Return contiguous float32 values. ATen's group norm ignores its arguments' strides."""
    return None if tensor is None else tensor.float().contiguous()


def _like(result: Tensor, input: Tensor) -> Tensor:
    """Return the result with the input's type and layout."""
    if result.dtype == input.dtype and result.stride() == input.stride():
        return result
    return torch.empty_like(input).copy_(result)


def are_cuda_halves(first: Any, *others: Tensor | None) -> bool:
    """Tell whether CUDA's row kernels can read these as they are. They insist on one type."""
    return first.is_cuda and all(t is None or t.dtype == first.dtype for t in others)


def has_sound_gradient(plan: ChannelNorm, input: Tensor) -> bool:
    """Tell whether a stock kernel gives a batch norm's gradient from the half tensors.

    Unless channels come last, CUDA's own rounds each product to half before it sums.
    """
    return input.is_cuda and (_has_channels_last(input) or _has_cudnn_gradient(plan, input))


def _has_channels_last(input: Tensor) -> bool:
    return input.stride(1) == 1 and input.shape[1] > 1


def _has_cudnn_gradient(plan: ChannelNorm, input: Tensor) -> bool:
    return _suits_cudnn(plan, input) and not torch_kernels.cudnn_norm_keeps_state(input)


def _suits_cudnn(plan: ChannelNorm, input: Tensor) -> bool:
    return plan.training and input.is_cuda and torch_kernels.cudnn_takes_norm(input, plan.eps)


def _alike(*tensors: Tensor | None) -> Sequence[Any]:
    return tensors if are_cuda_halves(*tensors) else [_wide(tensor) for tensor in tensors]


def _rows_forward(
    plan: RowNorm, input: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Normalised:
    input, weight, bias = _alike(input, weight, bias)
    if plan.centred:
        return torch.native_layer_norm(input, plan.shape, weight, bias, plan.eps)
    out, rstd = torch_kernels.fused_rms_norm()(input, plan.shape, weight, plan.eps)
    return out, None, rstd


def _rows_backward(
    plan: RowNorm,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    wanted: list[bool],
) -> Grads:
    grad, input, weight = _alike(grad, input, weight)
    rank = len(plan.shape)
    rstd = rstd.reshape(input.shape[:-rank] + (1,) * rank)
    if weight is None and (wanted[1] or wanted[2]):
        weight = input.new_ones(plan.shape)
    if mean is not None:
        # The op looks only at the shape and type of its bias.
        stats = mean.reshape(rstd.shape), rstd
        return _ATEN.native_layer_norm_backward(
            grad, input, plan.shape, *stats, weight, weight, wanted
        )
    if input.is_cuda:
        fused = torch_kernels.fused_rms_norm(backward=True)
        return *fused(grad, input, plan.shape, rstd, weight, wanted[:2]), None
    normal = input * rstd
    weighted = grad if weight is None else grad * weight
    along = (weighted * normal).mean(tuple(range(-rank, 0)), keepdim=True)
    return (weighted - normal * along) * rstd, (grad * normal).sum_to_size(plan.shape), None


def _batch_forward(
    plan: ChannelNorm, input: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running
) -> Normalised:
    # In PyTorch 2.13, the CPU's channels-last kernels lose accuracy over a large batch.
    input = input if input.is_cuda else _plain(input)
    options = plan.training, plan.momentum, plan.eps
    pair = running or (None, None)
    if weight is not None and bias is not None and _suits_cudnn(plan, input):
        return torch.cudnn_batch_norm(input, weight, bias, pair[0], pair[1], *options)[:3]
    out, mean, rstd = torch.native_batch_norm(input, weight, bias, pair[0], pair[1], *options)
    if running and not plan.training:
        return out, running[0].clone(), (running[1] + plan.eps).rsqrt()
    return out, mean, rstd


def _batch_backward(
    plan: ChannelNorm,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    wanted: list[bool],
) -> Grads:
    if _has_cudnn_gradient(plan, input):
        state = input.new_empty(0, dtype=torch.uint8)
        return _ATEN.cudnn_batch_norm_backward(
            input, grad, weight, None, None, mean, rstd, plan.eps, state
        )
    grads: list[Tensor | None] = [None] * 3
    mask = [wanted[0] and plan.training, *wanted[1:]]
    if any(mask):
        is_sound = has_sound_gradient(plan, input)
        pair = (grad, input) if is_sound else (_plain(grad), _plain(input))
        grads[:] = _ATEN.native_batch_norm_backward(
            *pair, weight, None, None, mean, rstd, True, plan.eps, mask
        )
    if wanted[0] and not plan.training:
        scale = (weight * rstd).view(-1, *[1] * (input.ndim - 2))
        grads[0] = torch.mul(grad, scale, out=torch.empty_like(input))
    return grads


def _plain(tensor: Tensor) -> Tensor:
    """Return a contiguous float32 copy, whose strides cannot be taken for channels-last."""
    return tensor.to(torch.float32, memory_format=torch.contiguous_format)


def _group_sizes(plan: ChannelNorm, input: Tensor) -> tuple[int, int, int, int]:
    return input.shape[0], input.shape[1], math.prod(input.shape[2:]), plan.groups


def _groups_forward(
    plan: ChannelNorm, input: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running
) -> Normalised:
    input = _plain(input)
    if running:
        variance, mean = torch.var_mean(input.flatten(2), 2)
        running[0].lerp_(mean.mean(0), plan.momentum)
        running[1].lerp_(variance.mean(0), plan.momentum)
    return torch.native_group_norm(input, weight, bias, *_group_sizes(plan, input), plan.eps)


def _groups_backward(
    plan: ChannelNorm,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    wanted: list[bool],
) -> Grads:
    sizes = _group_sizes(plan, input)
    return _ATEN.native_group_norm_backward(
        _plain(grad), _plain(input), mean, rstd, weight, *sizes, wanted
    )
