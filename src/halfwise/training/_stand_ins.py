"""Letting any optimizer update half weights: while it runs, it sees float32 stand-ins."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from halfwise import kernels
from halfwise.ops._floats import HALVES
from halfwise.training._weights import Master

# Room in the numbering of random streams for a weight and its state tensors.
_STREAMS_PER_WEIGHT = 16


@contextlib.contextmanager
def swapped(optimizer: optim.Optimizer, stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Put each stand-in in its weight's place, in the optimizer's groups and state."""
    _swap(optimizer, stand_ins)
    try:
        yield
    finally:
        _swap(optimizer, {stand_in: weight for weight, stand_in in stand_ins.items()})


def _swap(optimizer: optim.Optimizer, new: Mapping[Tensor, Tensor]) -> None:
    if new:
        for group in optimizer.param_groups:
            # In place, because L-BFGS keeps this list.
            group["params"][:] = [new.get(weight, weight) for weight in group["params"]]
        entries = [(new.get(key, key), value) for key, value in optimizer.state.items()]
        optimizer.state.clear()
        optimizer.state.update(entries)


def per_element_state(state: dict[str, Any], weight: Tensor) -> list[str]:
    """Return the keys of the state tensors that are as large as their weight."""
    return [
        key
        for key, value in state.items()
        if isinstance(value, Tensor)
        and value.is_floating_point()
        and value.layout == torch.strided
        and value.shape == weight.shape
        and value.numel() > 1
    ]


class StandIns:
    """Float32 copies of an optimizer's half weights, for the length of one step."""

    def __init__(
        self,
        optimizer: optim.Optimizer,
        weights: list[Tensor],
        master_of: Callable[[Tensor], Master | None],
    ) -> None:
        self._optimizer, self._weights = optimizer, weights
        self._masters = {weight: master_of(weight) for weight in weights if weight.dtype in HALVES}
        self.copies: dict[Tensor, Tensor] = {}
        for weight, master in self._masters.items():
            value = weight.detach().float() if master is None else master.lend()
            self.copies[weight] = value.detach().requires_grad_(weight.requires_grad)
            state = optimizer.state.get(weight, {})
            for key, item in state.items():
                if isinstance(item, Tensor) and item.dtype in HALVES:
                    state[key] = item.float()
        self._true_grads: dict[Tensor, Tensor] = {}

    def lend_gradients(self, clip: Tensor | None) -> None:
        """Give the optimizer float32 gradients, clipped, without changing the true ones."""
        for weight in self._weights:
            stand_in, grad = self.copies.get(weight, weight), weight.grad
            if stand_in is not weight:
                stand_in.grad = grad = None if grad is None else grad.float()
            elif clip is not None and grad is not None:
                self._true_grads[weight] = grad
            if clip is not None and grad is not None:
                stand_in.grad = grad * clip.to(grad.device)

    def return_gradients(self) -> None:
        while self._true_grads:
            weight, grad = self._true_grads.popitem()
            weight.grad = grad

    def show(self) -> None:
        """Copy the stand-ins to the model, for a closure to evaluate."""
        for weight, copy in self.copies.items():
            weight.copy_(copy)

    def commit(self, seed: Tensor, streams: Mapping[Tensor, int]) -> None:
        """Store the result: in masters, or else rounded at random into weights and state."""
        for weight, master in self._masters.items():
            value = self.copies[weight].detach()
            if master is not None:
                master.write(value)
                continue
            first = streams[weight] * _STREAMS_PER_WEIGHT
            weight.copy_(kernels.round_stochastically(value, seed, first))
            state = self._optimizer.state.get(weight, {})
            for stream, key in enumerate(sorted(per_element_state(state, weight)), first + 1):
                state[key] = kernels.round_stochastically(state[key].float(), seed, stream)
