"""The format of a prepared optimizer's `state_dict`: the stock one, and a `"halfwise"` entry."""

from typing import Any

import torch
from torch import Tensor

from halfwise import _torch_distributed
from halfwise._errors import warn
from halfwise.ops._floats import HALVES
from halfwise.training import _weights
from halfwise.training._stand_ins import per_element_state, swapped
from halfwise.training._stepper import Stepper

VERSION = 1
_KEY = "halfwise"
_FIELDS = ("masters", "scale", "good_steps", "steps", "hopeless_steps")
_PREFIX, _MASTER = "halfwise_", "halfwise_master"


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
    state = {**stepper.optimizer.state_dict(), _KEY: ours}
    return _spread(state, stepper.guard.weights()) if _torch_distributed.is_running() else state


def _spread(state: dict[str, Any], weights: list[Tensor]) -> dict[str, Any]:
    """Repeat our entry inside the stock ones: `torch.distributed.checkpoint` keeps only those."""
    ours, entries = state[_KEY], dict(state["state"])
    # If any trained weight has an entry, loading demands one for each.
    for position, weight in enumerate(weights):
        if weight.requires_grad:
            entries[position] = dict(entries.get(position, {}))
            if position in ours["masters"]:
                entries[position][_MASTER] = ours["masters"][position]
    figures = {_PREFIX + key: value for key, value in ours.items() if key != "masters"}
    groups = [{**group, **figures} for group in state["param_groups"]]
    return {**state, "state": entries, "param_groups": groups}


def _collect(state: dict[str, Any]) -> dict[str, Any]:
    """Undo `_spread`. The parameters may have been given names in place of their positions."""
    groups = state.get("param_groups")
    if not groups or _PREFIX + "version" not in groups[0]:
        return state

    def stock(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entry.items() if not str(key).startswith(_PREFIX)}

    ours = {k.removeprefix(_PREFIX): v for k, v in groups[0].items() if k.startswith(_PREFIX)}
    found = [state["state"].get(name, {}) for group in groups for name in group["params"]]
    ours["masters"] = {i: entry[_MASTER] for i, entry in enumerate(found) if _MASTER in entry}
    entries = {name: rest for name, entry in state["state"].items() if (rest := stock(entry))}
    return {_KEY: ours, **state, "state": entries, "param_groups": [*map(stock, groups)]}


def load(stepper: Stepper, state: dict[str, Any]) -> None:
    """Load what `save` returned, or the state of the same optimizer from before `prepare`."""
    stepper.log.wait()
    optimizer, weights = stepper.optimizer, stepper.guard.weights()
    state = _collect(state)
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
    stepper.mark_started()
    if ours is None:
        # Only a distributed checkpoint gives parameters names in place of positions.
        is_named = any(isinstance(p, str) for g in state["param_groups"] for p in g["params"])
        if is_named and (halves or stepper.guard.scaler.is_dynamic):
            warn(
                "This checkpoint has no master weights, loss scale or step count, so the run will "
                "not continue exactly. To keep them, turn flatten_optimizer_state_dict off."
            )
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
