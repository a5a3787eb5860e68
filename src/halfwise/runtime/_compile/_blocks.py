"""`hw.autocast` in traced code."""

from typing import Any

import torch

from halfwise._compat import torch_dynamo
from halfwise._compat.torch_compile import at_trace_time
from halfwise.policy import Policy, PolicyLike, as_policy
from halfwise.runtime._autocast import block_scope, complain, island_in
from halfwise.runtime._compile import _traced
from halfwise.runtime._compile._frame_scopes import current_trace


def enter_block(given: PolicyLike, enabled: bool) -> None:
    """Do `autocast.__enter__`."""
    if not enabled:
        _begin_island()
    elif not isinstance(given, Policy):
        _begin_named(given)
    elif not _begin_given():  # The traced code made this policy, so only its fields are known.
        tables = dict(given.ops), dict(given.modules)
        words = given.accumulate, given.outputs, given.products
        _begin_made(given.dtype, given.strict, *words, *tables)
    _traced.enter()


def leave_block(enabled: bool) -> None:
    """Do `autocast.__exit__`."""
    if enabled:
        _finish()
    _traced.leave()


def _begin(policy: Policy) -> None:
    _traced.begin(block_scope(policy, current_trace().scope), policy.dtype)


@at_trace_time
def _begin_island() -> None:
    _traced.begin(island_in(current_trace().scope), torch.float32)


@at_trace_time
def _begin_named(name: PolicyLike) -> None:
    current_trace().guard_default_accumulator()
    _begin(as_policy(name))


@at_trace_time
def _begin_given() -> bool:
    if policy := torch_dynamo.traced_value("given"):
        torch_dynamo.guard_value("given", lambda given: given, policy, "an equal halfwise.Policy")
        _begin(policy)
    return policy is not None


@at_trace_time
def _begin_made(
    dtype: Any, strict: bool, accumulate: str, outputs: str, products: str, ops: Any, modules: Any
) -> None:
    others = {"outputs": outputs, "products": products, "ops": ops, "modules": modules}
    _begin(Policy(dtype, accumulate=accumulate, strict=strict, **others))


@at_trace_time
def _finish() -> None:
    scope = current_trace().scope
    if scope and scope.rules.policy.modules:
        complain(scope.rules)
