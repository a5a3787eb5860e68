"""The private or version-dependent parts of PyTorch's modules."""

import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from halfwise._compat._lookup import private

NormBase = private("torch.nn.modules.batchnorm._NormBase", needed_by="a policy")
# The method that runs a module's hooks and its `forward`.
CALL_METHOD = "_call_impl"
run_with_hooks = private(f"torch.nn.Module.{CALL_METHOD}")
MODULE_CALL = private(f"torch.nn.Module.{CALL_METHOD}.__code__", needed_by="a policy")


def running_modules() -> list[nn.Module]:
    """Return the modules that this thread is inside, innermost first."""
    modules = []
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is MODULE_CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return modules


def has_forward_pre_hooks(module: nn.Module) -> bool:
    """Tell whether anything runs before the module's `forward`, or once did under a policy."""
    return bool(module._forward_pre_hooks) or CALL_METHOD in vars(module)


def has_forward_hooks(module: nn.Module) -> bool:
    """Tell whether a hook is given the module's result."""
    return bool(module._forward_hooks)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that are given the module's result, with those that all modules have."""
    shared = private("torch.nn.modules.module._global_forward_hooks", {})
    return [*module._forward_hooks.values(), *shared.values()]


def call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    """Return what calling the module runs: its hooks and its `forward`."""
    return types.MethodType(type(module)._call_impl, module)


def modules_in(root: nn.Module) -> list[nn.Module]:
    """Return what `root.modules()` gives, in another order and several times faster."""
    found: dict[Any, None] = {None: None, root: None}
    level: Any = [root]
    while level:
        level = {m: None for parent in level for m in parent._modules.values() if m not in found}
        found |= level
    return [*found][1:]


class ModuleTree:
    """The modules under a root, which it does not hold, and a quick check that they still are."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = modules_in(root)[1:]
        self._children: list[Any] = [module._modules for module in (root, *self._modules)]
        self._found = self._listed()
        self._buffers = [module._buffers for module in self._modules]
        foreign = (m for m in self._modules if not type(m).__module__.startswith("torch."))
        self._foreign = [*foreign]
        self._parameters = [module._parameters for module in self._foreign]

    def is_current(self, root: nn.Module) -> bool:
        return root._modules is self._children[0] and self._listed() == self._found

    def with_state(self) -> list[nn.Module]:
        """Return those that have buffers, or that are not PyTorch's own and have parameters."""
        found = [*itertools.compress(self._modules, self._buffers)]
        others = itertools.compress(self._foreign, self._parameters)
        return found + [module for module in others if not module._buffers]

    def _listed(self) -> list[int]:
        return [*map(id, itertools.chain.from_iterable(map(_values, self._children)))]


_values = operator.methodcaller("values")


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the dict in which a module keeps its children."""
    return module._modules


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its own buffers."""
    return module._buffers


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the dict in which a module keeps its own parameters."""
    return module._parameters


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """Return the dicts of hooks that run before a module's call, and around its loading."""
    names = "_forward_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
    return [vars(module).get(name, {}) for name in names]
