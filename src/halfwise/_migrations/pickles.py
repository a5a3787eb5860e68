"""Pickles from 0.1.0, which name private modules and hide a master behind each half weight.

Unpickling calls the classes here in place of the old ones. Each turns itself into today's object.
"""

import sys
import types
from typing import Any

import torch
from torch import Tensor, nn

from halfwise import pickled
from halfwise._compat import torch_modules
from halfwise.ops import HALVES
from halfwise.runtime import NARROWED, forward_of
from halfwise.training import watch

_ATTRIBUTES = ("_halfwise_masters", "_halfwise_tracked", "_halfwise_lazy_hook", "_post_forward")


class _Old:
    """An object of which only the attributes matter, if anything does."""

    def __init__(self, *_: object) -> None:
        pass


class _Guard(_Old):
    def names(self) -> None:
        """The old log held this method."""


class _Buckets(_Old):
    def __init__(self, ddp: nn.Module) -> None:
        _when_loaded(ddp)


class _Master:
    def __setstate__(self, state: dict[str, Any]) -> None:
        weight: Tensor = state["weight"]
        if weight.dtype != state["_dtype"]:  # `model.float()` had ended its use.
            return
        value, stored = weight.detach().float(), state["_data"]
        if stored.shape == value.shape and not stored.is_meta:
            stored = stored.to(value.device)
            if stored.dtype == torch.int16:  # It holds the 16 bits that a bfloat16 lacks.
                rest = torch.where(value.isfinite() & (value != 0), stored, 0)
                value = (value.view(torch.int32) + rest.int()).view(torch.float32)
            else:  # Where the weight had been edited, it had the last word.
                value = torch.where(stored.to(weight.dtype) == weight, stored, value)
        weight.data = value


class _Forward:
    today: Any = pickled.Forward

    def __setstate__(self, state: dict[str, Any]) -> None:
        module, scope = state["module"], state["scope"]
        # The old stand-in for a whole call held the `custom` of the module's `forward`.
        custom = state["custom"] if self.today is pickled.Forward else None
        self.__class__ = self.today
        self.__setstate__({**state, "path": scope.path, "rule": scope.rule, "custom": custom})
        _when_loaded(module)


class _HookedCall(_Forward):
    today = pickled.HookedCall


class _LanguageLoss:
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = pickled.LanguageLoss  # type: ignore[assignment]
        pickled.LanguageLoss.__init__(self, state["model"])  # type: ignore[arg-type]


class _Stepper:
    def __setstate__(self, state: dict[str, Any]) -> None:
        guard, log = state["guard"], state["log"]
        scaler = pickled.Scaler(guard.scaler.settings, is_auto=True)
        scale = float(guard.scaler.value) if guard.scaler.is_used else None
        scaler.awaits_float16 &= state["policy"].dtype != torch.float16  # It had been turned off.
        scaler.load_state_dict({"scale": scale, "good_steps": int(guard.scaler.good_steps)})
        history = pickled.History(scaler)
        for name in ("applied", "skipped", "hopeless", "last"):
            setattr(history, name, getattr(log, name))
        self.__class__ = pickled.Stepper  # type: ignore[assignment]
        self.__setstate__(
            {**state, "history": history, "trackers": [guard.tracker, *guard.adopted]}
        )


def _tracker_of(model: nn.Module) -> Any:
    forward = forward_of(model)
    return (forward and forward.rules.watcher) or pickled.Tracker()


def _old_hook(*_: object) -> None:
    """Stands for each hook that a module had, until `_tidy` removes it."""


def _when_loaded(module: nn.Module) -> None:
    """Tidy a module once it has its attributes. Those in them are unpickled before it."""
    if "_parameters" in vars(module):
        _tidy(module)
        return

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        _tidy(module)

    vars(module)["__setstate__"] = set_state


def _tidy(module: nn.Module) -> None:
    for name in _ATTRIBUTES:
        vars(module).pop(name, None)
    for hooks in torch_modules.hooks_of(module):
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) is _old_hook]:
            del hooks[key]
    if (forward := forward_of(module)) is None:
        return
    if not forward.path and forward.rules.watcher is None:
        watch(module, pickled.Tracker())
    policy, narrowed = forward.rules.policy, []
    for name, weight in module.named_parameters(recurse=False):
        was_retyped = vars(weight).pop("_halfwise_retyped", False)
        if weight.dtype in HALVES and policy.dtype in HALVES:
            if policy.weights == "stochastic" and (was_retyped or weight.requires_grad):
                narrowed.append(name)
            elif weight.requires_grad:
                weight.data = weight.data.float()
    if narrowed:
        vars(module)[NARROWED] = tuple(narrowed)


_OLD_PATHS: dict[str, dict[str, Any]] = {
    "runtime._fusions": {"_LanguageLoss": _LanguageLoss},
    "runtime._modules": {
        "Forward": _Forward,
        "HookedCall": _HookedCall,
        "ModelRules": pickled.ModelRules,
    },
    "training._batch": {"Batch": _Old, "Norms": _Old},
    "training._buckets": {"Buckets": _Buckets},
    "training._guard": {"Guard": _Guard},
    "training._log": {"Log": _Old},
    "training._scale": {"Scaler": _Old},
    "training._stepper": {"Stepper": _Stepper},
    "training._tracker": {
        "tracker_of": _tracker_of,
        "_after_load": _old_hook,
        "_after_lazy_init": _old_hook,
    },
    "training._weights": {"Master": _Master, "_load_masters": _old_hook},
}


def provide_old_paths() -> None:
    """Let unpickling find the old names."""
    for path, names in _OLD_PATHS.items():
        module = sys.modules[f"halfwise.{path}"] = types.ModuleType(f"halfwise.{path}")
        vars(module).update(names)
