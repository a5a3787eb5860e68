"""Softmax with a temperature, and rows that end early."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from halfwise._compat import torch_tensors
from halfwise.ops._gather import as_index


def softmax(
    input: Tensor, dim: int, temperature: float | Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """Return `torch.softmax(input / temperature, dim)`, as one op that a policy can see."""
    if has_torch_function((input,)):
        return handle_torch_function(softmax, (input,), input, dim, temperature, dtype=dtype)
    return torch.softmax(_divided(input, temperature, dtype), dim, dtype=dtype)


def log_softmax(
    input: Tensor, dim: int, temperature: float | Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """Return `torch.log_softmax(input / temperature, dim)`, as one op that a policy can see."""
    if has_torch_function((input,)):
        return handle_torch_function(log_softmax, (input,), input, dim, temperature, dtype=dtype)
    return torch.log_softmax(_divided(input, temperature, dtype), dim, dtype=dtype)


def _divided(input: Tensor, temperature: float | Tensor, dtype: torch.dtype | None) -> Tensor:
    if not isinstance(temperature, Tensor) and temperature == 1:
        return input
    return input.to(dtype or input.dtype) / temperature


def beyond(length: Any, input: Tensor, dim: int) -> Tensor:
    """Return a mask, which broadcasts to `input`, of the places past the end of each row."""
    length = as_index(length, input.device, "length")
    size, rows = input.shape[dim], (*input.shape[:dim], *input.shape[dim + 1 :])
    if length.dim() > len(rows) or any(
        given not in (1, wanted) for given, wanted in zip(length.shape, rows, strict=False)
    ):
        raise ValueError(
            f"length has shape {tuple(length.shape)}, but the rows along dim {dim} of the input "
            f"have shape {rows}. Give it that shape, or its leading dimensions."
        )
    if length.is_cpu and torch_tensors.is_ordinary(length):
        bad = length[(length < 0) | (length > size)]
        if bad.numel():
            raise ValueError(f"A length must be from 0 to {size}, not {int(bad[0])}.")
    length = length.reshape((*length.shape, *[1] * (len(rows) - length.dim()))).unsqueeze(dim)
    places = torch.arange(size, device=input.device).view(-1, *[1] * (len(rows) - dim))
    return places >= length
