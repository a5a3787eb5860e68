"""What a compiled graph holds in place of an op under a policy.

Dynamo does not look inside `run`. The back end traces it, and so meets the same rules and the same
float32 sums as eager code does.
"""

import functools
import hashlib
import uuid
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from halfwise._compat import torch_dispatch
from halfwise._compat.torch_dynamo import kept_whole
from halfwise._core import tensors_in
from halfwise.ops import HALVES, Head, Logits, Op, float_tensors, follow
from halfwise.policy import Args, Kind, Kwargs
from halfwise.runtime._flags import Flags, current_flags, restore_flags
from halfwise.runtime._mode import run_in
from halfwise.runtime._readers import refine_traced_backward
from halfwise.runtime._scope import Rules, Scope


class Call(NamedTuple):
    op: Op
    scope: Scope
    flags: Flags


# A graph can hold only plain values, so it names these by keys. None of them refers to a model.
_KNOWN: dict[str, Call] = {}
# No other process can know what a function in a policy does.
_THIS_PROCESS = uuid.uuid4().hex


def register(op: Op, scope: Scope, flags: Flags) -> str:
    """Return the key of a call. It is the same in every process, so that graphs can be cached."""
    policy, path = scope.rules.policy, scope.path if scope.strict else ""
    settings = scope.strict, path, scope.rule, scope.accumulate, scope.owner is not None
    has_functions = any(map(callable, policy.ops.values()))
    functions = (_THIS_PROCESS, [*map(id, policy.ops.values())]) if has_functions else None
    description = repr((_full_name(op.func), policy, settings, flags, functions))
    key = f"{op.name} {hashlib.sha256(description.encode()).hexdigest()[:24]}"
    if key not in _KNOWN:
        rules = Rules(policy)
        scope = scope._replace(rules=rules, owner=scope.owner and rules, path=path, root=None)
        _KNOWN[key] = Call(op, scope, flags)
    return key


def _full_name(func: Callable[..., Any]) -> str:
    """Tell an op's spellings apart. A method's or an operator's `repr` has no address in it."""
    home = getattr(func, "__module__", None)
    is_function = isinstance(func, FunctionType | BuiltinFunctionType)
    return f"{home}.{func.__qualname__}.{func.__name__}" if is_function else repr(func)


@kept_whole
def run(key: str, kwargs: Kwargs, *args: Any) -> Any:
    """Run an op in the scope, and with the autocast state, that it was traced in.

    Under DDP, a graph is split by the weights among its calls' arguments, so `args` is spread out.
    """
    (op, scope, flags), kwargs = _KNOWN[key], dict(kwargs)
    has_options = op.kernel is not None and op.kind is not Kind.SUM  # Such as dropout's chance.
    if has_options or (op.reads_numbers and _has_half((*args, *kwargs.values()))):
        args = tuple(map(fixed, args))
        kwargs = {name: fixed(value) for name, value in kwargs.items()}
    before = current_flags()
    restore_flags(flags)
    try:
        usual = functools.partial(run_in, scope, op.func)
        result = op.in_graph(op, usual, args, kwargs) if op.in_graph else usual(args, kwargs)
    finally:
        restore_flags(before)
    if scope.rules.refines:
        refine_traced_backward(tensors_in(result))
    return result


@kept_whole
def enter_model(token: torch.Tensor) -> None:
    """Make a prepared model's token an input of the graph, which so learns whose it is."""


def head_loss(steps: Any, input: Any, weight: Any, bias: Any, factor: Any) -> Any:
    """Take an output layer through steps that end in a loss. Give `None` if it cannot follow one.

    A step is the name of a tensor method, or `cross_entropy`, with its other arguments.
    """
    result: Any = Logits(Head(input, weight, bias, factor))
    with torch_dispatch.without_autocast():
        for name, args, kwargs in steps:
            func = getattr(F if name == "cross_entropy" else torch.Tensor, name)
            result = result and follow(result, func, args, dict(kwargs))
    return result


# All that a graph may call of ours.
FUNCTIONS = run, enter_model, head_loss


def call_in(node: torch.fx.Node) -> tuple[Call, Args, Kwargs] | None:
    """Return the call that a node makes under a policy, and its arguments."""
    args: Any = node.args
    return (_KNOWN[args[0]], args[2:], args[1]) if node.target is run else None


def closing_island(graph: torch.fx.Graph) -> Flags | None:
    """Return the autocast state of a graph's last op, if autocast was off for its device."""
    for node in reversed(graph.nodes):
        result = node.meta.get("example_value")
        if node.target is run and isinstance(result, torch.Tensor):
            flags = _KNOWN[node.args[0]].flags
            is_off = any(device == result.device.type and not on for device, on, _ in flags[0])
            return flags if is_off else None
    return None


def _has_half(values: Args) -> bool:
    dtypes = {value for value in values if isinstance(value, torch.dtype)}
    return not HALVES.isdisjoint(dtypes | {tensor.dtype for tensor in float_tensors(values)})


def fixed(value: Any) -> Any:
    """Fix a symbolic float at its value, since the op's type or its kernel may depend on it."""
    return float(value) if isinstance(value, torch.SymFloat) else value
