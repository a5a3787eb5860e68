"""Where code is running: under which policy, and in which module."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from halfwise._compat import torch_compile, torch_modules
from halfwise.policy import ModulePatterns, Policy, unmatched_modules
from halfwise.runtime import _peft
from halfwise.runtime._output_layers import output_paths
from halfwise.runtime._readers import is_refined

# Stands as the rule of an output layer that `modules` does not name. `Policy.outputs` decides.
OUTPUT_LAYER = "output layer"
# The same for one that is never wide. All that it does is to keep the layer out of 8 bits.
HALF_OUTPUT_LAYER = "half output layer"
OUTPUT_RULES = (OUTPUT_LAYER, HALF_OUTPUT_LAYER)


class Rules:
    """A policy, with its patterns matched once for each module."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.keeps_copies = policy.weights == "master"
        self.refines = is_refined(policy)
        # For each weight that a half op has read: 0 if one pass read it twice.
        self.read_once: dict[int, int] = {}
        # Whether it matters which module is running.
        self.needs_modules = bool(policy.modules) or policy.products != "half"
        self.any_rows = False  # See `Settings`.
        self.tables: dict[Any, Any] = {}
        self._modules: dict[str, str | None] = {}
        self._paths: dict[int, tuple[nn.Module, dict[int, str]]] = {}
        self._roots: dict[int, nn.Module] = {}
        self._matches: dict[int, int] = {}
        self._outputs: dict[int, frozenset[str]] = {}
        # Set when a model runs that was prepared with these patterns, which checked them.
        self.is_checked = False

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Policy]]:
        return Rules, (self.policy,)

    def for_module(self, path: str) -> str | None:
        """Return the rule that `modules` gives this path, if any."""
        if path not in self._modules:
            spellings = _spellings(path)[:: -1 if self._names_wrappers else 1]
            self._modules[path] = next(filter(None, map(self._patterns.rule, spellings)), None)
        return self._modules[path]

    @functools.cached_property
    def _patterns(self) -> ModulePatterns:
        return ModulePatterns(self.policy.modules)

    @functools.cached_property
    def _names_wrappers(self) -> bool:
        return any(len(_spellings(p)) > 1 for p in self.policy.modules)

    def paths_in(self, root: nn.Module) -> dict[int, str]:
        """Return the path of each module in `root`, by its id."""
        if id(root) not in self._paths:
            self._paths[id(root)] = root, {id(m): path for path, m in root.named_modules()}
        return self._paths[id(root)][1]

    def outputs_in(self, root: nn.Module) -> frozenset[str]:
        """Return the paths of the output layers in a root that `paths_in` holds."""
        if id(root) not in self._outputs:
            self._outputs[id(root)] = output_paths(root)
        return self._outputs[id(root)]

    def root_for(self, outermost: nn.Module) -> nn.Module:
        """Return the module that paths start from.

        A method such as `generate` calls parts of its model, and not the model. If the patterns
        suit that model better than the part, they are about the model.
        """
        if id(outermost) in self._roots:
            return self._roots[id(outermost)]
        if self._matched(outermost) == len(self.policy.modules) or not self.policy.modules:
            return outermost
        owners = [m for m in _method_owners() if id(outermost) in self.paths_in(m)]
        root = max([outermost, *owners], key=self._matched)
        if root is not outermost:
            self._roots[id(outermost)] = root
        return root

    def _matched(self, root: nn.Module) -> int:
        if id(root) not in self._matches:
            paths = set(self.paths_in(root).values())
            found = self._patterns.matched(paths) | (paths & self.policy.modules.keys())
            self._matches[id(root)] = len(found)
        return self._matches[id(root)]

    def complaints(self) -> list[str]:
        """Describe the module patterns that match nothing in the models seen, and forget those."""
        seen, self._paths, self._roots, self._matches = self._paths, {}, {}, {}
        self._outputs = {}
        if self.is_checked:
            return []
        paths = [path for _, by_id in seen.values() for path in by_id.values()]
        return unmatched(self.policy, paths) if paths else []


def unmatched(policy: Policy, paths: Iterable[str]) -> list[str]:
    """Describe the policy's module patterns that match none of these paths."""
    spellings = (p for path in paths for p in _spellings(path))
    return unmatched_modules(policy.modules, dict.fromkeys(spellings))


def _spellings(path: str) -> list[str]:
    """`torch.compile` and PEFT lengthen a module's path. Return its forms, the shortest first."""
    uncompiled = torch_compile.without_wrappers(path)
    return [*dict.fromkeys([_peft.without_wrappers(uncompiled), uncompiled, path])]


def _method_owners() -> Iterator[nn.Module]:
    """Yield the modules that have a method running on this thread."""
    frame: FrameType | None = sys._getframe()
    while frame:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            yield owner
        frame = frame.f_back


class Scope(NamedTuple):
    rules: Rules
    strict: bool
    # Inside a prepared model: its rules, which identify it. Its modules keep the rule true, and
    # the path too if those rules ask for it.
    owner: Rules | None = None
    path: str = ""
    rule: str | None = None
    # The outermost module, when it is no longer on the call stack: in a recomputation.
    root: nn.Module | None = None
    # Set by a call of `hw.functional` that overrides the policy's accumulator.
    accumulate: str | None = None

    def located(self, running: list[nn.Module] | None = None) -> "Scope":
        """Return this scope with the path and rule of the module that is running.

        A model that was not prepared does not announce its modules. Reading them off the call
        stack costs a few microseconds an op, but needs no process-wide hooks.
        """
        if self.owner is not None:
            return self
        running = torch_modules.running_modules() if running is None else running
        while running and torch_compile.is_wrapper(running[-1]):
            running = running[:-1]  # Paths are those of the model inside.
        root = self.rules.root_for(running[-1]) if self.root is None and running else self.root
        if root is None:
            return self
        paths = self.rules.paths_in(root)
        path = next((paths[id(m)] for m in running if id(m) in paths), self.path)
        rule = self.rules.for_module(path) or (None if self.rule in OUTPUT_RULES else self.rule)
        if (
            not rule
            and self.rules.policy.products != "half"
            and path in self.rules.outputs_in(root)
        ):
            rule = HALF_OUTPUT_LAYER
        return self._replace(root=root, path=path, rule=rule)
