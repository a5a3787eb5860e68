"""Layer, RMS, group, instance and batch norm of half tensors, with float32 statistics.

Layer and RMS norm also take float32, the usual type of a residual stream.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise._core import type_name
from halfwise.kernels import _triton
from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._memory import empty_like, is_large
from halfwise.kernels._observe import observed
from halfwise.kernels._survey import survey
from halfwise.kernels._tensors import HALF_CODES, TYPE_CODES, address_or_null
from halfwise.kernels.normalise import reference
from halfwise.kernels.normalise.reference import (
    ChannelNorm as ChannelNorm,
    Grads,
    Normalised,
    Plan,
    RowNorm as RowNorm,
    Running,
)

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CPU = torch.device("cpu")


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
    gpu = isinstance(plan, RowNorm) and _gpu_kernels(plan, input, weight, bias)
    if gpu and (results := gpu.rows_forward(plan, input, _floats(weight), _floats(bias))):
        return results
    tracked = running and (_floats(running[0]), _floats(running[1]))
    kernels = _kernels(input, weight, bias, *(running or ()))
    if kernels and (out := empty_like(input)) is not None:
        tensors = input, _floats(weight), _floats(bias), *(tracked or (None, None))
        launch = NormLaunch(plan, input, count)
        out, mean, rstd = launch.forward(kernels, _addresses(*tensors), out)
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
    count = _check(plan, input, weight)[1]
    if grad.shape != input.shape or grad.dtype != input.dtype:
        raise ValueError("grad must have the shape and type of the input")
    if rstd.numel() != count or (0 if mean is None else mean.numel()) != count * _has_mean(plan):
        raise ValueError("the statistics are not those of this input")
    layout = _layout(plan, input)
    grad, input = grad.contiguous(memory_format=layout), input.contiguous(memory_format=layout)
    is_frozen = isinstance(plan, ChannelNorm) and not (plan.training or wanted[1] or wanted[2])
    gpu = not is_frozen and _gpu_kernels(plan, input, weight, None, grad, mean, rstd)
    if gpu:
        run = gpu.rows_backward if isinstance(plan, RowNorm) else gpu.batch_backward
        if grads := run(plan, grad, input, _floats(weight), _floats(mean), _floats(rstd), wanted):
            return grads
    kernels = _kernels(grad, input, weight, mean, rstd)
    if not kernels or (out := empty_like(input if wanted[0] else rstd)) is None:
        return reference.backward(plan, grad, input, weight, mean, rstd, wanted)
    tensors = grad, input, _floats(weight), _floats(mean), _floats(rstd)
    return NormLaunch(plan, input, count).backward(kernels, _addresses(*tensors), out, wanted)


class NormLaunch:
    """The native kernels' arguments for one form of input. It takes addresses on trust."""

    def __init__(self, plan: Plan, input: Tensor, count: int) -> None:
        self.plan, self._count, self._code = plan, count, TYPE_CODES[input.dtype]
        self._has_mean = _has_mean(plan)
        self._shape = plan.shape if isinstance(plan, RowNorm) else (input.shape[1],)
        self._sizes = _sizes(plan, input)
        # That of the gradient, the input, the weight and the statistics, once it has been checked.
        self.backward_form: bytes | None = None

    @classmethod
    def again(cls, plan: Plan, input: Tensor, *parameters: Tensor | None) -> "NormLaunch | None":
        """Return a launch for later calls of this one's form, if they need no copies."""
        is_ready = all(_floats(tensor) is tensor for tensor in parameters)
        if not (is_ready and _kernels(input, *parameters)) or is_large(input):
            return None
        if not input.is_contiguous(memory_format=_layout(plan, input)):
            return None
        return cls(plan, input, _check(plan, input, *parameters)[1])

    def forward(self, kernels: Any, places: list[int], out: Tensor) -> Normalised:
        """`places` are those of the input, weight, bias, running mean and running variance."""
        plan, (source, weight, bias, *running) = self.plan, places
        rstd = torch.empty(self._count, dtype=torch.float32, device=_CPU)
        mean = torch.empty_like(rstd) if self._has_mean else None
        norm = self._code, source, weight, 0 if mean is None else mean.data_ptr(), rstd.data_ptr()
        last = out.data_ptr(), torch.get_num_threads()
        if type(plan) is RowNorm:
            kernels.row_norm_forward((norm, *self._sizes), bias, plan.eps, *last)
        else:
            options = bias, plan.eps, (*running, plan.momentum)  # type: ignore[union-attr]
            kernels.channel_norm_forward((norm, *self._sizes), *options, *last)
        return out, mean, rstd

    def backward(
        self, kernels: Any, places: list[int], out: Tensor, wanted: Sequence[bool]
    ) -> Grads:
        """`places` are those of the gradient, input, weight, mean and rstd."""
        grad, *norm = places
        by_weight = (
            torch.empty(self._shape, dtype=torch.float32, device=_CPU) if wanted[1] else None
        )
        by_bias = torch.empty(self._shape, dtype=torch.float32, device=_CPU) if wanted[2] else None
        grads = out if wanted[0] else None, by_weight, by_bias
        last = grad, [0 if g is None else g.data_ptr() for g in grads], torch.get_num_threads()
        if type(self.plan) is RowNorm:
            kernels.row_norm_backward(((self._code, *norm), *self._sizes), *last)
        else:
            kernels.channel_norm_backward(((self._code, *norm), *self._sizes), *last)
        return grads

    def learn_backward(self, grad: Tensor, input: Tensor, *others: Tensor | None) -> None:
        """Trust the form of these arguments from now on. `norm_backward` has just taken them."""
        is_same = _sizes(self.plan, input) == self._sizes and TYPE_CODES[input.dtype] == self._code
        layout = _layout(self.plan, input)
        are_dense = all(tensor.is_contiguous(memory_format=layout) for tensor in (grad, input))
        is_ready = all(_floats(tensor) is tensor for tensor in others)
        if is_same and are_dense and is_ready and _kernels(grad, input, *others):
            self.backward_form = survey((grad, input, *others))[0]


def _check(plan: Plan, input: Tensor, *parameters: Tensor | None) -> tuple[tuple[int, ...], int]:
    """Return the shape of a parameter, and the number of statistics."""
    if input.dtype not in (TYPE_CODES if isinstance(plan, RowNorm) else HALF_CODES):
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


def _sizes(plan: Plan, input: Tensor) -> tuple[int, ...]:
    if isinstance(plan, RowNorm):
        width = math.prod(plan.shape)
        return input.numel() // width, width
    batch, channels, *plane = input.shape
    return batch, channels, math.prod(plane), plan.groups, not input.is_contiguous(), plan.training


def _kernels(*tensors: Tensor | None) -> Any:
    return kernels_for(*[tensor for tensor in tensors if tensor is not None])


def _gpu_kernels(
    plan: Plan, input: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Tensor | None
) -> Any:
    """Return the Triton kernels, unless one of CUDA's own rounds once without copies."""
    if isinstance(plan, RowNorm):
        is_served = not reference.are_cuda_halves(input, weight, bias)
    else:
        is_served = not (plan.groups or reference.has_sound_gradient(plan, input))
        is_served = is_served and input.is_contiguous()
    return _triton.kernels_for(__name__, input, weight, bias, *others) if is_served else None


def _floats(tensor: Tensor | None) -> Any:
    """Return the tensor itself if it is None or contiguous float32, or else such a copy."""
    if tensor is None or (tensor.dtype == torch.float32 and tensor.is_contiguous()):
        return tensor
    return tensor.detach().float().contiguous()


def _addresses(*tensors: Tensor | None) -> list[int]:
    return list(map(address_or_null, tensors))
