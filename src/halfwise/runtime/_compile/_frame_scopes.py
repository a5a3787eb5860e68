"""The scopes of the frame that Dynamo is tracing. This runs for real, and is not itself traced."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from halfwise._compat import torch_dispatch, torch_dynamo, torch_modules
from halfwise.policy import accumulator
from halfwise.runtime._compile._backend import Entry, compile_graph
from halfwise.runtime._flags import Flags
from halfwise.runtime._mode import current_scope, mode_among
from halfwise.runtime._scope import Rules, Scope


class Trace:
    """Follows the scope through one frame, and ties its graph to the scope it was called in."""

    def __init__(self) -> None:
        mode = mode_among(torch_dynamo.modes_outside())
        self.scopes: list[Scope | None] = [mode.scope if mode else None]
        # For each scope but the first, the autocast state that it replaced, if any.
        self.flags: list[Flags | None] = []
        # For each of those that did, what closes its autocast blocks in the graph.
        self.closers: list[list[Callable[[], Any]]] = []
        self.entries: list[Entry] = []
        # The `accumulate` of each policy that the frame enters.
        self.accumulators: set[str | None] = set()
        # Changes to make to the finished graph.
        self.edits: list[Callable[[], None]] = []
        # The rules of the prepared models that have been met.
        self.models: set[Rules] = set()
        self._is_in_block: bool | None = None
        self._callers: list[nn.Module] | None = None
        self._accumulator: str | None = None
        if mode:
            expected = _essence(mode.scope)
            torch_dynamo.add_guard(
                lambda: (now := current_scope()) is not None and _essence(now) == expected,
                f"called under halfwise.{mode.scope.rules.policy!r}, in the same module rule",
            )
        findings = self.entries, self.accumulators, self.edits
        torch_dynamo.wrap_backend(functools.partial(compile_graph, *findings))

    @property
    def scope(self) -> Scope | None:
        return self.scopes[-1]

    def guard_default_accumulator(self) -> None:
        """Tie the graph to the present value of `HALFWISE_ACCUMULATE`."""
        if self._accumulator is None:
            self._accumulator = default = accumulator(None)
            torch_dynamo.add_guard(lambda: accumulator(None) == default, f"sums in {default}")

    def guard_autocast_depth(self) -> None:
        """Tie the graph to whether it is called inside a `torch.autocast` block, even one off."""
        if self._is_in_block is None:
            self._is_in_block = was = (
                torch_dispatch.autocast_depth() > torch_dynamo.open_autocasts()
            )
            torch_dynamo.add_guard(
                lambda: (torch_dispatch.autocast_depth() > 0) == was,
                "called in the same autocast block",
            )

    def located(self) -> Scope:
        """Return the scope, with the rule of the module that is being traced."""
        scope = self.scope
        assert scope is not None
        if scope.owner is not None or not scope.rules.needs_modules:
            return scope
        if self._callers is None:
            self._callers = torch_modules.running_modules()
            callers = _weak(self._callers)
            torch_dynamo.add_guard(
                lambda: _weak(torch_modules.running_modules()) == callers,
                "called from the same modules",
            )
        found = scope.located([*torch_dynamo.traced_modules(), *self._callers])
        # With an owner, it will not look for its module again when the graph is run.
        return found._replace(owner=found.rules, root=None)


def current_trace() -> Trace:
    """Return the state of the frame that is being traced."""
    notes = torch_dynamo.notes()
    if "trace" not in notes:
        notes["trace"] = Trace()
    return notes["trace"]


def _essence(scope: Scope) -> tuple[Any, ...]:
    """Return what a graph depends on. That is no model or block, but only the policies of those."""
    policy, owner = scope.rules.policy, scope.owner
    is_located = owner is None and scope.rules.needs_modules
    place = (scope.path, _weak([scope.root])) if is_located else None
    ownership = owner and owner.policy, owner is scope.rules
    return policy, scope.strict, scope.rule, scope.accumulate, ownership, place


def _weak(modules: Iterable[nn.Module | None]) -> list[Any]:
    """A guard must not keep a model alive."""
    return [weakref.ref(module) for module in modules if module is not None]
