"""The format of a prepared optimizer's `state_dict`: the stock one, and a `"halfwise"` entry."""

import functools
from typing import Any

import torch
from torch import optim

from halfwise._migrations.masters import loading_masters
from halfwise.training._capture import put_rates_back, rates_on_device
from halfwise.training._owners import module_of
from halfwise.training._step import Stepper
from halfwise.training._stochastic import Widened

VERSION = 1
_KEY = "halfwise"
_FIELDS = ("version", "scale", "good_steps", "steps", "hopeless_steps")
# `torch.distributed.checkpoint` keeps only the stock entries, so the first group has ours too.
_IN_GROUP = {f"{_KEY}_{field}": field for field in _FIELDS}


def keep_in_state(optimizer: optim.Optimizer, stepper: Stepper) -> None:
    """Have the optimizer's own `state_dict` and `load_state_dict` carry our figures too."""
    optimizer.register_state_dict_post_hook(functools.partial(_add_figures, stepper))
    optimizer.register_load_state_dict_post_hook(functools.partial(_take_figures, stepper))
    _reserve_keys(optimizer)


def save(stepper: Stepper) -> dict[str, Any]:
    """Return plain containers, numbers and tensors, which load with `weights_only=True`."""
    optimizer = stepper.optimizer()
    # An optimizer that overrides `state_dict` may run no hooks.
    return {**_add_figures(stepper, optimizer, optimizer.state_dict()), _KEY: _figures(stepper)}


def load(stepper: Stepper, state: dict[str, Any]) -> None:
    """Load what `save` returned, or the state of the same optimizer from before `prepare`."""
    stepper.history.wait()
    optimizer, state = stepper.optimizer(), dict(state)
    rates = rates_on_device(optimizer)
    ours = state.pop(_KEY, None)
    if groups := state.get("param_groups"):
        ours = _figures_in(groups[0]) if ours is None else ours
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
    put_rates_back(optimizer, rates)
    _restore(stepper, ours)


def _figures(stepper: Stepper) -> dict[str, Any]:
    stepper.history.wait()
    counts = {"steps": int(stepper.count), "hopeless_steps": stepper.history.hopeless}
    return {"version": VERSION, **stepper.scaler.state_dict(), **counts}


def _figures_in(group: dict[str, Any]) -> dict[str, Any] | None:
    ours = {field: group[key] for key, field in _IN_GROUP.items() if key in group}
    return None if ours.get("version") is None else ours


def _add_figures(stepper: Stepper, _: object, state: dict[str, Any]) -> dict[str, Any]:
    if not (groups := state.get("param_groups")):
        return state
    ours = _figures(stepper)
    first = {**groups[0], **{key: ours[field] for key, field in _IN_GROUP.items()}}
    return {**state, "param_groups": [first, *groups[1:]]}


def _take_figures(stepper: Stepper, optimizer: optim.Optimizer) -> None:
    if (ours := _figures_in(optimizer.param_groups[0])) is not None:
        _check(ours)
    _restore(stepper, ours)


def _restore(stepper: Stepper, ours: dict[str, Any] | None) -> None:
    stepper.history.wait()
    _reserve_keys(stepper.optimizer())
    with torch.no_grad():
        stepper.addresses.take_back(stepper.optimizer())
    if ours is not None:
        stepper.scaler.load_state_dict(ours)
        stepper.count.fill_(ours["steps"])
        stepper.history.hopeless = ours["hopeless_steps"]


def _reserve_keys(optimizer: optim.Optimizer) -> None:
    """A flattened checkpoint restores only the keys that the optimizer's groups already have."""
    for group in optimizer.param_groups[:1]:
        group.update(dict.fromkeys(_IN_GROUP))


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
