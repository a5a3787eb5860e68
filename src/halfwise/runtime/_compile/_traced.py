"""Ops and scopes as Dynamo sees them: little to trace, with each decision made at trace time."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from halfwise._compat import torch_dynamo
from halfwise._compat.torch_compile import at_trace_time, break_graph
from halfwise.ops import describe, float_tensors, warn_native
from halfwise.policy import Args, Kind, Kwargs, op_rules
from halfwise.runtime import _mode
from halfwise.runtime._cast_sites import CASTS, names_float32
from halfwise.runtime._compile import _casts, _graph
from halfwise.runtime._compile._frame_scopes import current_trace
from halfwise.runtime._compiler import expect_compilation
from halfwise.runtime._flags import current_flags, flags_for, restore_flags
from halfwise.runtime._scope import Scope
from halfwise.runtime._table import BACKWARD, TO_NUMPY

# Ops that take functions. Any other leaves the graph.
_HIGHER_ORDER = {
    "tag_activation_checkpoint": "bodies",
    "wrap_activation_checkpoint": "bodies",
    "cond": "bodies",
    "flex_attention": "plain",
}


def traced_op(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Put one op in the graph. Dynamo traces this for every call, so it does little itself."""
    treatment = _decide(func)
    if treatment == "plain":
        return func(*args, **kwargs)
    if treatment == "unflatten":  # Dynamo cannot trace the method's own Python.
        return torch.unflatten(*args, **kwargs)
    if treatment == "cast":
        result = func(*args, **kwargs)
        if names_float32(func, args, kwargs):
            _casts.note(func)
        return result
    if treatment == "bodies":
        return func(*[_with_mode(arg) if callable(arg) else arg for arg in args], **kwargs)
    if treatment == "break":
        break_graph("Under a halfwise policy, this call runs outside the graph.")
    return _graph.run(treatment, kwargs, *args)


def _with_mode(body: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the policy on inside a function that an op calls."""

    def call(*args: Any, **kwargs: Any) -> Any:
        torch_dynamo.push_mode(_TRACING)
        result = body(*args, **kwargs)
        torch_dynamo.pop_mode()
        return result

    return call


@at_trace_time
def _decide(func: Callable[..., Any]) -> str:
    """Return what `traced_op` should do, or else the key of the call that it should record."""
    see_every_op()
    treatment = _treatment(func)
    if treatment == "floats":
        tensors = [*torch_dynamo.traced_tensors("args"), *torch_dynamo.traced_tensors("kwargs")]
        treatment = "always" if float_tensors(tensors) else "plain"
    return _register(func) if treatment == "always" else treatment


def _treatment(func: Callable[..., Any]) -> str:
    op, scope = describe(func), current_trace().scope
    assert scope is not None
    if func in BACKWARD or func in TO_NUMPY:
        return "break"
    if torch_dynamo.is_taking_gradient():
        return "break"  # Its backward would be traced under torch's autocast.
    if torch_dynamo.is_higher_order(func):
        return _HIGHER_ORDER.get(func.__name__, "break")
    if func is torch.Tensor.unflatten:
        return "unflatten"
    if op.name in ("full", "full_like", "new_full", "rand"):
        return "always"
    if op.kind is not Kind.UNTOUCHED:
        return "floats"
    if func in CASTS and not scope.rules.policy.strict:
        return "cast"
    if "::" in op.name and "linear_cross_entropy" in op.name:
        return "break"  # Dynamo has read through the function whose chunked form we widen.
    is_named = "::" in op.name and op_rules(scope.rules.policy.ops, op.name)
    return "floats" if is_named or op.handler else "plain"


def _register(func: Callable[..., Any]) -> str:
    op, scope, flags = describe(func), current_trace().located(), current_flags()
    if (forward := torch_dynamo.forward_of_traced_backward()) is not None:
        # As in eager code: types were checked in forward, and an island there holds here too.
        scope = scope._replace(strict=False)
        flags = _graph.closing_island(forward) or flags
    if op.kind is Kind.PRODUCT and _casts.keeps_float32(op, scope):
        flags = flags_for(torch.float32, flags)
    return _graph.register(op, scope, flags)


class _Tracing(TorchFunctionMode):
    """Stands for the runtime's mode in traced code that the real one does not reach."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return traced_op(func, args, kwargs or {})


_TRACING = _Tracing()


def on_compilation() -> None:
    """Have a frame that is called under a policy keep it from its first op."""
    if _mode.current_scope() is not None:
        torch_dynamo.reroute_unseen_ops(_route)


def see_every_op() -> None:
    """At trace time, inside a scope, do the same if `on_compilation` was not called."""
    if torch_dynamo.reroute_unseen_ops(_route):
        # The compiler was imported or reset after the scope was entered.
        expect_compilation(is_in_scope=True)
        torch_dynamo.start_again_if_begun()


def _route(func: Callable[..., Any], modes: list[Any]) -> tuple[Callable[..., Any], str] | None:
    is_under_policy = _TRACING in modes or _mode.mode_among(modes)
    if is_under_policy and ((op := describe(func)).kind is not Kind.UNTOUCHED or op.handler):
        return _graph.run, _register(func)
    return None


def begin(scope: Scope, dtype: torch.dtype | None, keeps_islands: bool = False) -> None:
    """At trace time, make `scope` current, with torch's autocast set for `dtype` unless `None`."""
    trace, before = current_trace(), current_flags()
    if trace.scope is None:
        torch_dynamo.reroute_unseen_ops(_route)
    else:
        see_every_op()
    trace.scopes.append(scope)
    trace.flags.append(None if dtype is None else before)
    if dtype is None:
        return
    trace.accumulators.add(scope.rules.policy.accumulate)
    if scope.rules.policy.accumulate == "native":
        warn_native()

    def undo() -> None:
        if any(flags is before for flags in trace.flags):  # Tracing stopped inside the block.
            restore_flags(before)

    torch_dynamo.after_tracing(undo)
    restore_flags(flags_for(dtype, before, keeps_islands))
    # The graph needs torch's autocast too, for the ops that no rule covers.
    states = [state for state in current_flags()[0] if _is_in_use(state[0])]
    trace.closers.append([torch_dynamo.record_autocast(*state) for state in states])


def _is_in_use(device: str) -> bool:
    """`torch.autocast` would warn of a device that is missing, and start one that is idle."""
    return bool(getattr(torch.get_device_module(device), "is_initialized", lambda: True)())


def enter() -> None:
    """Follow `begin`, in traced code."""
    if _is_outermost():
        torch_dynamo.push_mode(_TRACING)


def leave() -> None:
    """End the innermost scope, in traced code."""
    if _is_outermost():
        torch_dynamo.pop_mode()
    _end()


@at_trace_time
def _is_outermost() -> bool:
    return current_trace().scopes[-2] is None


@at_trace_time
def _end() -> None:
    trace = current_trace()
    trace.scopes.pop()
    if before := trace.flags.pop():
        restore_flags(before)
        for close in reversed(trace.closers.pop()):
            close()


class block:
    """Holds the scope that was just begun.

    Dynamo cannot break the graph inside a context like this one, and runs the frame that holds it
    eagerly instead. The real mode is then in force, and what that frame calls is compiled under it.
    """

    def __enter__(self) -> None:
        enter()

    def __exit__(self, *exception: Any) -> None:
        leave()
