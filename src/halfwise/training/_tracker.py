"""What must happen when a training batch enters a prepared model."""

from typing import Any

import torch
from torch import Tensor, nn

from halfwise import _torch
from halfwise.ops._floats import HALVES
from halfwise.runtime._mode import outside_policy
from halfwise.runtime._modules import forward_of
from halfwise.training._gradients import sum_in_float32

# Larger integer buffers are tables or packed weights, not statistics.
_LARGEST_COUNTER = 1 << 16


class Tracker:
    """Saves a model's running statistics before a batch, and puts them back if its step is bad.

    It also has half weights sum their gradients in float32, even under a plain `loss.backward()`.
    All the optimizers of a model share one.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.has_batch = False
        self._saved: list[tuple[nn.Module, str, Tensor]] = []
        self._settled_by: set[int] = set()
        self._widened: list[Tensor] | None = None
        for module in model.modules():
            if forward := forward_of(module):
                forward.rules.watchers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return tracker_of, (self.model,)

    def before_forward(self) -> None:
        if self.has_batch and self._widened is not None:
            return
        with outside_policy():
            if self._widened is None:
                self._widened = [w for w in self.model.parameters() if is_trained_half(w)]
                for weight in self._widened:
                    sum_in_float32(weight)
            if not self.has_batch:
                self._save()

    def after_backward(self) -> None:
        """Let `.grad` take either type again, so that it can be assigned."""
        for weight in self._widened or ():
            weight.grad_dtype = None
        self._widened = None

    def forget(self) -> None:
        """Drop the saved statistics, because a checkpoint has replaced them."""
        self.has_batch, self._saved = False, []

    @torch.no_grad()
    def settle(self, is_good: Tensor | bool, by: object) -> None:
        """End the batch. Each optimizer may undo it once, until the next one begins."""
        self.after_backward()
        if is_good is not True and id(by) not in self._settled_by:
            self.undo(is_good)
        self._settled_by.add(id(by))
        self.has_batch = False

    @torch.no_grad()
    def undo(self, unless: Tensor | bool = False) -> None:
        """Put the saved statistics back."""
        for module, name, saved in self._saved:
            buffer = getattr(module, name, None)
            if not isinstance(buffer, Tensor) or buffer.shape != saved.shape:
                continue
            if isinstance(unless, Tensor):
                saved = torch.where(unless.to(buffer.device), buffer, saved.to(buffer.device))
            # Not a change for autograd to object to: a graph may still hold this buffer.
            buffer.data.copy_(saved)

    @torch.no_grad()
    def _save(self) -> None:
        found = [
            (module, name, buffer)
            for module in self.model.modules()
            if module.training
            for name, buffer in _torch.persistent_buffers(module)
            if not nn.parameter.is_lazy(buffer)
            and buffer.layout == torch.strided
            and (buffer.is_floating_point() or buffer.numel() <= _LARGEST_COUNTER)
            and 0 not in buffer.stride()
        ]
        self._saved = [(module, name, torch.empty_like(buffer)) for module, name, buffer in found]
        _torch.copy_all([copy for _, _, copy in self._saved], [buffer for _, _, buffer in found])
        self.has_batch = True
        self._settled_by.clear()


def tracker_of(model: nn.Module) -> Tracker:
    """Return the model's tracker."""
    forward = forward_of(model)
    for watcher in forward.rules.watchers if forward else ():
        if isinstance(watcher, Tracker) and watcher.model is model:
            return watcher
    return Tracker(model)


def is_trained_half(weight: Tensor) -> bool:
    """Tell whether this is a half weight that gets gradients."""
    return weight.dtype in HALVES and weight.requires_grad and not nn.parameter.is_lazy(weight)
