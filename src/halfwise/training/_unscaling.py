"""Unscaling the gradients of many weights in a few launches, when backward ends."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_tensors
from halfwise.training._loss_scale import unscaled


def can_be_scaled(grads: list[Tensor]) -> bool:
    """Tell whether these sums from earlier passes can each be multiplied in place, just once."""
    if any(grad.requires_grad or grad.is_sparse for grad in grads):
        return False
    return len({*(kernels.survey(grads, 0)[1] or map(id, grads))}) == len(grads)


class ScaledGradients:
    """Keeps the `.grad` of some float32 weights at the loss scale, until `unscale`."""

    def __init__(self, weights: list[Tensor], scale: Tensor) -> None:
        self.weights, self._scale = weights, scale
        # A sum from earlier passes is scaled too. With a power of two, that loses nothing.
        self._earlier = {id(w): grad for w in weights if (grad := w.grad) is not None}
        self._each_device(torch_tensors.multiply_all, [*self._earlier.values()])

    def unscale(self) -> None:
        weights = [weight for weight in self.weights if weight.grad is not None]
        grads: list[Any] = [weight.grad for weight in weights]
        # Autograd may give two weights views of one tensor, which must not be divided twice.
        addresses = kernels.survey(grads, 0)[1]
        if (
            not addresses
            or len({*addresses}) < len(grads)
            or any(map(Tensor.storage_offset, grads))
        ):
            are_earlier = [
                self._earlier.get(id(w)) is g for w, g in zip(weights, grads, strict=True)
            ]
            for weight, grad, is_earlier in zip(weights, grads, are_earlier, strict=True):
                if not is_earlier:
                    weight.grad = unscaled(grad, self._scale)
            grads = [*itertools.compress(grads, are_earlier)]
        self._each_device(torch_tensors.divide_all, grads)

    def _each_device(self, change: Callable[..., None], grads: list[Tensor]) -> None:
        by_device = defaultdict(list)
        for grad in grads:
            by_device[grad.device].append(grad)
        with torch.no_grad():
            for device, group in by_device.items():
                change(group, self._scale.to(device))
