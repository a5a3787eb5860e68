"""A model's forward passes, each of which joins the batch whose backward pass reaches it."""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from halfwise import _torch
from halfwise.runtime._forward import Ending, ModelRules, forward_of
from halfwise.runtime._gradient_hooks import unscale_for_hooks
from halfwise.runtime._mode import outside_policy
from halfwise.training._backward import on_gradient
from halfwise.training._buffers import Change, Recording
from halfwise.training._ranks import Ranks


class Tracker:
    """Sees the passes of one prepared model. It holds none of the model's modules or weights."""

    __module__ = "halfwise.pickled"

    def __init__(self) -> None:
        self.rules: Any = lambda: None
        self.ranks = Ranks()
        self.has_float16 = False
        # Passes that no gradient can reach. They go to the model's next batch.
        self.loose: collections.deque[Pass] = collections.deque(maxlen=256)
        self.large_buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.plain_backward: Any = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, ()

    def model(self) -> nn.Module | None:
        rules: ModelRules | None = self.rules()
        return rules.root() if rules else None

    def begin(
        self, module: nn.Module, wants_gradient: bool, has_float16: bool, is_compiled: bool
    ) -> Ending:
        if forward := forward_of(module):
            self.rules = weakref.ref(forward.rules)
        self.has_float16 |= has_float16 and wants_gradient
        with outside_policy(writes_weights=False), torch.no_grad():
            return Pass(self, module, wants_gradient, has_float16, is_compiled).end

    def take_loose(self) -> list["Pass"]:
        passes = list(self.loose)
        self.loose.clear()
        return passes


class Pass:
    """One call of a model, or of one of its modules, from outside."""

    def __init__(
        self,
        tracker: Tracker,
        module: nn.Module,
        wants_gradient: bool,
        has_float16: bool,
        is_compiled: bool,
    ) -> None:
        self.tracker, self.module = weakref.ref(tracker), weakref.ref(module)
        self.has_float16, self.was_differentiated = has_float16, False
        self._wants_gradient, self._is_compiled = wants_gradient, is_compiled
        model = tracker.model() or module
        self.ranks = tracker.ranks.inspect(model, has_float16) if wants_gradient else None
        self.changes: list[Change] = [*self.ranks.changes] if self.ranks else []
        self.recording = Recording(module.modules(), tracker.large_buffers)

    def end(self, outputs: list[Tensor]) -> None:
        with outside_policy(writes_weights=False):
            with torch.no_grad():
                self.changes += self.recording.finish(self._is_compiled)
            if not self._wants_gradient or (tracker := self.tracker()) is None:
                return
            if self.ranks:
                self.ranks.after_forward()
            nodes = {output.grad_fn for output in outputs} - {None}
            for node in nodes:
                node.register_prehook(self._on_gradient)  # type: ignore[union-attr]
            if self.has_float16:
                for output in outputs:
                    unscale_for_hooks(output)
            if not nodes and (self.changes or self.ranks):
                tracker.loose.append(self)

    def _on_gradient(self, _: object) -> None:
        if (tracker := self.tracker()) is not None:
            on_gradient(self, tracker, _torch.running_node())
