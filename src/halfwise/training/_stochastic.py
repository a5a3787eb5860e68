"""Letting any optimizer update bfloat16 weights: for the length of its step, they are float32."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, optim

from halfwise._compat import torch_storage
from halfwise.kernels.update.rounding import round_stochastically
from halfwise.training._weight_types import widen_state

# Room in the numbering of random streams for a weight and its state tensors.
_STREAMS_PER_WEIGHT = 16


class Widened:
    """Float32 values for an optimizer's bfloat16 weights, which stay the same objects.

    Their contents are swapped, because a change of `.data` would cut them off from DDP's hooks.
    """

    def __init__(self, optimizer: optim.Optimizer, weights: list[Tensor]) -> None:
        self._optimizer = optimizer
        self._pairs = {
            weight: weight.detach().float().requires_grad_(weight.requires_grad)
            for weight in weights
            if weight.dtype == torch.bfloat16
        }
        for weight in self._pairs:
            widen_state(optimizer.state.get(weight, {}))

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Have the weights hold their float32 values, with float32 gradients, during the block."""
        try:
            self._swap_in()
            yield
            self._swap_out()
        except BaseException:  # Not `finally`: Ctrl-C may land in `_swap_out`.
            self._swap_out()
            raise

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Inside `swapped`, give the model the latest values in bfloat16, for a closure."""
        self._swap_out()
        with torch.no_grad():
            for weight, wide in self._pairs.items():
                weight.copy_(wide)
        yield
        self._swap_in()

    def commit(self, seed: Tensor | None) -> None:
        """Round the new values and the large state to bfloat16: at random, if there is a seed."""
        weights = (weight for group in self._optimizer.param_groups for weight in group["params"])
        for position, weight in enumerate(weights):
            if (wide := self._pairs.get(weight)) is not None:
                rounded = _rounding(seed, position * _STREAMS_PER_WEIGHT)
                weight.copy_(rounded(wide.detach(), 0))
                state = self._optimizer.state.get(weight, {})
                for stream, key in enumerate(sorted(_per_element(state, weight), key=str), 1):
                    state[key] = rounded(state[key].float(), stream)

    def _swap_in(self) -> None:
        for weight, wide in self._pairs.items():
            wide.grad = None if weight.grad is None else weight.grad.float()
            torch_storage.swap_contents(weight, wide)

    def _swap_out(self) -> None:
        for weight, other in self._pairs.items():
            if other.dtype == torch.bfloat16:
                torch_storage.swap_contents(weight, other)


def narrow_gradient(weight: Tensor) -> None:
    """Give `.grad` its weight's type again, as exporters expect. A sum of many was float32."""
    grad = weight.grad
    if grad is not None and grad.dtype != weight.dtype and not grad.is_sparse:
        weight.grad_dtype = None  # Ctrl-C may have left it at float32.
        weight.grad = grad.to(weight.dtype)


def _rounding(seed: Tensor | None, first: int) -> Callable[[Tensor, int], Tensor]:
    if seed is None:
        return lambda value, _: value.bfloat16()
    return lambda value, stream: round_stochastically(value, seed, first + stream)


def _per_element(state: dict[str, Any], weight: Tensor) -> list[str]:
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
