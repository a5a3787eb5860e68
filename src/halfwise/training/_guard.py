"""The part of an optimizer that watches its gradients: scaling, and which batch they belong to."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfwise import _torch_distributed, kernels
from halfwise.runtime._containers import map_tensors
from halfwise.training._agreement import agree, mesh_groups
from halfwise.training._batch import Batch, Norms, Verdict
from halfwise.training._gradients import Backward, scaled, sum_in_float32, unscaled
from halfwise.training._scale import LossScale, Scaler
from halfwise.training._shards import gathered_weights
from halfwise.training._tracker import Tracker, is_trained_half, tracker_of

# One backward pass can reach the weights of any optimizer, even one that was prepared apart.
_GUARDS: "weakref.WeakSet[Guard]" = weakref.WeakSet()
# Models that were prepared without an optimizer. One from another call may hold their weights.
_LONE_MODELS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_LOCK = threading.Lock()


class Guard:
    """Runs backward for one optimizer, and tells the others whose gradients it wrote."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, scale: LossScale
    ) -> None:
        self.optimizer = optimizer
        self.tracker = tracker_of(model)
        # The trackers of other models that this optimizer trains.
        self.adopted: list[Tracker] = []
        self.scaler = Scaler(scale)
        self.batch: Batch | None = None
        self.was_zeroed = False
        # Called with each leaf before its gradient is written.
        self.on_leaf: Callable[[Tensor], None] | None = None
        self.register()

    def register(self) -> None:
        with _LOCK:
            _GUARDS.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.register()

    def trackers(self) -> list[Tracker]:
        return [self.tracker, *self.adopted]

    def weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def groups(self) -> list[Any]:
        """Return the process groups whose ranks must agree on this optimizer's steps."""
        if not _torch_distributed.is_running():
            return []
        groups = [group for tracker in self.trackers() for group in tracker.ranks.groups()]
        return [g for g in dict.fromkeys(groups + mesh_groups(self.weights())) if g.size() > 1]

    def judge(self, norms: Norms) -> Verdict:
        """Return the verdict on the batch, which is the same on every rank."""
        assert self.batch is not None
        verdict = self.batch.judge(norms, self.scaler)
        groups = self.groups()
        return agree(verdict, self.batch.scalers(self.scaler), groups) if groups else verdict

    def names(self, weights: list[Tensor]) -> list[str]:
        """Return the weights' names in the model, or else their places in an optimizer."""
        known: dict[Tensor, str] = {}
        for guard in [*_all_guards(), self]:
            for g, group in enumerate(guard.optimizer.param_groups):
                for p, weight in enumerate(group["params"]):
                    known[weight] = f"param_groups[{g}]['params'][{p}]"
        for guard in [*_all_guards(), self]:
            for tracker in reversed(guard.trackers()):
                known.update((weight, name) for name, weight in tracker.model.named_parameters())
        return [known.get(weight, "a parameter") for weight in weights]

    def backward(self, loss: Tensor, kwargs: dict[str, Any]) -> None:
        guards = _all_guards()
        weights = {guard: guard.weights() for guard in guards}
        clean = {g for g in guards if g.was_zeroed or all(w.grad is None for w in weights[g])}
        known = list(dict.fromkeys(itertools.chain(*weights.values())))
        gathered: dict[Tensor, Tensor] = {}
        shared = _shared_trackers(guards)
        for tracker in shared:
            gathered |= gathered_weights(tracker.model.modules(), self.scaler.is_used)
        if self.scaler.is_used:
            known = list(dict.fromkeys([*known, *self.tracker.model.parameters(), *gathered]))
        if gathered:  # FSDP writes the shards' gradients itself, from those of the whole weights.
            shards = set(gathered.values())
            known = [weight for weight in known if weight not in shards]
        halves = [weight for weight in known if is_trained_half(weight) and weight not in gathered]
        # FSDP needs one type of gradient in a module, and the same on every rank.
        for weight in filter(is_trained_half, gathered):
            sum_in_float32(weight)
        value = self.scaler.on(loss.device)  # Even unused, it is logged from the device.
        scale = value if self.scaler.is_used else None
        reached = [self]
        if scale is None and not halves and len(guards) == 1 and not self.on_leaf:
            loss.backward(**kwargs)
        else:
            backward = Backward(scale, self._leaf_callback(gathered))
            try:
                backward.run(loss, known, halves, **kwargs)
            finally:
                for weight in halves:
                    weight.grad_dtype = None
            leaves = backward.leaves
            leaves |= {shard for whole, shard in gathered.items() if whole in leaves}
            for tracker in shared:  # Every rank must find that the same optimizers were reached.
                leaves.update(tracker.ranks.averaged_with(leaves))
            reached += [g for g in guards if g is not self and not leaves.isdisjoint(weights[g])]
        self._record(loss, reached, clean)

    def _leaf_callback(self, gathered: dict[Tensor, Tensor]) -> Callable[[Tensor], None] | None:
        on_leaf = self.on_leaf
        if on_leaf is None or not gathered:
            return on_leaf

        def on_both(leaf: Tensor) -> None:
            on_leaf(leaf)
            on_leaf(gathered.get(leaf, leaf))

        return on_both

    def _record(self, loss: Tensor, reached: list["Guard"], clean: set["Guard"]) -> None:
        # An optimizer that still held older gradients is judged apart: they may be stale and bad.
        for guard in reached:
            if guard.batch is None or guard.batch.is_closed or guard in clean:
                guard.batch = self.batch if guard is not self and guard in clean else Batch()
            guard.was_zeroed = False
            for tracker in guard.trackers():
                tracker.after_backward()
        loss_is_finite = loss.detach().isfinite().all()
        for batch in {guard.batch: None for guard in reached}:
            assert batch is not None
            members = [guard for guard in reached if guard.batch is batch]
            batch.trackers += [t for g in members for t in g.trackers() if t not in batch.trackers]
            norms = None
            if self.scaler.is_used or len(members) > 1:
                with torch.no_grad():
                    norms = Norms.of(weight for guard in members for weight in guard.weights())
            batch.add(self.scaler, loss_is_finite, norms)

    def grad(self, outputs: Any, inputs: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        scaler = self.scaler
        if not scaler.is_used:
            return torch.autograd.grad(outputs, inputs, **kwargs)
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        inputs = inputs if isinstance(inputs, Tensor | dict) else list(inputs)
        if scaler.is_dynamic:
            kwargs = {**kwargs, "retain_graph": True}  # for another try
        before = scaler.on(outputs[0].device), scaler.good_steps
        while True:
            scale = scaler.value
            grads = torch.autograd.grad([scaled(o, scale) for o in outputs], inputs, **kwargs)
            found = [*grads.values()] if isinstance(grads, dict) else grads
            if not scaler.is_dynamic or _are_finite(found):
                break
            if not _are_finite(outputs) or not scaler.lower():
                scaler.value, scaler.good_steps = before  # The scale was not the cause.
                break
        return map_tensors(lambda grad: unscaled(grad, scale), grads)


def adopt_models(model: nn.Module, has_optimizer: bool) -> None:
    """Note a prepared model. Have each optimizer watch the lone models whose weights it holds."""
    with _LOCK:
        (_LONE_MODELS.discard if has_optimizer else _LONE_MODELS.add)(model)
        models = list(_LONE_MODELS)
    for guard in _all_guards() if models else ():
        unwatched = set(guard.weights())
        for tracker in guard.trackers():
            unwatched.difference_update(tracker.model.parameters())
        for other in models if unwatched else ():
            if not unwatched.isdisjoint(other.parameters()):
                guard.adopted.append(tracker_of(other))


def _all_guards() -> list[Guard]:
    with _LOCK:
        return list(_GUARDS)


def _shared_trackers(guards: list[Guard]) -> list[Tracker]:
    """Return the trackers of all the models that other ranks may be training too."""
    if not _torch_distributed.is_running():
        return []
    return list({tracker: None for guard in guards for tracker in guard.trackers()})


def _are_finite(tensors: Sequence[Tensor | None]) -> bool:
    dense = [t.detach().to_dense() for t in tensors if t is not None]
    return not dense or bool(kernels.grad_norms(dense).isfinite().all())
