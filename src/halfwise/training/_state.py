"""The format of a prepared optimizer's `state_dict`: the stock one, and a `"halfwise"` entry."""

from typing import Any

import torch
from torch import Tensor

from halfwise.ops._floats import HALVES
from halfwise.training import _weights
from halfwise.training._stand_ins import per_element_state, swapped
from halfwise.training._stepper import Stepper

VERSION = 1
_KEY = "halfwise"
_FIELDS = ("masters", "scale", "good_steps", "steps", "hopeless_steps")


def save(stepper: Stepper) -> dict[str, Any]:
    """Return plain containers, numbers and tensors, which load with `weights_only=True`."""
    stepper.log.wait()
    masters = {
        position: master.read()
        for position, weight in enumerate(stepper.guard.weights())
        if (master := _weights.master_of(weight)) is not None
    }
    ours = {"version": VERSION, "masters": masters, **stepper.guard.scaler.state_dict()}
    ours.update(steps=int(stepper.count), hopeless_steps=stepper.log.hopeless)
    return {**stepper.optimizer.state_dict(), _KEY: ours}


def load(stepper: Stepper, state: dict[str, Any]) -> None:
    """Load what `save` returned, or the state of the same optimizer from before `prepare`."""
    stepper.log.wait()
    optimizer, weights = stepper.optimizer, stepper.guard.weights()
    ours = state.get(_KEY)
    if ours is not None:
        _check(ours, weights)
    # PyTorch casts loaded state to its parameter's type, which would round it to half.
    halves = [weight for weight in weights if weight.dtype in HALVES]
    with swapped(optimizer, {w: w.new_empty(0, dtype=torch.float32) for w in halves}):
        optimizer.load_state_dict({key: value for key, value in state.items() if key != _KEY})
    for weight in halves:
        entries = optimizer.state.get(weight)
        if entries and stepper.master_of(weight) is None:
            for key in per_element_state(entries, weight):
                entries[key] = entries[key].to(weight.dtype)
    for tracker in stepper.guard.trackers():
        tracker.forget()
    if ours is None:
        return
    for position, value in ours["masters"].items():
        weight = weights[position]
        master = stepper.master_of(weight)
        if master is None:
            weight.copy_(value)
        else:
            master.write(torch.empty_like(weight, dtype=torch.float32).copy_(value))
    stepper.guard.scaler.load_state_dict(ours)
    stepper.count = torch.tensor(ours["steps"], device="cpu")
    stepper.log.hopeless = ours["hopeless_steps"]


def _check(ours: Any, weights: list[Tensor]) -> None:
    """Refuse a state that does not fit, before anything is changed."""
    version = ours.get("version") if isinstance(ours, dict) else None
    if version != VERSION:
        raise ValueError(
            f"This optimizer state has format version {version!r}, and this halfwise reads up to "
            f"{VERSION}. Upgrade halfwise."
        )
    if missing := [field for field in _FIELDS if field not in ours]:
        raise ValueError(f"This optimizer state is damaged: {_KEY!r} lacks {', '.join(missing)}.")
    for position, value in ours["masters"].items():
        shape = tuple(weights[position].shape) if 0 <= position < len(weights) else "absent"
        if tuple(value.shape) != shape:
            raise ValueError(
                f"The saved master of parameter {position} has shape {tuple(value.shape)}, but in "
                f"this optimizer it is {shape}. Build the optimizer as it was when you saved it."
            )
