"""The format of a prepared optimizer's `state_dict`: the stock one, and a `"halfwise"` entry."""

from typing import Any

import torch
from torch import optim

from halfwise._migrations._masters import loading_masters
from halfwise.training._owners import module_of
from halfwise.training._step import Stepper
from halfwise.training._stochastic import Widened

VERSION = 1
_KEY = "halfwise"
_FIELDS = ("version", "scale", "good_steps", "steps", "hopeless_steps")
# `torch.distributed.checkpoint` keeps only the stock entries, so the first group has ours too.
_IN_GROUP = {f"{_KEY}_{field}": field for field in _FIELDS}


def reserve_keys(optimizer: optim.Optimizer) -> None:
    """A flattened checkpoint restores only the keys that the optimizer's groups already have."""
    for group in optimizer.param_groups[:1]:
        group.update(dict.fromkeys(_IN_GROUP))


def save(stepper: Stepper) -> dict[str, Any]:
    """Return plain containers, numbers and tensors, which load with `weights_only=True`."""
    stepper.history.wait()
    ours = {"version": VERSION, **stepper.scaler.state_dict()}
    ours.update(steps=int(stepper.count), hopeless_steps=stepper.history.hopeless)
    state = {**stepper.optimizer().state_dict(), _KEY: ours}
    if groups := state.get("param_groups"):
        figures = {key: ours[field] for key, field in _IN_GROUP.items()}
        state["param_groups"] = [{**groups[0], **figures}, *groups[1:]]
    return state


def load(stepper: Stepper, state: dict[str, Any]) -> None:
    """Load what `save` returned, or the state of the same optimizer from before `prepare`."""
    stepper.history.wait()
    optimizer, state = stepper.optimizer(), dict(state)
    ours = state.pop(_KEY, None)
    if groups := state.get("param_groups"):
        if ours is None and groups[0].get(f"{_KEY}_version") is not None:
            ours = {field: groups[0][key] for key, field in _IN_GROUP.items() if key in groups[0]}
        state["param_groups"] = [{k: g[k] for k in g if k not in _IN_GROUP} for g in groups]
    if ours is not None:
        _check(ours)
    # PyTorch casts loaded state to its parameter's type, which would round all of it to half.
    is_stochastic = stepper.policy.weights == "stochastic"
    widened = Widened(optimizer, stepper.weights() if is_stochastic else [])
    masters = loading_masters(optimizer, state, ours, stepper.chores, module_of)
    with widened.swapped(), masters as state:
        optimizer.load_state_dict(state)
    widened.commit(seed=None)
    reserve_keys(optimizer)
    if ours is not None:
        stepper.scaler.load_state_dict(ours)
        stepper.count = torch.tensor(ours["steps"], device="cpu")
        stepper.history.hopeless = ours["hopeless_steps"]


def _check(ours: Any) -> None:
    """Refuse a state that does not fit, before anything is changed."""
    version = ours.get("version") if isinstance(ours, dict) else None
    if version != VERSION:
        raise ValueError(
            f"This optimizer state has format version {version!r}, and this halfwise reads up to "
            f"{VERSION}. Upgrade halfwise."
        )
    if missing := [field for field in _FIELDS if field not in ours]:
        raise ValueError(f"This optimizer state is damaged: {_KEY!r} lacks {', '.join(missing)}.")
