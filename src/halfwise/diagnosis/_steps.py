"""Counting the steps of a run that does not announce them."""

import functools
import gc
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfwise._compat import torch_autograd


class Steps:
    """A step ends when weights are updated; or, in inference, with each call of the model.

    A call that differentiably reads the same module's last output, as a recurrent cell's does,
    extends one graph and so one step. Such a graph grows, so it cannot go on for ever.
    """

    def __init__(self, on_step: Callable[[int], None] | None) -> None:
        self.finished = 0
        self.has_backward = self.has_stepped = False
        self._on_step = on_step
        self._model: weakref.ref[nn.Module] | None = None
        self._is_training = self._is_open = self._has_cell = False
        # For a module's last call: the steps finished then, and its outputs' autograd nodes.
        self._last: weakref.WeakKeyDictionary[nn.Module, tuple[int, set[int]]]
        self._last = weakref.WeakKeyDictionary()

    @property
    def count(self) -> int:
        """Return the number of steps, with the one under way if it may be the last."""
        return self.finished + (
            self.has_stepped or (self._is_open and not self.finished) or self._infers
        )

    @property
    def _infers(self) -> bool:
        return self._is_open and not (self._is_training or self.has_backward)

    @functools.cached_property
    def _will_train(self) -> bool:
        """Validation ahead of training must not use up the steps that a script is allowed."""
        things = gc.get_objects() if self._on_step else ()
        return any(issubclass(type(thing), Optimizer) for thing in things)

    def before_model(self, module: nn.Module, inputs: list[Tensor]) -> None:
        if self._model is None or self._model() is None:
            self._model = weakref.ref(module)
        if not self.has_backward and not self._is_training:
            self.has_stepped = False  # Weights that change before any gradient are being loaded.
        is_repeat = self._infers and module is self._model()
        finished, outputs = self._last.get(module, (0, set()))
        if self._infers and _descend_from(inputs, outputs):
            if not self._has_cell:
                # The cell marks the steps from now on. Undo any that an embedding before it began.
                self.finished, self._model, self._has_cell = finished, weakref.ref(module), True
        elif self.has_stepped or (is_repeat and not self._will_train):
            self._finish()
        self._is_open = True

    def after_model(self, module: nn.Module, outputs: list[Tensor]) -> None:
        if self._infers:
            nodes = {torch_autograd.node_number(t.grad_fn) for t in outputs if t.grad_fn}
            self._last[module] = self.finished, nodes

    def before_optimizer(self) -> None:
        if self.has_stepped and self.has_backward and self._model is None:
            self._finish()

    def after_optimizer(self) -> None:
        self.has_stepped = self._is_training = True
        self.has_backward = False

    def _finish(self) -> None:
        self.finished += 1
        self._is_training |= self.has_stepped
        self.has_backward = self.has_stepped = self._is_open = False
        if self._on_step:
            self._on_step(self.finished)


def _descend_from(tensors: list[Tensor], nodes: set[int]) -> bool:
    """Tell whether backward from these tensors would reach an autograd node with such a number."""
    if not nodes or not torch.is_grad_enabled():
        return False
    oldest, waiting = min(nodes), [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    seen = set(waiting)
    while waiting:
        if (number := torch_autograd.node_number(node := waiting.pop())) in nodes:
            return True
        if number > oldest:
            fresh = {parent for parent, _ in node.next_functions if parent} - seen
            seen |= fresh
            waiting += fresh
    return False
