"""A prepared module's call in traced code. Its graph is tied to a policy, and not to a model."""

import weakref
from typing import Any

from halfwise._compat import torch_dynamo
from halfwise._compat.torch_compile import at_trace_time, is_exporting
from halfwise.policy import Args, Kwargs
from halfwise.runtime._compile import _graph, _traced
from halfwise.runtime._compile._backend import Entry
from halfwise.runtime._compile._frame_scopes import current_trace
from halfwise.runtime._compile._logits import call_without_logits
from halfwise.runtime._compiler import expect_half_weights
from halfwise.runtime._forward import (
    Forward,
    ModelRules,
    ended,
    enter_model,
    inner_scope,
    is_in_island,
    needs_graph,
    uses_float16,
)
from halfwise.runtime._mode import current_scope


def call_module(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
    """Do `Forward.__call__`."""
    rules = forward.rules
    place, widens = _place(), False
    if place == "the same scope":
        return forward.traceable()(*args, **kwargs)
    if place == "outside":
        widens = _enter(needs_graph(args))
        if not is_exporting():
            _graph.enter_model(rules.token)
    with _traced.block():
        if forward.drops_logits():
            output = call_without_logits(forward, args, kwargs)
        else:
            output = forward.traceable()(*args, **kwargs)
    return ended(output, widens, None) if widens else output


@at_trace_time
def _place() -> str:
    """Say where the module is called from. If that is inside its model, begin any new scope."""
    trace = current_trace()
    outer = trace.scope
    forward, rules = map(torch_dynamo.traced_value, ("forward", "rules"))
    # The patterns of a block inside the model's `forward` are matched against the path.
    by_path = bool(outer and outer.rules is not outer.owner and outer.rules.policy.modules)

    def essence(forward: Forward) -> tuple[Any, ...]:
        return forward.scope.rule, by_path and forward.path

    torch_dynamo.forget_identity("forward")
    torch_dynamo.guard_value("forward", essence, essence(forward), "a module with the same rule")
    if rules not in trace.models:
        trace.models.add(rules)
        is_running = trace.scopes[0] is not None and trace.scopes[0].owner is rules
        torch_dynamo.guard_value("rules", _essence, (rules.policy, is_running), "an equal policy")
    if outer is None or outer.owner is not rules:
        return "outside"
    if (scope := inner_scope(outer, forward)) == outer:
        _traced.see_every_op()
        return "the same scope"
    _traced.begin(scope, None)
    return "inside"


def _essence(rules: ModelRules) -> tuple[Any, ...]:
    scope = current_scope()
    return rules.policy, scope is not None and scope.owner is rules


@at_trace_time
def _enter(wants_gradient: bool) -> bool:
    """Do `Forward._enter`. The model is told each time that the graph runs."""
    trace, forward = current_trace(), torch_dynamo.traced_value("forward")
    outer, rules = trace.scope, forward.rules
    if rules.policy.modules:
        rules.adopt_adapters()
    trace.entries.append(Entry(weakref.ref(rules.token), wants_gradient, uses_float16(rules)))
    if rules.policy.weights == "stochastic":
        expect_half_weights()
        torch_dynamo.hide_wide_gradients()
    if outer is None:
        trace.guard_autocast_depth()
    _traced.begin(forward.scope, rules.policy.dtype, is_in_island(outer))
    return enter_model(rules, outer)
