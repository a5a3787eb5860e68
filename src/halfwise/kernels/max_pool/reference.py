"""Max pooling in PyTorch ops. Autograd can differentiate `backward`."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Pool(NamedTuple):
    """Each holds a number for the height, and one for the width."""

    size: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]


def forward(plan: Pool, input: Tensor) -> tuple[Tensor, Tensor]:
    out, pixels = F.max_pool2d(input, plan.window, plan.stride, plan.padding, return_indices=True)
    top, left = _corners(plan, out)
    choices = (pixels // plan.size[1] - top) * plan.window[1] + pixels % plan.size[1] - left
    return out, choices.short()


def backward(plan: Pool, grad: Tensor, choices: Tensor) -> Tensor:
    top, left = _corners(plan, grad)
    pixels = (top + choices // plan.window[1]) * plan.size[1] + left + choices % plan.window[1]
    batch, channels = grad.shape[:2]
    sums = grad.new_zeros((batch, channels, math.prod(plan.size)), dtype=torch.float32)
    places = pixels.flatten(2)
    sums = sums.scatter_add(2, places, grad.float().reshape(places.shape))
    return sums.view(batch, channels, *plan.size).to(grad.dtype)


def _corners(plan: Pool, pooled: Tensor) -> tuple[Tensor, Tensor]:
    top, left = (
        torch.arange(count, device=pooled.device) * stride - padding
        for count, stride, padding in zip(pooled.shape[2:], plan.stride, plan.padding, strict=True)
    )
    return top[:, None], left
