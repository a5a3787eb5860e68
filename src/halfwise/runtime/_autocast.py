"""`hw.autocast`."""

import functools
import threading
from collections.abc import Callable
from typing import Any, cast, final

import torch
from torch.compiler import is_dynamo_compiling

from halfwise._compat.torch_compile import Function, at_trace_time, never_a_frame, traced_local
from halfwise._core import warn
from halfwise.policy import Policy, PolicyLike, as_policy
from halfwise.runtime import _traced
from halfwise.runtime._frame_scopes import current_trace
from halfwise.runtime._mode import current_scope, entered
from halfwise.runtime._scope import Rules, Scope


@final
class autocast:
    """Run a block or a function under a precision policy. It nests, and is per thread.

    Backward may run inside or outside the block. `torch.autocast(..., enabled=False)` makes an
    island in it, where no input is narrowed.

    Args:
        policy: a `Policy`, a dtype or a dtype's name.
        enabled: if false, the block is such an island, on every device and for prepared models too.

    Example:
        >>> with hw.autocast("bfloat16"):
        ...     loss = F.cross_entropy(model(x), y)
    """

    __module__ = "halfwise"

    @never_a_frame
    def __init__(self, policy: PolicyLike = "bfloat16", enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(
                f"enabled must be True or False, not {enabled!r}. Unlike torch.autocast, this "
                'takes no device: hw.autocast("bfloat16").'
            )
        self._given, self.enabled = policy, enabled
        if not is_dynamo_compiling():
            self.policy = as_policy(policy)
            self._threads: threading.local | None = threading.local()
        else:
            self._threads = None

    def _chosen(self) -> PolicyLike:
        return self._given if self._threads is None else self.policy

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return autocast, (self._chosen(), self.enabled)

    def __call__(self, function: Function) -> Function:
        """Return `function`, running under the policy."""

        @functools.wraps(function)
        def under_policy(*args: Any, **kwargs: Any) -> Any:
            # Dynamo can enter only a context that it has seen being made.
            with autocast(self._chosen(), self.enabled) if is_dynamo_compiling() else self:
                return function(*args, **kwargs)

        return cast(Function, under_policy)

    @never_a_frame
    def __enter__(self) -> "autocast":
        if is_dynamo_compiling():
            if self.enabled:
                _trace_begin(self._chosen())
            else:
                _begin_island()
            _traced.enter()
            return self
        if self._threads is None:  # It was made in traced code.
            self.policy, self._threads = as_policy(self._given), threading.local()
        outer = current_scope()
        _traced.expect_compilation(is_in_scope=outer is not None)
        scope = _scope_for(self.policy, outer) if self.enabled else _island_in(outer)
        block = entered(scope, self.policy.dtype if self.enabled else torch.float32)
        block.__enter__()
        vars(self._threads).setdefault("blocks", []).append((block, scope.rules))
        return self

    @never_a_frame
    def __exit__(self, *exception: Any) -> None:
        if is_dynamo_compiling():
            if self.enabled:
                _finish()
            _traced.leave()
            return
        block, rules = vars(self._threads)["blocks"].pop()
        block.__exit__(*exception)
        if exception[0] is None:
            _traced.expect_compilation(is_in_scope=True)
            if self.enabled and self.policy.modules:
                _complain(rules)


def _scope_for(policy: Policy, outer: Scope | None) -> Scope:
    scope = Scope(Rules(policy), policy.strict)
    if outer and outer.owner:
        # A block inside a prepared model's forward also governs the modules that it calls.
        return scope._replace(owner=outer.owner, path=outer.path)
    return scope


def _island_in(outer: Scope | None) -> Scope:
    """An island is a half policy's scope with autocast off. A prepared model keeps to one."""
    is_half = outer is not None and outer.rules.policy.dtype != torch.float32
    return outer if outer and is_half else _scope_for(Policy(), outer)


def _complain(rules: Rules) -> None:
    for complaint in rules.complaints():
        warn(complaint)


def _trace_begin(given: PolicyLike) -> None:
    if not isinstance(given, Policy):
        _begin_named(given)
    elif not _begin_given():  # The traced code made this policy, so only its fields are known.
        tables = dict(given.ops), dict(given.modules)
        _begin_made(given.dtype, given.accumulate, given.strict, given.outputs, *tables)


def _begin(policy: Policy) -> None:
    _traced.begin(_scope_for(policy, current_trace().scope), policy.dtype)


@at_trace_time
def _begin_island() -> None:
    _traced.begin(_island_in(current_trace().scope), torch.float32)


@at_trace_time
def _begin_named(name: PolicyLike) -> None:
    current_trace().guard_default_accumulator()
    _begin(as_policy(name))


@at_trace_time
def _begin_given() -> bool:
    if policy := traced_local("given", "an equal halfwise.Policy"):
        _begin(policy)
    return policy is not None


@at_trace_time
def _begin_made(
    dtype: Any, accumulate: str, strict: bool, outputs: str, ops: Any, modules: Any
) -> None:
    tables = {"ops": ops, "modules": modules}
    _begin(Policy(dtype, accumulate=accumulate, strict=strict, outputs=outputs, **tables))


@at_trace_time
def _finish() -> None:
    scope = current_trace().scope
    if scope and scope.rules.policy.modules:
        _complain(scope.rules)
