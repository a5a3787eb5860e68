"""Master weights in an optimizer's state. In 0.1.0, the model's state had only their halves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn, optim

from halfwise._compat import torch_optim

# Where a process group was running, each weight's entry in the state had its master too.
_IN_ENTRY = "halfwise_master"


@contextlib.contextmanager
def loading_masters(
    optimizer: optim.Optimizer,
    state: dict[str, Any],
    ours: dict[str, Any] | None,
    chores: dict[Any, Callable[[], object]],
    module_of: Callable[[Tensor], nn.Module | None],
) -> Iterator[dict[str, Any]]:
    """Yield the state for the optimizer to load. Afterwards, give the weights their masters."""
    listed = (ours or {}).get("masters", {})
    entries = state.get("state", {})
    if not listed and not any(isinstance(e, dict) and _IN_ENTRY in e for e in entries.values()):
        yield state
        return
    # In the entries, masters follow their weights through a hook that reorders them.
    entries = {**entries, **{k: {**entries.get(k, {}), _IN_ENTRY: v} for k, v in listed.items()}}
    masters: dict[Tensor, Tensor] = {}

    def take(_: object, state: dict[str, Any]) -> dict[str, Any]:
        keys = [key for group in state["param_groups"] for key in group["params"]]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for position, (key, weight) in enumerate(zip(keys, weights, strict=False)):
            if (master := state["state"].get(key, {}).get(_IN_ENTRY)) is not None:
                _check_shape(master, weight, position)
                masters[weight] = master
        rest = {
            k: {n: v for n, v in e.items() if n != _IN_ENTRY} for k, e in state["state"].items()
        }
        return {**state, "state": {key: entry for key, entry in rest.items() if entry}}

    state = {**state, "state": entries}
    if torch_optim.has_load_hooks(optimizer):
        with optimizer.register_load_state_dict_pre_hook(take):
            yield state
    else:
        yield take(optimizer, state)
    # A stock optimizer carries the entries along as it trains on, so those may be stale.
    for weight, master in masters.items():
        if listed:
            weight.copy_(master)
        restorer = _Restorer(weight, master)
        restorer()
        if (module := module_of(weight)) is not None:
            chores.pop(id(weight), lambda: None)()
            chores[id(weight)] = module.register_load_state_dict_post_hook(restorer).remove


class IdleHook:
    """What a copy of a model gets for a `_Restorer`: the copy is not waiting to be loaded."""

    __module__ = "halfwise.pickled"

    def __call__(self, *_: object) -> None:
        return None


class _Restorer:
    """Puts a master's digits back if the model's half weights are loaded after the optimizer."""

    def __init__(self, weight: Tensor, master: Tensor) -> None:
        self._weight, self._master = weight, master

    def __reduce__(self) -> tuple[Any, ...]:
        return IdleHook, ()

    @torch.no_grad()
    def __call__(self, *_: object) -> None:
        weight = self._weight
        if weight.shape != self._master.shape:
            return
        master = self._master.to(weight.device)
        # Large bfloat16 weights rounded ties away from zero.
        away = ((master.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)
        if any(
            torch.equal(weight.float(), r.float()) for r in (master.half(), master.bfloat16(), away)
        ):
            weight.copy_(master)


def _check_shape(master: Tensor, weight: Tensor, position: int) -> None:
    if master.shape != weight.shape:
        raise ValueError(
            f"The saved master of parameter {position} has shape {tuple(master.shape)}, but in "
            f"this optimizer it is {tuple(weight.shape)}. Build the optimizer as it was when you "
            "saved it."
        )
