"""A step's few numbers, each worked out in one launch. In PyTorch ops they take dozens.

These serve only a GPU, and return `None` or `False` elsewhere: callers have the PyTorch version.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfwise.kernels import _triton


class Summary(NamedTuple):
    is_good: Tensor
    figures: Tensor
    """In float64: whether the step is good, whether its loss is finite, the scale, the norm."""
    clip: Tensor
    """The float32 factor that brings the norm within the limit."""


def summarise(
    norms: Tensor, evidence: Tensor, loss_is_finite: Tensor, scale: Tensor, limit: float
) -> Summary | None:
    """Judge gradients with these norms. The step is good if the loss and `evidence` are finite."""
    tensors = norms, evidence, loss_is_finite, scale
    gpu = _triton.kernels_for(__name__, *tensors)
    if not (gpu and norms.dtype == evidence.dtype == torch.float64):
        return None
    results = gpu.summarise(*(tensor.contiguous() for tensor in tensors), limit)
    return results and Summary(*results)


def move_scale(
    scale: Tensor,
    good_steps: Tensor,
    is_good: Tensor,
    overflowed: Tensor,
    limits: tuple[float, float],
    growth_interval: int,
) -> bool:
    """Update a loss scale and its count of good steps in place. Return whether that was done."""
    tensors = scale, good_steps, is_good, overflowed
    gpu = _triton.kernels_for(__name__, *tensors)
    return bool(gpu and gpu.move_scale(*tensors, limits, growth_interval))


def stayed_finite(before: Tensor, after: Tensor) -> Tensor | None:
    """Tell whether each of these flat float32 values that was finite before still is."""
    gpu = _triton.kernels_for(__name__, before, after)
    is_served = before.dtype == after.dtype == torch.float32 and before.shape == after.shape
    return gpu.stayed_finite(before.contiguous(), after.contiguous()) if gpu and is_served else None


def restored(now: Tensor, before: Tensor, after: Tensor, keeps: Tensor) -> Tensor | None:
    """Return `before` where `now` still has the bits of `after`, unless `keeps`; else `now`.

    The three are flat integers, as which floats can be viewed.
    """
    gpu = _triton.kernels_for(__name__, now, before, after, keeps)
    is_served = len({(tensor.dtype, tensor.shape) for tensor in (now, before, after)}) == 1
    if not (gpu and is_served):
        return None
    return gpu.restored(now.contiguous(), before.contiguous(), after.contiguous(), keeps)
