"""Choosing the optimizer to run a backward pass that the framework ties to none."""

from collections.abc import Sequence

from torch import Tensor

from halfwise._compat import torch_autograd
from halfwise.training import PreparedOptimizer


def owner_of(loss: Tensor, optimizers: Sequence[PreparedOptimizer]) -> PreparedOptimizer:
    """Return an optimizer that this loss trains.

    Any would leave true gradients. But the step is judged on that one's gradients too, so one that
    holds an old overflow would make the others skip.
    """
    if len(optimizers) == 1:
        return optimizers[0]
    leaves = _leaves(loss)

    def fitness(optimizer: PreparedOptimizer) -> tuple[bool, bool]:
        weights = optimizer._stepper.weights()
        is_clean = optimizer._stepper.was_zeroed or all(weight.grad is None for weight in weights)
        return not leaves.isdisjoint(weights), is_clean

    return max(optimizers, key=fitness)


def _leaves(loss: Tensor) -> set[Tensor]:
    seen = torch_autograd.nodes_behind([loss])
    return {leaf for node in seen if (leaf := torch_autograd.leaf_of(node)) is not None}
