"""Stand-ins for stock ops that are wrong even in float32."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise import _torch


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel treats the norm as a constant in its second derivative.

    The public layers get the true one. A direct call of the private op keeps PyTorch's, so that it
    agrees with the same call in float64.
    """
    if not _torch.is_called_by_weight_norm():
        return _torch.weight_norm(v, g, dim)
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _group_norm(stock: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """On the CPU, the channels-last kernel cancels at a large mean, and can crash in backward."""
    if not (input.is_cpu and _torch.is_ordinary(input)) or input.is_contiguous():
        return stock(input, *args, **kwargs)
    return torch.empty_like(input).copy_(stock(input.contiguous(), *args, **kwargs))


SOUND: dict[Any, Callable[..., Tensor]] = {
    _torch.weight_norm: _weight_norm,
    **{func: functools.partial(_group_norm, func) for func in (F.group_norm, torch.group_norm)},
}
