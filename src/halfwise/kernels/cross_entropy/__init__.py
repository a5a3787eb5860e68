"""Cross-entropy straight from half logits.

`stats` holds three numbers per row, with e = exp(logit - peak): the peak, the sum of e, and the
sum of e without the target's. The last keeps losses and gradients near zero from cancelling.
"""

from typing import Any

import torch
from torch import Tensor

from halfwise._core import type_name
from halfwise.kernels import _triton
from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels._memory import empty
from halfwise.kernels._observe import observed
from halfwise.kernels._tensors import TYPE_CODES, addressable, working_type
from halfwise.kernels.cross_entropy import reference


def _fake_forward(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, dtype = logits.shape[0], working_type(logits.dtype)
    return logits.new_empty(rows, dtype=dtype), logits.new_empty((rows, 3), dtype=dtype)


@graph_op(_fake_forward, takes_any_strides=True)
def cross_entropy_forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return each row's float32 loss (float64 from float64), and the statistics for backward."""
    _check(logits, target, weight, label_smoothing)
    inputs = logits, target, weight, ignore_index, label_smoothing
    gpu = _gpu_kernels(logits, target, weight)
    if gpu and (results := gpu.cross_entropy_forward(*inputs)):
        return results
    if kernels := _kernels(logits, target, weight):
        rows = logits.shape[0]
        losses, stats = empty((rows,), torch.float32), empty((rows, 3), torch.float32)
        if addressable(losses):  # Under a fake tensor mode it is not.
            _call(kernels.cross_entropy_forward, *inputs, stats, losses)
            return losses, stats
    return reference.forward(*inputs)


def _new_gradient(_: Tensor, logits: Tensor, *rest: Any) -> Tensor:
    rows, classes = logits.shape
    alignment = rest[5] if len(rest) > 5 else 1
    stride = (classes + alignment - 1) // alignment * alignment
    return logits.new_empty_strided((rows, classes), (stride, 1))


@graph_op(_new_gradient, takes_any_strides=True)
def cross_entropy_backward(
    grad_losses: Tensor,
    logits: Tensor,
    stats: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    alignment: int = 1,
) -> Tensor:
    """Return the gradient of the logits, rounded once. An ignored row's is zero.

    Each of its rows starts at a multiple of `alignment` elements.
    """
    inputs = logits, target, weight, ignore_index, label_smoothing
    if alignment > 1:
        padded = _new_gradient(grad_losses, logits, stats, *inputs[1:], alignment)
        return cross_entropy_backward_into(padded, grad_losses, logits, stats, *inputs[1:])
    out = _backward_by_kernel(None, grad_losses, stats, *inputs)
    return reference.backward(grad_losses, stats, *inputs) if out is None else out


@observed
def cross_entropy_backward_into(
    out: Tensor, grad_losses: Tensor, logits: Tensor, stats: Tensor, *problem: Any
) -> Tensor:
    """Write that gradient to the rows of `out`. For float32 logits it may have a half type."""
    _check_shape("out", out, tuple(logits.shape))
    is_plain = out.stride(1) == 1 and logits.dtype in (out.dtype, torch.float32)
    is_plain = is_plain and out.dtype in TYPE_CODES and out.device == logits.device
    if not is_plain or _backward_by_kernel(out, grad_losses, stats, logits, *problem) is None:
        out.copy_(reference.backward(grad_losses, stats, logits, *problem))
    return out


def _backward_by_kernel(
    out: Tensor | None, grad_losses: Tensor, stats: Tensor, *inputs: Any
) -> Tensor | None:
    logits, target, weight, _, label_smoothing = inputs
    _check(logits, target, weight, label_smoothing)
    _check_shape("grad_losses", grad_losses, (logits.shape[0],))
    _check_shape("stats", stats, (logits.shape[0], 3))
    if gpu := _gpu_kernels(logits, target, weight, grad_losses, stats):
        return gpu.cross_entropy_backward(grad_losses, stats, *inputs, out)
    if kernels := _kernels(logits, target, weight, grad_losses, stats):
        out = empty(logits.shape, logits.dtype) if out is None else out
        if addressable(out):
            saved = _floats(stats), _floats(grad_losses)
            place = TYPE_CODES[out.dtype], out, out.stride(0)
            rest: Any = (*inputs, *saved, *place)
            _call(kernels.cross_entropy_backward, *rest)
            return out
    return None


def _check(logits: Tensor, target: Tensor, weight: Tensor | None, label_smoothing: float) -> None:
    if logits.ndim != 2:
        raise ValueError(f"logits must have two dimensions, not shape {tuple(logits.shape)}")
    if not logits.is_floating_point():
        raise TypeError(f"logits must be floating point, not {type_name(logits.dtype)}")
    if target.dtype != torch.int64:
        raise TypeError(f"target must be int64, not {type_name(target.dtype)}")
    _check_shape("target", target, (logits.shape[0],))
    if weight is not None:
        _check_shape("weight", weight, (logits.shape[1],))
    if not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")


def _kernels(logits: Tensor, *others: Tensor | None) -> Any:
    if logits.dtype not in TYPE_CODES:
        return None
    return kernels_for(logits, *(tensor for tensor in others if tensor is not None))


def _gpu_kernels(logits: Tensor, *others: Tensor | None) -> Any:
    return _triton.kernels_for(__name__, logits, *others) if logits.dtype in TYPE_CODES else None


def _floats(tensor: Tensor) -> Tensor:
    return tensor.detach().float().contiguous()


def _call(
    kernel: Any,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    /,
    *others: Tensor | int,
) -> None:
    if logits.stride(1) != 1:
        logits = logits.detach().contiguous()
    target = target.contiguous()
    weight = None if weight is None else _floats(weight)
    problem = (
        TYPE_CODES[logits.dtype],
        logits.data_ptr(),
        *logits.shape,
        logits.stride(0),
        target.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        ignore_index,
        label_smoothing,
    )
    plain = (other.data_ptr() if isinstance(other, Tensor) else other for other in others)
    kernel(problem, *plain, torch.get_num_threads())
