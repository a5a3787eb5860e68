"""`hw.autocast`."""

import functools
import threading
from collections.abc import Callable
from typing import Any, cast, final

import torch
from torch.compiler import is_dynamo_compiling

from halfwise._compat.torch_compile import Function, never_a_frame
from halfwise._core import warn
from halfwise.policy import Policy, PolicyLike, as_policy
from halfwise.runtime._compiler import compiler, expect_compilation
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
            compiler().enter_block(self._chosen(), self.enabled)
            return self
        if self._threads is None:  # It was made in traced code.
            self.policy, self._threads = as_policy(self._given), threading.local()
        outer = current_scope()
        expect_compilation(is_in_scope=outer is not None)
        scope = block_scope(self.policy, outer) if self.enabled else island_in(outer)
        block = entered(scope, self.policy.dtype if self.enabled else torch.float32)
        block.__enter__()
        vars(self._threads).setdefault("blocks", []).append((block, scope.rules))
        return self

    @never_a_frame
    def __exit__(self, *exception: Any) -> None:
        if is_dynamo_compiling():
            compiler().leave_block(self.enabled)
            return
        block, rules = vars(self._threads)["blocks"].pop()
        block.__exit__(*exception)
        if exception[0] is None:
            expect_compilation(is_in_scope=True)
            if self.enabled and self.policy.modules:
                complain(rules)


def block_scope(policy: Policy, outer: Scope | None) -> Scope:
    """Return the scope of a block that is entered in `outer`."""
    scope = Scope(Rules(policy), policy.strict)
    if outer and outer.owner:
        # A block inside a prepared model's forward also governs the modules that it calls.
        return scope._replace(owner=outer.owner, path=outer.path)
    return scope


def island_in(outer: Scope | None) -> Scope:
    """An island is a half policy's scope with autocast off. A prepared model keeps to one."""
    is_half = outer is not None and outer.rules.policy.dtype != torch.float32
    return outer if outer and is_half else block_scope(Policy(), outer)


def complain(rules: Rules) -> None:
    """Warn of module patterns that matched nothing in a block."""
    for complaint in rules.complaints():
        warn(complaint)
