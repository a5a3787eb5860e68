"""The normalisation layers, for half inputs. Each returns `NotImplemented` for an odd call.

The stock op then serves it, or words the error.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.kernels.normalise import ChannelNorm, RowNorm
from halfwise.kernels.transpose import layout_of
from halfwise.ops._floats import HALVES, half_type
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._normalise import normalise, repeated
from halfwise.ops._op import Op, implements, provides
from halfwise.ops._shortcuts import plain_rule
from halfwise.policy import Args, Kwargs

_PARAMETER_TYPES = HALVES | {torch.float32}
# PyTorch takes the epsilon of the type that it computes in.
_RMS_EPS = torch.finfo(torch.float32).eps


@implements(F.layer_norm, torch.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    """`F.layer_norm` and `torch.layer_norm`."""
    options = _row_options(normalized_shape, True, eps)
    if (result := repeated(options, input, weight, bias, None, None)) is not None:
        return result
    if input.dtype not in HALVES or not _serves_rows(input, normalized_shape, eps, weight, bias):
        return NotImplemented
    plan = RowNorm(tuple(normalized_shape), True, eps)
    return normalise(plan, input.contiguous(), weight, bias, None, options)


@implements(F.rms_norm, torch.rms_norm)
def rms_norm(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`F.rms_norm` and `torch.rms_norm`."""
    return _rms_norm(input, *args, **kwargs) if input.dtype in HALVES else NotImplemented


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    eps = _RMS_EPS if eps is None else eps
    options = _row_options(normalized_shape, False, eps)
    if (result := repeated(options, input, weight, None, None, None)) is not None:
        return result
    if not _serves_rows(input, normalized_shape, eps, weight):
        return NotImplemented
    plan = RowNorm(tuple(normalized_shape), False, eps)
    out = normalise(plan, input.contiguous(), weight, None, None, options)
    return out.contiguous(memory_format=layout_of(input)) if input.is_cpu else out


@provides("wide_kernel", F.rms_norm, torch.rms_norm)
@provides("unrounded_kernel", F.rms_norm, torch.rms_norm)
def _float32_rms_norm(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Only on CUDA is the stock op fused. Elsewhere it saves two tensors of the input's size."""
    if input.dtype is not torch.float32 or input.is_cuda or not half_type(input):
        return NotImplemented
    return _rms_norm(input, *args, **kwargs)


@provides("handler", F.rms_norm, torch.rms_norm)
def _rms_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """Several projections usually read the norm of a float32 stream, and can share one cast."""
    is_plain = plain_rule(general) == "follow"

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        is_wide = is_plain and args and args[0].dtype is torch.float32
        result = _float32_rms_norm(*args, **kwargs) if is_wide else NotImplemented
        if result is NotImplemented:
            result = otherwise(args, kwargs, context)
        if torch.is_grad_enabled() and result.dtype is torch.float32:
            context.shared.offer(result)
        return result

    return handler


@implements(F.group_norm, torch.group_norm)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    """`F.group_norm` and `torch.group_norm`."""
    options = ("group", num_groups, eps) if (type(num_groups), type(eps)) == (int, float) else None
    if (result := repeated(options, input, weight, bias, None, None)) is not None:
        return result
    if not (
        _serves_channels(input, eps, weight, bias)
        and type(num_groups) is int
        and num_groups > 0
        and input.shape[1] % num_groups == 0
    ):
        return NotImplemented
    # Only on the CPU does the stock op keep channels-last.
    input = input.contiguous(memory_format=layout_of(input)) if input.is_cpu else input.contiguous()
    return normalise(ChannelNorm(num_groups, True, eps), input, weight, bias, None, options)


@implements(F.instance_norm)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """`F.instance_norm`."""
    if not (
        _serves_channels(input, eps, weight, bias, running_mean, running_var)
        and _serves_running(running_mean, running_var, use_input_stats, momentum, eps)
        and (not use_input_stats or input.numel() > input.shape[0] * input.shape[1])
    ):
        return NotImplemented
    plan = ChannelNorm(input.shape[1] if use_input_stats else 0, use_input_stats, eps, momentum)
    return normalise(plan, input.contiguous(), weight, bias, _pair(running_mean, running_var))


@implements(F.batch_norm)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """`F.batch_norm`."""
    is_plain = type(training) is bool and type(momentum) is type(eps) is float
    options = ("batch", training, momentum, eps) if is_plain else None
    if (result := repeated(options, input, weight, bias, running_mean, running_var)) is not None:
        return result
    if not (
        _serves_channels(input, eps, weight, bias, running_mean, running_var)
        and _serves_running(running_mean, running_var, training, momentum, eps)
        and (not training or input.numel() > input.shape[1])
    ):
        return NotImplemented
    input = input.contiguous(memory_format=layout_of(input))
    plan = ChannelNorm(0, training, eps, momentum)
    return normalise(plan, input, weight, bias, _pair(running_mean, running_var), options)


@implements(torch.instance_norm)
def _torch_instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    options = use_input_stats, momentum, eps
    return instance_norm(input, running_mean, running_var, weight, bias, *options)


@implements(torch.batch_norm)
def _torch_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    return batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


@provides("written", "batch_norm instance_norm")
def _statistics(op: Op, args: Args, kwargs: Kwargs) -> list[Any]:
    return [op.argument(args, kwargs, name) for name in ("running_mean", "running_var")]


def _row_options(shape: Any, centred: bool, eps: Any) -> Any:
    is_plain = type(shape) in (tuple, torch.Size) and type(eps) is float
    return (shape, centred, eps) if is_plain else None


def _serves(input: Tensor, shape: Any, eps: Any, parameters: Sequence[Tensor | None]) -> bool:
    if input.numel() < 2 or not isinstance(eps, float | int):
        return False
    device = input.device
    for p in parameters:
        if p is not None and not (
            p.dtype in _PARAMETER_TYPES and p.shape == shape and p.device == device
        ):
            return False
    return True


def _serves_rows(input: Tensor, shape: Any, eps: Any, *parameters: Tensor | None) -> bool:
    return (
        (torch_tensors.is_ordinary(input, *parameters) or _is_for_graph(input, *parameters))
        and isinstance(shape, tuple | list)
        and {type(size) for size in shape} == {int}
        and input.shape[-len(shape) :] == tuple(shape)
        and _serves(input, tuple(shape), eps, parameters)
    )


def _serves_channels(input: Tensor, eps: Any, *parameters: Tensor | None) -> bool:
    return (
        (torch_tensors.is_ordinary(input, *parameters) or _is_for_graph(input, *parameters))
        and input.dtype in HALVES
        and input.dim() >= 2
        and _serves(input, (input.shape[1],), eps, parameters)
    )


def _is_for_graph(input: Tensor, *parameters: Tensor | None) -> bool:
    """Inductor fuses a norm with its neighbours, which on a GPU, or in float32, is the faster."""
    return input.is_cpu and input.dtype in HALVES and torch_tensors.is_compiled(input, *parameters)


def _serves_running(
    mean: Tensor | None, variance: Tensor | None, training: Any, momentum: Any, eps: float
) -> bool:
    if type(training) is not bool or not isinstance(momentum, float | int) or not eps > 0:
        return False
    if mean is None or variance is None:
        return training and mean is variance
    return not (mean.requires_grad or variance.requires_grad)


def _pair(mean: Tensor | None, variance: Tensor | None) -> tuple[Tensor, Tensor] | None:
    return None if mean is None or variance is None else (mean, variance)
