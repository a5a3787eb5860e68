"""`hw.autocast`."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, final

from halfwise._errors import warn
from halfwise.policy._policy import PolicyLike, as_policy
from halfwise.runtime._eager import eager
from halfwise.runtime._mode import current_scope, entered
from halfwise.runtime._scope import Rules, Scope


@final
class autocast(contextlib.ContextDecorator):
    """Run a block or a function under a precision policy. It nests, and is per thread.

    Backward may run inside or outside the block. `torch.autocast(..., enabled=False)` makes an
    island in it, where no input is narrowed.

    Example:
        >>> with hw.autocast("bfloat16"):
        ...     loss = F.cross_entropy(model(x), y)
    """

    __module__ = "halfwise"

    def __init__(self, policy: PolicyLike = "bfloat16") -> None:
        self.policy = as_policy(policy)
        self._threads = threading.local()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return autocast, (self.policy,)

    @eager
    def __enter__(self) -> "autocast":
        rules = Rules(self.policy)
        scope = Scope(rules, self.policy.strict)
        if (outer := current_scope()) and outer.owner:
            # A block inside a prepared model's forward also governs the modules that it calls.
            scope = scope._replace(owner=outer.owner, path=outer.path)
        block = entered(scope, self.policy.dtype)
        block.__enter__()
        vars(self._threads).setdefault("blocks", []).append((block, rules))
        return self

    @eager
    def __exit__(self, *exception: Any) -> None:
        block, rules = self._threads.blocks.pop()
        block.__exit__(*exception)
        if self.policy.modules and exception[0] is None:
            for complaint in rules.complaints():
                warn(complaint)
