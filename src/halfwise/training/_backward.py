"""Backward passes, and which batch each belongs to."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from halfwise._compat import torch_autograd, torch_distributed, torch_tensors
from halfwise._core import PrecisionError, refuse_capture, user_line
from halfwise.policy import Policy
from halfwise.runtime import (
    float32_sums_in_backward,
    outside_policy,
    refine_backward,
    running,
    running_backward,
)
from halfwise.training._buffers import Recording
from halfwise.training._graph import Graph, nodes_of
from halfwise.training._loss_scale import scaled
from halfwise.training._owners import held_by_one, owners_of
from halfwise.training._unscaling import ScaledGradients, can_be_scaled
from halfwise.training._verdict import Batch, Norms


class Backward(Graph):
    """A backward pass that writes `.grad`. It brings together the optimizers that it reaches."""

    def __init__(self, policy: Policy, looks_for_float16: bool) -> None:
        super().__init__(policy, looks_for_float16)
        self.batch: Batch | None = None
        self.number = torch_autograd.backward_number()
        # Each optimizer's stepper, with the norms of gradients that it still held from before.
        self.members: dict[Any, Norms | None] = {}
        self._bystanders: list[Any] = []
        self._passes: set[Any] = set()
        self._recordings: dict[int, Recording] = {}
        self._unstarted: list[Recording] = []
        # False while the runtime is sure to say when forward code first runs again.
        self.may_rerun = True
        self._early: list[tuple[Any, Any]] = []  # Passes that were reached before any optimizer.

    def on_leaf(self, leaf: Tensor, node: Node) -> None:
        for owner in owners_of(leaf):
            if owner not in self.members:
                self.join(owner)

    def join(self, owner: Any) -> None:
        """Put an optimizer in this pass's batch, unless it is in the middle of one of its own."""
        batch, stale = owner.batch, None
        is_open = batch is not None and not batch.is_closed
        if not (is_open and (batch is self.batch or owner.holds_gradients(self.number))):
            if self.batch is not None and not owner.was_zeroed:
                with torch.no_grad():
                    stale = Norms.of(owner.weights())
            owner.leave_batch()
            batch = owner.batch = self.batch or Batch()
        owner.note_backward()
        self.batch = self.batch or batch
        self.members[owner], owner.was_zeroed, owner.last_backward = stale, False, self.number
        while self._early:
            self._add_to_batch(*self._early.pop())

    def on_pass(self, forward: Any, tracker: Any, node: Node) -> None:
        if not self.has_seen(node):  # A custom function is running a backward pass of its own.
            self.visit([node], takes=lambda leaf: isinstance(leaf, nn.Parameter))
            self.arm()
        for each in (*tracker.take_loose(self, forward.thread), forward):
            self.take(each, tracker)

    def take(self, forward: Any, tracker: Any) -> None:
        """Make a forward pass part of the batch."""
        if forward in self._passes:
            return
        self._passes.add(forward)
        forward.is_taken = True
        self.has_float16 |= forward.has_float16
        if forward.wants_gradient and id(module := forward.module()) not in self._recordings:
            _refuse_unowned_halves(module, tracker)
            self._recordings[id(module)] = forward.recording
            self._unstarted.append(forward.recording)
            if self.may_rerun:
                self.before_rerun()
        self._add_to_batch(forward, tracker)

    def before_rerun(self) -> None:
        """Start to watch the buffers, which a checkpoint changes again."""
        self.may_rerun = True
        while self._unstarted:
            with outside_policy(), torch.no_grad():
                self._unstarted.pop().start()

    def _add_to_batch(self, forward: Any, tracker: Any) -> None:
        if (batch := self.batch) is None:
            self._early.append((forward, tracker))
            return
        batch.trackers[tracker] = None
        batch.changes += forward.changes
        forward.changes = []
        if forward.ranks:
            for weight in forward.ranks.before_backward(batch, self):
                for owner in (owner for owner in owners_of(weight) if owner not in self.members):
                    self._bystanders.append(owner)
                    self.join(owner)

    def finish(self) -> list[Batch]:
        """Hand what was seen to the batches, and return them."""
        with outside_policy(), torch.no_grad():
            self.close()
            changes = [c for recording in self._recordings.values() for c in recording.finish()]
            for owner in self._bystanders:
                if all(weight.grad is None for weight in owner.weights()):
                    del self.members[owner]
                    owner.batch = None
            members = {owner: stale for owner, stale in self.members.items() if owner.batch}
            for owner, stale in members.items():
                if self.batch is not None:
                    owner.batch.groups |= self.batch.groups
                if self.scale is not None or len(members) > 1:
                    owner.batch.add_evidence(_excused(Norms.of(owner.weights()), stale))
            batches = list({owner.batch: None for owner in members})
            for batch, norms in itertools.product(batches, self.raw):
                batch.add_evidence(norms)
            if self.batch is not None and not self.batch.is_closed:
                self.batch.changes += changes
        return batches


class PreparedBackward(Backward):
    """`optimizer.backward`.

    A hook that runs once `.grad` is written may step an optimizer, so it gets no bad gradient.
    """

    def __init__(self, stepper: Any) -> None:
        super().__init__(stepper.policy, stepper.scaler.awaits_float16)
        self._stepper = stepper
        # Parameters that no prepared optimizer holds, and that a stock one may.
        self._strays: dict[Tensor, None] = {}
        self._held: list[tuple[Tensor, Callable[[], None]]] = []
        self._is_sound: Any = True
        self._scaled: ScaledGradients | None = None
        self.may_rerun = False

    def run(self, loss: Tensor, kwargs: dict[str, Any]) -> None:
        stepper, scaler = self._stepper, self._stepper.scaler
        is_finite = loss.detach().abs() < torch.inf
        self._is_sound = loss_is_finite = is_finite.all() if is_finite.ndim else is_finite
        try:
            self.join(stepper)
            self.visit(nodes_of([loss]))
            self.scale = stepper.scale_for(self, loss.device)
            self._find_routine(kwargs)
            self.arm()
            if self.scale is not None or stepper.policy.weights == "stochastic":
                self.expect(self._weights_nearby())
            for tracker in stepper.trackers:
                for forward in tracker.take_loose(self):
                    self.take(forward, tracker)
            if self.routine and self.scale is not None:
                assert self.batch is not None
                self.batch.scaled_passes += 1
                self._scaled = ScaledGradients([*self.routine.values()], self.scale)
            with running(self):
                scaled(loss, self.scale).backward(**kwargs)
        finally:
            for batch in self.finish():
                batch.add(scaler, loss_is_finite)
        if self.batch and (self._held or (self._strays and self.scale is not None)):
            self._release(self.batch)

    def close(self) -> None:
        self._unscale_routine()
        super().close()

    def show_true_gradients(self) -> None:
        """Unscale each gradient as it comes from now on, since a hook may look at any `.grad`."""
        self.before_rerun()  # It may keep a statistic in a buffer, too.
        if self._scaled is not None:
            self._unscale_routine()
            weights, self.routine = [*self.routine.values()], {}
            for weight, node in zip(weights, nodes_of(weights), strict=True):
                self.leaves[node] = weight
                self._seen.setdefault(node)
                self._arm_leaf(node, weight)

    def _unscale_routine(self) -> None:
        scaled, self._scaled = self._scaled, None
        if scaled is not None and self.batch is not None:
            scaled.unscale()
            self.batch.scaled_passes -= 1

    def _find_routine(self, kwargs: dict[str, Any]) -> None:
        """Find the optimizer's float32 weights whose gradients nothing reads during backward."""
        stepper, is_scaled = self._stepper, self.scale is not None
        if stepper.keep_gradient:
            return
        # DDP reads gradients as they come, and one with a graph cannot be changed in place.
        if is_scaled and (torch_distributed.is_running() or kwargs.get("create_graph")):
            return
        self.routine = {
            id(weight): weight
            for weight in held_by_one(stepper.weights(), stepper)
            if type(weight) is nn.Parameter
            and weight.dtype is torch.float32
            and weight.requires_grad
            and not torch_autograd.has_gradient_hooks(weight)
        }
        if not is_scaled:
            return
        grads = [grad for weight in self.routine.values() if (grad := weight.grad) is not None]
        # A hook on a leaf's node may look at any gradient, and nothing tells us when it runs.
        if any(map(torch_autograd.node_hooks, self.leaves)) or not can_be_scaled(grads):
            self.routine = {}

    def on_leaf(self, leaf: Tensor, node: Node) -> None:
        super().on_leaf(leaf, node)
        if keep := self._stepper.keep_gradient:
            keep(leaf)
        hooks = torch_autograd.accumulation_hooks(leaf)
        if owners_of(leaf):
            if hooks and not torch_distributed.is_running():  # It may talk to the other ranks.
                self.wrap(hooks, functools.partial(self._after_accumulation, leaf))
        elif isinstance(leaf, nn.Parameter):
            self._strays[leaf] = None
            for each in hooks, torch_autograd.node_hooks(node):
                self.wrap(each, functools.partial(self._after_accumulation, leaf))

    def call_unscaled(self, hook: Any, grad: Any, weight: Tensor | None = None) -> Any:
        self.show_true_gradients()
        if weight in self._strays and grad is not None and not self._stays_sound(grad):
            return None
        return super().call_unscaled(hook, grad, weight)

    def join(self, owner: Any) -> None:
        super().join(owner)
        if keep := self._stepper.keep_gradient:
            for weight in owner.weights():  # FSDP writes its shards' gradients itself.
                keep(weight)

    def _weights_nearby(self) -> Iterable[Tensor]:
        trackers = self._stepper.trackers if self.has_foreign_function else ()
        models = (tracker.model() for tracker in trackers)
        groups = [owner.weights() for owner in self.members]
        return itertools.chain(*groups, *(m.parameters() for m in models if m is not None))

    def _after_accumulation(self, leaf: Tensor, hook: Callable[..., None], *args: Any) -> None:
        # Under a scale, overflows are routine, and a later one would leave the step half taken.
        if self.scale is None and self._stays_sound(leaf.grad):
            hook(*args)
        else:
            self._held.append((leaf, functools.partial(hook, *args)))

    def _stays_sound(self, grad: Tensor | None) -> bool:
        """Tell whether all so far, and this gradient, are finite. This waits for the device."""
        self._refuse_capture()
        if self._is_sound and grad is not None:
            self._is_sound = bool(Norms.of_gradients([None], [grad.detach()]).are_finite())
        return bool(self._is_sound)

    def _refuse_capture(self) -> None:
        if self._strays:
            refuse_capture(
                "a parameter that no prepared optimizer holds would be given bad gradients",
                "Pass its optimizer to hw.prepare, or freeze it.",
            )
        refuse_capture(
            "a post-accumulate hook must not be given a bad gradient, which the host has to see",
            "Remove the hook, and do its work after optimizer.backward.",
        )

    @torch.no_grad()
    def _release(self, batch: Batch) -> None:
        """Run the hooks that were held, or else keep bad gradients from stock optimizers."""
        self._refuse_capture()
        batch.add_evidence(Norms.of([*self._strays, *(leaf for leaf, _ in self._held)]))
        batch.has_strays |= bool(self._strays)
        if batch.judge(None, self._stepper.scaler).is_good:
            for _, hook in self._held:
                hook()
        else:
            for weight in self._strays:
                weight.grad = None


def on_gradient(forward: Any, tracker: Any, node: Node) -> None:
    """Called when any backward pass reaches the result of a prepared model."""
    if (backward := running_backward()) is not None:
        backward.on_pass(forward, tracker, node)
        return
    rules = tracker.rules()
    if rules is None or torch_tensors.is_transforming():
        return
    if rules.refines:
        float32_sums_in_backward()
    if torch_autograd.writes_every_grad():
        backward = tracker.plain_backward()
        if backward is None or backward.number != torch_autograd.backward_number():
            backward = Backward(rules.policy, looks_for_float16=True)
            tracker.plain_backward = weakref.ref(backward)
            torch_autograd.after_backward(lambda: _finish_plain(backward))
        backward.on_pass(forward, tracker, node)
        return
    if rules.refines:
        refine_backward()
    if not forward.was_differentiated:  # By `autograd.grad`, whose results may be put in `.grad`.
        forward.was_differentiated = True
        tracker.loose.append(forward)
    if rules.policy.weights == "stochastic":
        graph = Graph(rules.policy)
        torch_autograd.after_backward(graph.close)
        graph.visit([node])
        graph.arm()


def _finish_plain(backward: Backward) -> None:
    for batch in backward.finish():
        batch.has_unscaled_float16 |= backward.has_float16


def _excused(norms: Norms | None, stale: Norms | None) -> Norms | None:
    """An optimizer that still holds a skipped step's gradients must not make the others skip."""
    if norms is None or stale is None:
        return norms
    return Norms(norms.weights, norms.values.where(stale.are_finite(), 0))


def _refuse_unowned_halves(module: nn.Module | None, tracker: Any) -> None:
    rules = tracker.rules()
    if module is None or rules is None or rules.policy.weights != "stochastic":
        return
    for name, weight in module.named_parameters():
        if weight.requires_grad and weight.dtype == torch.bfloat16 and not owners_of(weight):
            raise PrecisionError(
                f"The backward pass at {user_line()} would give {name} a gradient, but no prepared "
                'optimizer holds it. Under weights="stochastic" it is bfloat16, and any other '
                "optimizer would round its updates away. Pass its optimizer to hw.prepare, freeze "
                'it, or use weights="float32".'
            )
