"""Softmax and log-softmax of half tensors. Backward needs nothing but the input."""

import math
from typing import Any

import torch
from torch import Tensor

from halfwise._core import type_name
from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._memory import empty_like
from halfwise.kernels._observe import observed
from halfwise.kernels._tensors import HALF_CODES
from halfwise.kernels.softmax import reference


@observed
def softmax_forward(
    input: Tensor, dim: int, log: bool, temperature: float, dtype: torch.dtype
) -> Tensor:
    """Return the softmax of `input / temperature` in `dtype`: the input's type, or float32."""
    _check(input, dim, dtype)
    input = input.contiguous()
    if (kernels := kernels_for(input)) and (out := empty_like(input, dtype)) is not None:
        problem = _problem(input, dim, log, temperature, dtype)
        kernels.softmax_forward(problem, out.data_ptr(), torch.get_num_threads())
        return out
    return reference.forward(input.detach(), dim, log, temperature, dtype)


@observed
def softmax_backward(
    grad: Tensor, input: Tensor, dim: int, log: bool, temperature: float, graph: bool = False
) -> Tensor:
    """Return the input's gradient, rounded once. With `graph`, autograd can differentiate it."""
    _check(input, dim, grad.dtype)
    if grad.shape != input.shape:
        raise ValueError(f"grad must have shape {tuple(input.shape)}, not {tuple(grad.shape)}")
    if graph:
        return reference.backward(grad, input, dim, log, temperature)
    if kernels := kernels_for(grad, input):
        grad, input = grad.contiguous(), input.contiguous()
        if (out := empty_like(input)) is not None:
            problem = _problem(input, dim, log, temperature, grad.dtype)
            threads = torch.get_num_threads()
            kernels.softmax_backward(problem, grad.data_ptr(), out.data_ptr(), threads)
            return out
    with torch.no_grad():
        return reference.backward(grad, input, dim, log, temperature)


def _check(input: Tensor, dim: int, result: torch.dtype) -> None:
    if input.dtype not in HALF_CODES:
        raise TypeError(f"input must be float16 or bfloat16, not {type_name(input.dtype)}")
    if result != input.dtype and result != torch.float32:
        raise TypeError(f"a softmax of {type_name(input.dtype)} cannot be {type_name(result)}")
    if not 0 <= dim < max(1, input.ndim):
        raise IndexError(f"dim {dim} is out of range for shape {tuple(input.shape)}")


def _problem(input: Tensor, dim: int, log: bool, temperature: float, result: torch.dtype) -> Any:
    shape = tuple(input.shape) or (1,)
    sizes = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    wide = result == torch.float32
    return HALF_CODES[input.dtype], input.data_ptr(), *sizes, 1 / temperature, log, wide
