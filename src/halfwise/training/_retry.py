"""Running a closure again, at a lower loss scale, until its gradients fit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwise._compat.torch_distributed import is_fsdp, is_running, saved_partial_sums
from halfwise._core import refuse_capture, saved_random_state
from halfwise.runtime import outside_policy
from halfwise.training._agreement import least
from halfwise.training._verdict import Norms


def evaluate(closure: Callable[[], Any], stepper: Any) -> Any:
    """Return the closure's loss. A try that overflowed leaves no trace but the lower scale."""
    scaler = stepper.scaler
    if not scaler.is_dynamic:
        with torch.enable_grad():
            return closure()
    refuse_capture(
        "a closure is repeated when it overflows, which the host has to see",
        "Call the closure yourself, and then step() without it.",
    )
    earlier: dict[Tensor, Tensor | None] = {}

    def keep(leaf: Tensor) -> None:
        # Only a closure that adds to earlier micro-batches has anything to copy.
        if leaf not in earlier:
            earlier[leaf] = None if leaf.grad is None else leaf.grad.detach().clone()

    scale_before = scaler.now(), scaler.good_steps.clone()
    changes_before = {stepper.batch: len(stepper.batch.changes)} if stepper.batch else {}
    # Rewinding the generators makes dropout repeat too.
    restorers = [saved_random_state({w.device for w in stepper.weights()}, torch_only=True)]
    for model in (tracker.model() for tracker in stepper.trackers) if is_running() else ():
        restorers += map(saved_partial_sums, filter(is_fsdp, model.modules() if model else ()))
    while True:
        try:
            stepper.keep_gradient = keep
            with torch.enable_grad():
                loss = closure()
        finally:
            stepper.keep_gradient = None
        with outside_policy(), torch.no_grad():
            if not _overflowed(stepper) or not _all_finite(earlier, stepper):
                return loss
            batch = stepper.batch
            if not scaler.lower():
                # No scale mends this batch, and the next one should not pay for it.
                scaler.set(*scale_before)
                batch.moves_scale = False
                return loss
            for leaf, grad in earlier.items():
                leaf.grad = None if grad is None else grad.clone()
            batch.restart(changes_before.get(batch, 0))
            for restore in restorers:
                restore()


def _overflowed(stepper: Any) -> bool:
    verdict = stepper.batch and stepper.judge()
    return bool(verdict and verdict.loss_is_finite & ~verdict.is_good)


def _all_finite(grads: dict[Tensor, Tensor | None], stepper: Any) -> bool:
    found = [grad for grad in grads.values() if grad is not None]
    are_finite = not found or bool(Norms.of_gradients(found, found).are_finite())
    return bool(least(stepper.scaler.value.new_tensor(are_finite), stepper.groups()))
