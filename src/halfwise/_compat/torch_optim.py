"""The private or version-dependent parts of PyTorch's optimizers and schedulers."""

import collections
import sys
from collections.abc import Callable
from typing import Any

import torch

# A scheduler wraps an optimizer's `step`, unless that has this attribute.
SCHEDULERS_MARK = "_wrapped_by_lr_sched"
_SCHEDULERS = torch.optim.lr_scheduler.__file__
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_STATE_HOOKS = tuple(
    f"_optimizer_{event}_{when}_hooks"
    for event in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
)


def share_optimizer_hooks(inner: torch.optim.Optimizer, outer: torch.optim.Optimizer) -> None:
    """Give a wrapper its optimizer's hooks. One that skipped `Optimizer.__init__` has none yet."""
    for name in (*_STEP_HOOKS, *_STATE_HOOKS):
        vars(outer)[name] = vars(inner).setdefault(name, collections.OrderedDict())


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether any hook runs around this optimizer's steps, its own or a global one."""
    module: Any = sys.modules["torch.optim.optimizer"]
    hooks = [module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks]
    return any(hooks) or any(getattr(optimizer, name, None) for name in _STEP_HOOKS)


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether a hook may rearrange a state before the optimizer loads it."""
    return bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))


def with_step_hooks(step: Callable[..., Any], optimizer: torch.optim.Optimizer) -> Any:
    """Return a function that runs `step(optimizer, ...)` between the optimizer's step hooks."""
    has_places = all(hasattr(optimizer, name) for name in _STEP_HOOKS)
    return torch.optim.Optimizer.profile_hook_step(step) if has_places else step


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """Return the `step` of the optimizer's class, without its hooks."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def patched_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any] | None:
    """Return the `step` that was set on this one optimizer, unless only a scheduler did so."""
    step = vars(optimizer).get("step")
    is_schedulers = getattr(getattr(step, "__code__", None), "co_filename", "") == _SCHEDULERS
    inner = getattr(step, "__wrapped__", None)
    return None if is_schedulers and inner is type(optimizer).step else step


def leave_unscaling_to_scaler(optimizer: torch.optim.Optimizer) -> None:
    """Keep a `GradScaler` from handing a fused optimizer gradients that are still scaled."""
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        vars(optimizer)["_step_supports_amp_scaling"] = False


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell schedulers that this optimizer has stepped, so that they do not warn about order."""
    vars(optimizer)["_opt_called"] = True
