"""What a compiled graph holds in place of an op under a policy.

Dynamo does not look inside `run`. The back end traces it, and so meets the same rules and the same
float32 sums as eager code does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from halfwise._compat import torch_compile
from halfwise.ops import HALVES, Op, float_tensors
from halfwise.policy import Args, Kwargs
from halfwise.runtime._flags import Flags, current_flags, restore_flags


class TracedCall(NamedTuple):
    op: Op
    run: Callable[[Args, Kwargs], Any]
    flags: Flags


# A graph can hold only plain values, so it names these by number.
_KNOWN: dict[int, TracedCall] = {}


def register(call: TracedCall) -> int:
    """Return the number by which a graph knows a call."""
    torch_compile.keep_whole(run)
    _KNOWN[id(call)] = call
    return id(call)


def run(number: int, kwargs: Kwargs, *args: Any) -> Any:
    """Run an op in the scope, and with the autocast state, that it was traced in.

    Under DDP, a graph is split by the weights among its calls' arguments, so `args` is spread out.
    """
    call, kwargs = _KNOWN[number], dict(kwargs)
    if call.op.reads_numbers and _has_half((*args, *kwargs.values())):
        args = tuple(map(_fixed, args))
        kwargs = {key: _fixed(value) for key, value in kwargs.items()}
    before = current_flags()
    restore_flags(call.flags)
    try:
        return call.run(args, kwargs)
    finally:
        restore_flags(before)


def call_in(node: torch.fx.Node) -> tuple[Op, Args] | None:
    """Return the op that a node runs under a policy, and its arguments."""
    number: Any = node.args[0] if node.target is run else None
    return None if number is None else (_KNOWN[number].op, node.args[2:])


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


def _fixed(value: Any) -> Any:
    """Fix a symbolic float at its value, since the op's type may depend on it."""
    return float(value) if isinstance(value, torch.SymFloat) else value
