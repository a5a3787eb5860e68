"""Large CPU tensors. Each is fresh from the system, and its page faults can outweigh its op."""

import weakref
from typing import Any

import torch
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_autograd, torch_tensors

# Below this many elements, the allocator mostly hands back memory that it has used before.
LARGE = 1 << 22
_LOOKUP = "halfwise_lookup"


def is_large(tensor: Tensor) -> bool:
    """Tell whether results of this tensor's size are worth putting on huge pages."""
    size = tensor.numel()  # A traced one is no `int`, and comparing it would add a guard.
    if not (type(size) is int and size >= LARGE and tensor.is_cpu):
        return False
    return torch_tensors.is_ordinary(tensor) or torch_tensors.is_compiled(tensor)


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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        return cast_gradient(ctx, grad), None


def cast_gradient(cast: Any, grad: Tensor) -> Tensor | None:
    """Return what the node of a cast passes on.

    A table that is tied to an output layer gets two gradients. The lookup's is nearly all zeros,
    so the output layer's is handed to the lookup, which adds its few rows in place.
    """
    wide = converted(grad, cast.dtype)
    if is_large(grad) and not torch.is_grad_enabled() and wide.is_contiguous():
        lookup = cast.next_functions[0][0].metadata.get(_LOOKUP, lambda: None)()
        number = torch_autograd.backward_number()
        if lookup is not None and lookup.handed[0] != number and torch_autograd.will_run(lookup):
            lookup.handed = number, wide
            return None
    return wide


def offer_to_add(lookup: Any) -> None:
    """Let the node of a lookup in a large table be handed that table's other gradient."""
    lookup.next_functions[0][0].metadata[_LOOKUP] = weakref.ref(lookup)


def handed_gradient(lookup: Any) -> Tensor | None:
    """Return the gradient that this backward pass has handed to a lookup. It takes none later."""
    number = torch_autograd.backward_number()
    (when, grad), lookup.handed = lookup.handed, (number, None)
    return grad if when == number else None
