"""One optimizer step: judge the gradients, then update or skip."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim

from halfwise import _torch, kernels
from halfwise._errors import warn
from halfwise._torch_distributed import is_running, is_sharded
from halfwise.ops._floats import HALVES
from halfwise.policy import Policy
from halfwise.runtime._mode import in_current_scope, outside_policy
from halfwise.training import _weights
from halfwise.training._batch import Batch, Norms, Verdict
from halfwise.training._fused import can_fuse, fused_step
from halfwise.training._guard import Guard
from halfwise.training._log import Log
from halfwise.training._retry import evaluate
from halfwise.training._scale import LossScale
from halfwise.training._stand_ins import StandIns, swapped
from halfwise.training._weights import Master


class _BadEvaluation(Exception):
    """Stops an optimizer that is in the middle of calling its closure."""


class Stepper:
    """The state and logic behind a prepared optimizer's `step`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        policy: Policy,
        max_grad_norm: float | None,
        scale: LossScale,
    ) -> None:
        self.optimizer, self.policy, self.max_grad_norm = optimizer, policy, max_grad_norm
        self.guard = Guard(model, optimizer, scale)
        self.log = Log(scale, self.guard.names)
        # Steps applied, counted on the device. It seeds stochastic rounding.
        self.count = torch.tensor(0, device="cpu")
        self._own_masters: list[Master] = []
        self._has_warned = False

    def continue_from(self, earlier: "Stepper") -> None:
        """Take over the run of the same optimizer under its earlier settings."""
        earlier.log.wait()
        self.guard.scaler.load_state_dict(earlier.guard.scaler.state_dict())
        self.log.applied, self.log.skipped = earlier.log.applied, earlier.log.skipped
        self.count, self._own_masters = earlier.count, earlier._own_masters

    def master_of(self, weight: Tensor) -> Master | None:
        """Return a half weight's master, which is made now if `prepare` never saw the weight."""
        if weight.dtype not in HALVES:
            return None
        if self.policy.weights == "stochastic" and weight.dtype == torch.bfloat16:
            return None
        master = _weights.master_of(weight)
        if master is None:
            master = Master(weight, weight.detach().float())
            self._own_masters.append(master)
        return master

    def mark_started(self) -> None:
        """Give plain SGD some state: distributed checkpoints step an optimizer that has none."""
        optimizer = self.optimizer
        if not optimizer.state and type(optimizer) is optim.SGD and is_running():
            if any(group["momentum"] for group in optimizer.param_groups):
                return
            optimizer.state.update((w, {}) for w in self.guard.weights() if w.requires_grad)

    def step(self, closure: Callable[[], Any] | None) -> Any:
        self.log.before_step()
        if closure is not None and _drives_closure(self.optimizer):
            return self._step_through(in_current_scope(lambda: evaluate(closure, self.guard)))
        loss = None if closure is None else evaluate(closure, self.guard)
        with outside_policy(), torch.no_grad():
            verdict = self._judge()
            if verdict is not None:
                self._update(verdict)
            self._finish(verdict)
        return loss

    def _judge(self) -> Verdict | None:
        guard = self.guard
        norms = Norms.of(guard.weights())
        if norms is None:
            return None
        if guard.batch is None:
            guard.batch = Batch()
            if guard.scaler.is_used and guard.tracker.has_batch and not self._has_warned:
                self._has_warned = True
                warn(
                    "These gradients were not made by optimizer.backward(loss), so the loss was "
                    "not scaled and small float16 gradients are lost. Call that instead of "
                    "loss.backward(), or pass loss_scale=None."
                )
        return guard.judge(norms)

    def _update(self, verdict: Verdict) -> None:
        weights = verdict.evidence[-1].weights
        if _known(verdict.is_good) is False:
            return
        clip = self._clip(verdict)
        # A float32 policy promises the bits of stock PyTorch.
        if self.policy.dtype in HALVES and can_fuse(self.optimizer, weights):
            factor = verdict.is_good.float() if clip is None else clip
            seed = self.count.to(factor.device)
            fused_step(self.optimizer, kernels.Gate(verdict.is_good, factor, seed), self.master_of)
        elif verdict.is_good.is_cpu or verdict.is_good:  # Other optimizers need the host to know.
            stand_ins = StandIns(self.optimizer, weights, self.master_of)
            stand_ins.lend_gradients(clip)
            try:
                with swapped(self.optimizer, stand_ins.copies):
                    _torch.step_without_hooks(self.optimizer)
            finally:
                stand_ins.return_gradients()
            self._commit(stand_ins)

    def _step_through(self, closure: Callable[[], Any]) -> Any:
        """Step an optimizer that calls the closure itself, perhaps many times, as L-BFGS does."""
        optimizer = self.optimizer
        evaluations: list[tuple[Any, Verdict | None]] = []

        def checked() -> Any:
            with swapped(optimizer, {copy: weight for weight, copy in stand_ins.copies.items()}):
                with torch.no_grad():
                    stand_ins.return_gradients()
                    stand_ins.show()
                loss = closure()
                with torch.no_grad():
                    verdict = self._judge()
                    evaluations.append((loss, verdict))
                    if verdict is not None and not verdict.is_good:
                        raise _BadEvaluation
                    stand_ins.lend_gradients(None if verdict is None else self._clip(verdict))
            return loss

        with outside_policy(), torch.no_grad():
            weights = [weight for weight in self.guard.weights() if weight.requires_grad]
            rewind = _saved(optimizer, weights, self.master_of)
            stand_ins = StandIns(optimizer, weights, self.master_of)
            stand_ins.lend_gradients(None)
            try:
                with swapped(optimizer, stand_ins.copies):
                    loss = _torch.step_without_hooks(optimizer, checked)
                self._commit(stand_ins)
            except _BadEvaluation:
                rewind()
                loss = evaluations[0][0]
            finally:
                stand_ins.return_gradients()
            self._finish(evaluations[-1][1] if evaluations else None)
        return loss

    def _commit(self, stand_ins: StandIns) -> None:
        streams = {weight: position for position, weight in enumerate(self.guard.weights())}
        stand_ins.commit(self.count, streams)

    def _clip(self, verdict: Verdict) -> Tensor | None:
        """Return the factor that `clip_grad_norm_` would put on every gradient."""
        if self.max_grad_norm is None:
            return None
        norm = verdict.grad_norm
        grads: list[Any] = [weight.grad for weight in verdict.evidence[-1].weights]
        is_stock = self.policy.dtype == torch.float32
        if is_stock and not any(grad.is_sparse or is_sharded(grad) for grad in grads):
            norm = nn.utils.get_total_norm(grads)  # the same bits as stock
            return (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        return (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0).float()

    def _finish(self, verdict: Verdict | None) -> None:
        guard = self.guard
        batch, guard.batch, guard.was_zeroed = guard.batch, None, False
        if verdict is None or batch is None:
            self.log.add_idle(guard.scaler.value)
            return
        trackers = guard.trackers() + ([] if batch.is_closed else batch.trackers)
        for tracker in dict.fromkeys(trackers):
            tracker.settle(_known(verdict.is_good), by=self)
        batch.close(verdict, guard.scaler)
        self.count = self.count.to(verdict.is_good.device) + verdict.is_good
        self.mark_started()
        self.log.add(verdict)


def _known(flag: Tensor) -> Tensor | bool:
    """Return a flag as a bool where that costs no wait: in host memory."""
    return bool(flag.tolist()) if flag.is_cpu else flag


def _drives_closure(optimizer: optim.Optimizer) -> bool:
    """PyTorch's optimizers call a closure once, first thing, apart from L-BFGS. Others may not."""
    is_stock = type(optimizer).step.__module__.startswith("torch.optim.")
    return isinstance(optimizer, optim.LBFGS) or not is_stock


def _saved(
    optimizer: optim.Optimizer, weights: list[Tensor], master_of: Callable[[Tensor], Master | None]
) -> Callable[[], None]:
    """Return a function that puts weights and optimizer state back as they are now."""

    def copied(value: Any) -> Any:
        # The tensors in L-BFGS's history lists are never changed, so they can be shared.
        with contextlib.suppress(AttributeError):
            return value.clone() if isinstance(value, Tensor) else value.copy()
        return value

    masters = [master_of(weight) for weight in weights]
    values = [w.clone() if m is None else m.read() for w, m in zip(weights, masters, strict=True)]
    state = {w: {k: copied(v) for k, v in s.items()} for w, s in optimizer.state.items()}

    def rewind() -> None:
        for weight, master, value in zip(weights, masters, values, strict=True):
            (weight.copy_ if master is None else master.write)(value)
        optimizer.state.clear()
        optimizer.state.update(state)

    return rewind
