"""What a prepared optimizer knows from one step to the next, and its verdict on a batch."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim

from halfwise._compat.torch_distributed import is_running
from halfwise._core import PrecisionError, is_capturing, refuse_capture, user_line
from halfwise.policy import Policy
from halfwise.training._agreement import agree, mesh_groups
from halfwise.training._capture import Addresses, is_on_device, settings_reader
from halfwise.training._graph import Graph
from halfwise.training._history import History
from halfwise.training._loss_scale import Scaler, counter
from halfwise.training._owners import claim
from halfwise.training._passes import Tracker
from halfwise.training._verdict import Batch, Norms, Verdict

_STORED = ("policy", "max_grad_norm", "history", "trackers", "count")


class Stepper:
    """The state behind a prepared optimizer. The optimizer holds it, and not the reverse."""

    __module__ = "halfwise.pickled"

    def __init__(self, optimizer: optim.Optimizer, policy: Policy, scaler: Scaler) -> None:
        # `count` is of the steps applied, and is on the device. It seeds stochastic rounding.
        values: Any = policy, None, History(scaler), [], counter(0)
        self.__setstate__({"optimizer": optimizer, **dict(zip(_STORED, values, strict=True))})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer(), **{name: getattr(self, name) for name in _STORED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizer: Callable[[], Any] = weakref.ref(state["optimizer"])
        self.policy: Policy = state["policy"]
        self.max_grad_norm: float | None = state["max_grad_norm"]
        self.history: History = state["history"]
        self.trackers: list[Tracker] = state["trackers"]
        self.count = counter(state["count"], state["count"].device)
        self.batch: Batch | None = None
        self.addresses = Addresses()
        # Whether the latest backward pass was in a graph's capture, and whether a step is due.
        self._has_captured_gradients = self._awaits_captured_step = False
        self.was_zeroed = self.is_stepping = self.gave_gradients = False
        # What schedulers may have been made on, besides the optimizer.
        self.wrappers: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()
        self.may_have_new_scheduler = True
        self.last_backward = -1
        self.plans: dict[int, Any] = {}  # For each parameter group, its fused update's.
        self.backward_lock = threading.RLock()
        # Called with each leaf before its gradient is written, while a closure may be repeated.
        self.keep_gradient: Callable[[Tensor], None] | None = None
        # Called before the next step, once each.
        self.chores: dict[Any, Callable[[], object]] = {}

    @property
    def scaler(self) -> Scaler:
        return self.history.scaler

    def param_groups(self) -> list[dict[str, Any]]:
        return getattr(self.optimizer(), "param_groups", [])

    def weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups() for weight in group["params"]]

    def claim_weights(self) -> None:
        """Groups can be added, and a weight loses its note when its contents are swapped."""
        claim(self.weights(), self)

    def holds_gradients(self, backward_number: int) -> bool:
        """Tell whether the open batch goes on, since nothing has zeroed its gradients."""
        if self.last_backward == backward_number != -1:
            return True
        grads = (weight.grad for weight in self.weights() if weight.grad is not None)
        if self.batch is not None and self.batch.has_unscaled_float16:  # This is worth a wait.
            refuse_capture("float16 has no loss scale here", "Call optimizer.backward(loss).")
            return any(grad.to_dense().any() for grad in grads)
        return next(grads, None) is not None

    def note_backward(self) -> None:
        """Called as a backward pass reaches this optimizer's weights, once it has a batch."""
        is_captured = is_capturing()
        if self.batch is not None and self.batch.is_captured != is_captured:
            raise _split_batch()
        if is_captured and not self._has_captured_gradients:
            self.addresses.keep_gradients(self.weights(), are_zeroed=False)
        self._has_captured_gradients = self._awaits_captured_step = is_captured

    def note_zeroing(self, set_to_none: bool) -> None:
        """Called before `zero_grad`."""
        if not is_capturing():
            self._awaits_captured_step &= not set_to_none
        elif not set_to_none:
            self.addresses.keep_gradients(self.weights(), are_zeroed=True)
            self._has_captured_gradients = True

    def leave_batch(self) -> None:
        batch, self.batch = self.batch, None
        for tracker in self.trackers:
            tracker.saw_plain_backward = False
        if batch is not None:
            with torch.no_grad():
                batch.abandon(self.scaler)

    def scale_for(self, graph: Graph, device: torch.device) -> Tensor | None:
        """Return the loss scale for a backward pass, if there is to be one."""
        if graph.has_float16 or any(tracker.has_float16 for tracker in self.trackers):
            self.scaler.meet_float16()
        value = self.scaler.now(device)  # Even unused, it is logged from the device.
        return value if self.scaler.is_used else None

    def groups(self) -> list[Any]:
        """Return the process groups whose ranks must agree on this step."""
        if not is_running():
            return []
        found = [*(self.batch.groups if self.batch else ()), *mesh_groups(self.weights())]
        return [group for group in dict.fromkeys(found) if group.size() > 1]

    def known_groups(self) -> list[Any]:
        """Return the groups of the wrappers that its models have run in, and of its shards."""
        wrappers = [ddp for tracker in self.trackers for ddp in tracker.ranks.types]
        found = [*(ddp.process_group for ddp in wrappers), *mesh_groups(self.weights())]
        return list(dict.fromkeys(found))

    def judge(self) -> Verdict | None:
        """Return the verdict on the batch, the same on every rank; `None` with no gradients."""
        norms = Norms.of(self.weights())
        if norms is None and not (self.batch and self.batch.has_strays):
            return None
        batch = self.batch = self.batch or self._batch_without_backward()
        if (batch.is_captured or self._awaits_captured_step) != is_capturing():
            raise _split_batch()
        if batch.has_unscaled_float16 and (self.scaler.is_used or self.scaler.awaits_float16):
            raise PrecisionError(
                f"The step at {user_line()} has gradients that came through float16 with no loss "
                "scale, so the small ones are lost. Nothing was changed. Call "
                "optimizer.backward(loss) in place of loss.backward(), and optimizer.grad in place "
                "of torch.autograd.grad. If you scale the loss yourself, pass loss_scale=None."
            )
        verdict = batch.judge(norms, self.scaler, self.max_grad_norm)
        groups = self.groups()
        return agree(verdict, batch.scalers, groups) if groups else verdict

    def finish(self, verdict: Verdict | None) -> None:
        """End the batch."""
        batch, self.batch, self.was_zeroed = self.batch, None, False
        self.gave_gradients = self._awaits_captured_step = False
        for tracker in self.trackers:
            tracker.forget()
        if verdict is None or batch is None:
            self.history.add_idle(self.scaler.value)
            return
        batch.close(verdict)
        # A distributed checkpoint steps at a rate of 0, only to make the optimizer's state.
        if not (batch.trackers or batch.scalers or self._has_rate()):
            return
        if self.count.device != verdict.is_good.device:
            self.count = counter(self.count, verdict.is_good.device)
        self.count += verdict.is_good
        trackers, replays = [*self.trackers, *batch.trackers], self.history.replays
        if replays is not None and batch.is_captured:
            self.addresses.keep_step(self)
            replays.capture(verdict, trackers, settings_reader(self))
            return
        if replays is not None and replays.steps:
            self.addresses.take_back(self.optimizer())
        self.history.add(verdict, trackers)

    def _has_rate(self) -> bool:
        rates = (group.get("lr", 1) for group in self.param_groups())
        return any(is_on_device(rate) or rate for rate in rates)

    def _batch_without_backward(self) -> Batch:
        """Return a batch for gradients that were put in `.grad` by hand."""
        batch = Batch()
        for tracker in self.trackers:
            batch.has_unscaled_float16 |= tracker.saw_plain_backward
            for forward in tracker.take_loose():
                forward.is_taken = True
                batch.trackers[tracker] = None
                batch.changes += forward.changes
                batch.groups |= dict.fromkeys(forward.ranks.groups() if forward.ranks else ())
                if forward.was_differentiated and not self.gave_gradients:
                    batch.has_unscaled_float16 |= forward.has_float16
        return batch


def _split_batch() -> PrecisionError:
    return PrecisionError(
        f"At {user_line()}, a batch has one part in a CUDA graph and another outside it, so a bad "
        "one could not be undone. Capture the backward pass and optimizer.step() together. To "
        "drop an unfinished batch, as after a capture that failed, call optimizer.zero_grad()."
    )
