"""A model's forward passes, each of which joins the batch whose backward pass reaches it."""

import collections
import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat import torch_autograd, torch_modules, torch_tensors
from halfwise._core import is_capturing
from halfwise.runtime import (
    Ending,
    ModelRules,
    forward_of,
    outside_policy,
    running_backward,
    unscale_for_hooks,
)
from halfwise.training._backward import on_gradient
from halfwise.training._buffers import Change, Recording
from halfwise.training._graph import Graph, nodes_of
from halfwise.training._ranks import Ranks


class Tracker:
    """Sees the passes of one prepared model. It does not keep the model alive."""

    __module__ = "halfwise.pickled"

    def __init__(self) -> None:
        self.rules: Any = lambda: None
        self.ranks = Ranks()
        self.has_float16 = False
        # Passes that no gradient can reach. They go to the model's next batch.
        self.loose: collections.deque[Pass] = collections.deque(maxlen=256)
        # The latest others. A loss on a side tensor, or on an edited view, bypasses their hooks.
        self.recent: collections.deque[Pass] = collections.deque(maxlen=8)
        self.saw_plain_backward = False
        self._probe: Any = None
        self._trees = weakref.WeakKeyDictionary[nn.Module, torch_modules.ModuleTree]()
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

    def modules_with_state(self, root: nn.Module) -> list[nn.Module]:
        """Return the modules that may keep statistics. Finding them anew would be slow."""
        tree = self._trees.get(root)
        if tree is None or not tree.is_current(root):
            tree = self._trees[root] = torch_modules.ModuleTree(root)
        return [root, *tree.with_state()]

    def take_loose(self, graph: Graph | None = None, thread: int | None = None) -> list["Pass"]:
        """Return the passes that belong to a graph's batch, or with none, all that are waiting.

        `thread` is one that made the graph. A GPU's backward pass runs on another.
        """
        is_captured = is_capturing()  # A graph can undo only the passes that it replays.
        passes = [each for each in list(self.loose) if each.is_captured == is_captured]
        self.loose.clear()
        waiting = [p for p in list(self.recent) if not p.is_taken and p.is_captured == is_captured]
        if graph is None or not waiting:
            return passes + waiting
        is_inside = False
        for each in waiting:
            is_own = (
                each.thread in (thread, threading.get_ident())
                and bool(each.numbers)
                and graph.has_node_among(each.numbers)
            )
            is_inside |= is_own
            # One that came in between, and that no other batch can reach, made a target.
            if is_own or (is_inside and each.hook() is None):
                passes.append(each)
        return passes

    def forget(self) -> None:
        """Start afresh after a step."""
        self.saw_plain_backward = False
        live = [each for each in list(self.recent) if not each.is_taken and each.hook()]
        self.recent = collections.deque(live, self.recent.maxlen)

    def probe(self, module: nn.Module | None) -> None:
        """Notice a plain backward pass that bypasses the result, by the first weight."""
        weight = next((w for w in module.parameters() if w.requires_grad), None) if module else None
        if weight is not None and torch_tensors.is_ordinary(weight) and not weight.is_inference():
            if self._probe:
                self._probe.remove()
            note = functools.partial(_note_backward, weakref.ref(self))
            self._probe = nodes_of([weight])[0].register_prehook(note)


def _note_backward(reference: "weakref.ref[Tracker]", _: object) -> None:
    if running_backward() is None and (tracker := reference()):
        tracker.saw_plain_backward = True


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
        self.has_float16 = has_float16 and wants_gradient
        self.was_differentiated = self.is_taken = False
        self.is_captured = is_capturing()
        # The autograd nodes that it makes, which each thread numbers for itself.
        self.thread, self.numbers = (
            threading.get_ident(),
            range(torch_autograd.next_node_number(), 0),
        )
        self.hook: Any = lambda: None  # It lives as long as the graph of the result.
        self.wants_gradient, self._is_compiled = wants_gradient, is_compiled
        model = tracker.model() or module
        self.ranks = tracker.ranks.inspect(model, has_float16) if wants_gradient else None
        self.changes: list[Change] = [*self.ranks.changes] if self.ranks else []
        self.recording = Recording(tracker.modules_with_state(module), tracker.large_buffers)

    def end(self, outputs: list[Tensor]) -> None:
        with outside_policy(writes_weights=False):
            with torch.no_grad():
                self.changes += self.recording.finish(self._is_compiled)
            if (tracker := self.tracker()) is None:
                return
            if not self.wants_gradient:
                if any(not each.is_taken for each in list(tracker.recent)):
                    tracker.recent.append(self)
                return
            self.numbers = range(self.numbers.start, torch_autograd.next_node_number())
            if self.ranks:
                self.ranks.after_forward()
            nodes, hook = {output.grad_fn for output in outputs} - {None}, self._on_gradient
            self.hook = weakref.ref(hook)
            for node in nodes:
                node.register_prehook(hook)  # type: ignore[union-attr]
            if self.has_float16:
                tracker.probe(self.module())
                for output in outputs:
                    unscale_for_hooks(output)
            if self.changes or self.ranks:
                (tracker.recent if nodes else tracker.loose).append(self)

    def _on_gradient(self, _: object) -> None:
        if (tracker := self.tracker()) is not None:
            on_gradient(self, tracker, torch_autograd.running_node())
