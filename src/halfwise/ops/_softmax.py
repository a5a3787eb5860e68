"""Softmax and log-softmax that read half, compute in float32 and round once, or not at all."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.kernels.softmax import softmax_backward, softmax_forward
from halfwise.ops import _tempered
from halfwise.ops._floats import HALVES
from halfwise.ops._op import provides
from halfwise.ops._rerun import needs_rerun


def softmax(
    input: Tensor,
    dim: int,
    *,
    log: bool,
    temperature: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Any:
    """The softmax of half `input / temperature`, in its type or float32; else `NotImplemented`."""
    rank = max(1, input.dim())
    if not (
        input.dtype in HALVES
        and dtype in (None, input.dtype, torch.float32)
        and type(dim) is int
        and -rank <= dim < rank
        and 1e-30 < temperature < 1e30  # Its reciprocal is a float32.
        and torch_tensors.is_ordinary(input)
    ):
        return NotImplemented
    options = dim % rank, bool(log), float(temperature)
    if input.requires_grad and torch.is_grad_enabled():
        return _Softmax.apply(input.contiguous(), options, dtype or input.dtype)
    return softmax_forward(input, *options, dtype or input.dtype)


class _Softmax(torch.autograd.Function):
    """Saves its input: a gradient made from the rounded result would be rounded twice."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, options: tuple[int, bool, float], dtype: torch.dtype
    ) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(input)
        return softmax_forward(input, *options, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input,) = ctx.saved_tensors
        dim, log, temperature = ctx.options
        graph = needs_rerun(grad)
        return softmax_backward(grad, input, dim, log, temperature, graph), None, None


# These have the stock ops' signatures. `result` is the type for a call that names none.
def _method(input: Tensor, dim: Any, dtype: Any = None, *, log: bool, result: Any) -> Any:
    return softmax(input, dim, log=log, dtype=dtype or result)


def _functional(
    input: Tensor,
    dim: Any = None,
    _stacklevel: int = 3,
    dtype: Any = None,
    *,
    log: bool,
    result: Any,
) -> Any:
    return softmax(input, dim, log=log, dtype=dtype or result)


def _softmin(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _functional(-input, *args, **kwargs, log=False)


def _with_temperature(
    input: Tensor, dim: int, temperature: Any, dtype: Any = None, *, log: bool, result: Any
) -> Any:
    if isinstance(temperature, Tensor):
        return NotImplemented
    return softmax(input, dim, log=log, temperature=temperature, dtype=dtype or result)


_PLACES: list[tuple[Any, Any]] = [
    (torch, _method),
    (Tensor, _method),
    (torch.special, _method),
    (F, _functional),
    (_tempered, _with_temperature),
]
for _part, _result in ("kernel", None), ("unrounded_kernel", torch.float32):
    provides(_part, F.softmin)(functools.partial(_softmin, result=_result))
    for _place, _kernel in _PLACES:
        provides(_part, _place.softmax)(functools.partial(_kernel, log=False, result=_result))
        provides(_part, _place.log_softmax)(functools.partial(_kernel, log=True, result=_result))
