"""Dropout on the CPU, where the stock kernel is a good part of a transformer's step."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from halfwise import kernels
from halfwise._compat import torch_compile, torch_tensors
from halfwise.kernels.dropout import apply_mask, draw_mask, dropout_mask
from halfwise.ops._floats import HALVES
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Op, implements, provides
from halfwise.ops._shortcuts import plain_rule
from halfwise.policy import Args, Kwargs

# Where the stock kernel is as exact, it is faster on fewer values than this.
_LEAST_FLOAT32_DROPOUT = 1 << 13


@implements(F.dropout)
def dropout(input: Tensor, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    """`F.dropout`, with the stock mask; else `NotImplemented`.

    The stock half kernel rounds its scale, which at p = 0.1 makes every bfloat16 value 0.16% short.
    """
    if not (training is True and is_chance(p) and p and input.is_cpu):
        return NotImplemented
    if not torch_tensors.is_ordinary(input):
        return _traced(input, p, inplace) if torch_tensors.is_compiled(input) else NotImplemented
    if not (input.numel() and chance_for(input, p)):
        return NotImplemented
    if input.dtype not in HALVES and (
        inplace or input.dtype != torch.float32 or input.numel() < _LEAST_FLOAT32_DROPOUT
    ):
        return NotImplemented
    if kernels.is_tiny(input.numel()):
        # Stock ops give the same bits, and need no Python in backward.
        scales = torch.empty_like(input, dtype=torch.float32).bernoulli_(1 - p).div_(1 - p)
        result = (input * scales).to(dtype=input.dtype)
        return input.copy_(result) if inplace else result
    keep = draw_mask(torch.empty_like(input, dtype=torch.bool), 1 - p)
    result = _Masked.apply(input, keep, keep_scale(p))
    return input.copy_(result) if inplace else result


def _traced(input: Tensor, p: float, inplace: Any) -> Any:
    """Only the mask is ours. The compiler fuses the product with its neighbours."""
    if input.dtype not in HALVES and input.dtype != torch.float32:
        return NotImplemented
    keep = traced_mask(torch.empty_like(input, dtype=torch.bool), 1 - p)
    result = (input.float() * keep * keep_scale(p)).to(input.dtype)
    return input.copy_(result) if inplace else result


def traced_mask(like: Tensor, chance: float) -> Tensor:
    """Return `draw_mask`'s bytes, for a graph. Drawing a seed lets backward make them again."""
    if torch_compile.wants_eager_random_numbers():
        return like.bernoulli_(chance).to(torch.uint8)
    # Inductor calls this overload as it is. For the usual one, it builds C++ for each dropout.
    seed = torch.ops.aten.randint.generator(1 << 62, (), generator=None, device=like.device)
    return dropout_mask(seed, like.numel(), chance).as_strided(like.shape, like.stride())


@provides("handler", F.dropout)
def _dropout_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """Most models call it even where it drops nothing. It then returns its input."""

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        p = kwargs.get("p")
        is_idle = type(p) is float and 0 <= p <= 1 and not (p and kwargs.get("training", True))
        return args[0] if is_idle and type(args[0]) is Tensor else otherwise(args, kwargs, context)

    return handler if plain_rule(general) == "follow" else otherwise


@implements(torch.dropout)
def _torch_dropout(input: Tensor, p: Any, train: Any, *, inplace: bool = False) -> Any:
    return dropout(input, p, train, inplace)


implements(torch.dropout_)(functools.partial(_torch_dropout, inplace=True))


def is_chance(p: Any) -> bool:
    """Tell whether `p` is a chance of dropping that leaves something."""
    return isinstance(p, float | int) and 0 <= p < 1


def chance_for(input: Tensor, p: float) -> float:
    """Return `p`. A function mode does not see the stock op, so this is where it can change it."""
    return (
        handle_torch_function(chance_for, (input,), input, p) if has_torch_function((input,)) else p
    )


@functools.lru_cache(maxsize=64)
def keep_scale(p: float) -> float:
    """Return what the values that dropout keeps are multiplied by, to stock float32's last bit."""
    return float(np.float32(1) / np.float32(1 - p))


class _Masked(torch.autograd.Function):
    """It is linear, so it is its own derivative."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(keep)
        return apply_mask(input, keep, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (keep,) = ctx.saved_tensors
        if not torch_tensors.is_ordinary(grad):
            return grad * (keep.float() * ctx.scale), None, None
        return _Masked.apply(grad, keep, ctx.scale), None, None
