"""One half copy of a norm's float32 result, for all the projections that read it.

Queries, keys and values would each cast it, and each save their own cast for backward.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_tensors
from halfwise.ops import converted


class _Offer:
    __slots__ = ("cast", "reference", "version")

    def __init__(self, reference: weakref.ref[Tensor]) -> None:
        self.reference, self.version = reference, 0
        self.cast: Tensor | None = None


class SharedCasts(dict[int, _Offer]):
    """By the id of a tensor, for as long as that lives. Each use has its own autograd node."""

    def __init__(self, reuse: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._reuse = reuse

    def offer(self, tensor: Tensor) -> None:
        """Have the half ops that read this new tensor share one cast."""
        key = id(tensor)
        self[key] = _Offer(weakref.ref(tensor, lambda _: self.pop(key, None)))

    def forget(self, tensor: Tensor) -> None:
        """Share no cast of this tensor's memory, which may now be written unseen."""
        for key, offer in [*self.items()]:
            if (offered := offer.reference()) is None or torch_tensors.is_alias(offered, tensor):
                self.pop(key, None)

    def read(self, tensor: Tensor, half: torch.dtype) -> Tensor:
        """Return `tensor.to(half)`, for a tensor that was offered."""
        if not torch_tensors.is_ordinary(tensor) or torch_dispatch.has_torchs_dispatch_mode():
            return converted(tensor, half)
        offer, version = self[id(tensor)], torch_tensors.version(tensor)
        cast = offer.cast
        is_current = cast is not None and cast.dtype is half and offer.version == version
        if cast is not None and is_current and not torch_tensors.version(cast):
            return self._reuse(tensor, cast)
        result = converted(tensor, half)
        if not result.is_inference():
            offer.cast, offer.version = result.detach(), version
        return result
