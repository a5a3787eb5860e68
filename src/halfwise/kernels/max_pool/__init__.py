"""Max pooling of half images, with a gradient that sums in float32. Results are channels-last."""

import math
from typing import Any

import torch
from torch import Tensor

from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels._memory import empty
from halfwise.kernels._tensors import HALF_CODES, addressable
from halfwise.kernels.max_pool import reference
from halfwise.kernels.max_pool.reference import Pool as Pool
from halfwise.kernels.transpose import channels_last


def pooled_size(plan: Pool) -> tuple[int, ...] | None:
    """Return the result's height and width, or None for a plan that the kernels do not take."""
    axes = list(zip(*plan, strict=True))
    is_sound = len(axes) == 2 and all(
        size > 0 and 0 < stride < 1 << 31 and 0 <= 2 * padding <= window <= size + 2 * padding
        for size, window, stride, padding in axes
    )
    if not is_sound or not 0 < math.prod(plan.window) < 1 << 15:
        return None
    return tuple((size + 2 * pad - window) // stride + 1 for size, window, stride, pad in axes)


def _fake_forward(plan: Pool, input: Tensor) -> tuple[Tensor, Tensor]:
    pooled: Any = pooled_size(plan)
    return _images(input, pooled, input.dtype), _images(input, pooled, torch.int16)


@graph_op(_fake_forward)
def max_pool_forward(plan: Pool, input: Tensor) -> tuple[Tensor, Tensor]:
    """Return the result, and the int16 place in its window that each value came from."""
    pooled = _checked(plan, input, plan.size)
    input = channels_last(input)
    if (kernels := kernels_for(input)) and addressable(out := _images(input, pooled, input.dtype)):
        choices = _images(input, pooled, torch.int16)
        places = input.data_ptr(), out.data_ptr(), choices.data_ptr()
        kernels.max_pool_forward(_problem(plan, input, pooled), *places, torch.get_num_threads())
        return out, choices
    out, choices = reference.forward(plan, input)
    return channels_last(out), channels_last(choices)


@graph_op(lambda plan, grad, _: _images(grad, plan.size, grad.dtype))
def max_pool_backward(plan: Pool, grad: Tensor, choices: Tensor) -> Tensor:
    """Return the input's gradient, rounded once."""
    pooled = _checked(plan, grad, pooled_size(plan))
    if (choices.shape, choices.dtype) != (grad.shape, torch.int16):
        raise ValueError("choices must be int16, and have the shape of grad")
    grad, choices = channels_last(grad), channels_last(choices)
    kernels = kernels_for(grad, choices)
    if kernels and addressable(out := _images(grad, plan.size, grad.dtype)):
        places = grad.data_ptr(), choices.data_ptr(), out.data_ptr()
        kernels.max_pool_backward(_problem(plan, grad, pooled), *places, torch.get_num_threads())
        return out
    return channels_last(reference.backward(plan, grad, choices))


def _checked(plan: Pool, images: Tensor, size: Any) -> tuple[int, ...]:
    pooled = pooled_size(plan)
    if pooled is None or images.dtype not in HALF_CODES or images.shape[2:] != size:
        raise ValueError(f"{plan} cannot take a {images.dtype} tensor of shape {images.shape}")
    return pooled


def _images(like: Tensor, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return empty((like.shape[0], *size, like.shape[1]), dtype).movedim(-1, 1).detach()


def _problem(plan: Pool, images: Tensor, pooled: tuple[int, ...]) -> Any:
    axes = zip(plan.size, pooled, plan.window, plan.stride, plan.padding, strict=True)
    return HALF_CODES[images.dtype], *images.shape[:2], *axes
