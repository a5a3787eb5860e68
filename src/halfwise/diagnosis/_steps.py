"""Counting the steps of a run that does not announce them."""

import functools
import gc
import weakref
from collections.abc import Callable

from torch import nn
from torch.optim import Optimizer


class Steps:
    """A step ends when weights are updated; or, in inference, with each call of the model."""

    def __init__(self, on_step: Callable[[int], None] | None) -> None:
        self.finished = 0
        self.has_backward = self.has_stepped = False
        self._on_step = on_step
        self._model: weakref.ref[nn.Module] | None = None
        self._is_training = self._is_open = False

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

    def before_model(self, module: nn.Module) -> None:
        if self._model is None or self._model() is None:
            self._model = weakref.ref(module)
        if not self.has_backward and not self._is_training:
            self.has_stepped = False  # Weights that change before any gradient are being loaded.
        if self.has_stepped or (self._infers and module is self._model() and not self._will_train):
            self._finish()
        self._is_open = True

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
