"""Running a closure again, at a lower loss scale, until its gradients fit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwise._torch_distributed import is_fsdp, is_running, local, saved_partial_sums
from halfwise.runtime._mode import outside_policy
from halfwise.training._agreement import least
from halfwise.training._batch import Norms
from halfwise.training._guard import Guard


def evaluate(closure: Callable[[], Any], guard: Guard) -> Any:
    """Return the closure's loss. A try that overflowed leaves no trace but the lower scale."""
    scaler = guard.scaler
    if not scaler.is_dynamic:
        with torch.enable_grad():
            return closure()
    earlier: dict[Tensor, Tensor | None] = {}

    def keep(leaf: Tensor) -> None:
        # Only a closure that adds to earlier micro-batches has anything to copy.
        if leaf not in earlier:
            earlier[leaf] = None if leaf.grad is None else leaf.grad.detach().clone()

    scale_before = scaler.value, scaler.good_steps
    restorers = [_saved_generators(guard)]
    for tracker in guard.trackers() if is_running() else ():
        restorers += map(saved_partial_sums, filter(is_fsdp, tracker.model.modules()))
    while True:
        guard.on_leaf = keep
        try:
            with torch.enable_grad():
                loss = closure()
        finally:
            guard.on_leaf = None
        with outside_policy(), torch.no_grad():
            if not _overflowed(guard) or not _all_finite(earlier, guard):
                return loss
            if not scaler.lower():
                # No scale mends this batch, and the next one should not pay for it.
                scaler.value, scaler.good_steps = scale_before
                assert guard.batch is not None
                guard.batch.spare_scale()
                return loss
            for leaf, grad in earlier.items():
                leaf.grad = None if grad is None else grad.clone()
            assert guard.batch is not None
            guard.batch.restart()
            for restore in restorers:
                restore()


def _overflowed(guard: Guard) -> bool:
    norms = Norms.of(guard.weights())
    if norms is None or guard.batch is None:
        return False
    verdict = guard.judge(norms)
    return bool(verdict.loss_is_finite & ~verdict.is_good)


def _all_finite(grads: dict[Tensor, Tensor | None], guard: Guard) -> bool:
    found = [local(grad) for grad in grads.values() if grad is not None]
    are_finite = all(grad.to_dense().isfinite().all() for grad in found)
    if groups := guard.groups():
        return bool(least(guard.scaler.value.new_tensor(are_finite), groups))
    return are_finite


def _saved_generators(guard: Guard) -> Callable[[], None]:
    """Return a function that rewinds the random streams, so that dropout repeats too."""
    host = torch.get_rng_state()
    devices = {w.device for w in guard.weights() if not (w.is_cpu or w.is_meta)}
    states = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def restore() -> None:
        torch.set_rng_state(host)
        for device, state in states.items():
            torch.get_device_module(device).set_rng_state(state, device)

    return restore
