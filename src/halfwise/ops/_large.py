"""Large CPU tensors. Each is fresh from the system, and its page faults can outweigh its op."""

from typing import Any

import torch
from torch import Tensor

from halfwise import _torch, kernels

# Below this many elements, the allocator mostly hands back memory that it has used before.
LARGE = 1 << 22


def is_large(tensor: Tensor) -> bool:
    """Tell whether results of this tensor's size are worth putting on huge pages."""
    return tensor.is_cpu and _torch.is_ordinary(tensor) and tensor.numel() >= LARGE


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor.to(dtype)`. If it is large, it and its gradient go on huge pages."""
    if tensor.dtype != dtype and is_large(tensor) and tensor.is_contiguous():
        return _Convert.apply(tensor, dtype)
    return tensor.to(dtype)


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = tensor.dtype
        return kernels.empty(tensor.shape, dtype).copy_(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return converted(grad, ctx.dtype), None
