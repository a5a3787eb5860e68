"""`_loss_only` for traced code, where the graph shows all that reads a model's logits.

If only losses do, each is computed from the output layer's inputs, and the logits are dead code.
"""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from halfwise._compat import torch_dynamo, torch_tensors
from halfwise._compat.torch_compile import at_trace_time
from halfwise._core import map_tensors
from halfwise.ops import other_arguments
from halfwise.policy import Args, Kwargs
from halfwise.runtime._compile import _graph
from halfwise.runtime._compile._frame_scopes import current_trace
from halfwise.runtime._forward import Forward
from halfwise.runtime._loss_only import Pass, without_empty_fields
from halfwise.runtime._table import table_for

# As `_graph.head_loss` takes it.
Step = tuple[str, Args, Kwargs]


def call_without_logits(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
    """Do `_loss_only.run`."""
    start = _count_ops()
    output = forward.traceable()(*args, **kwargs)
    return without_empty_fields(map_tensors(_returned, output)) if _fuse_losses(start) else output


def _returned(tensor: Tensor) -> Tensor | None:
    return None if _is_dropped() else tensor


def _dropped() -> set[Node]:
    return torch_dynamo.notes().setdefault("dropped", set())


@at_trace_time
def _is_dropped() -> bool:
    return torch_dynamo.traced_nodes("tensor") in _dropped()


@at_trace_time
def _count_ops() -> int:
    return len(torch_dynamo.recorded_ops())


@at_trace_time
def _fuse_losses(start: int) -> bool:
    """Plan to fuse each output layer after the first `start` ops. Return whether there is one."""
    this, edits = Pass(torch_dynamo.traced_value("forward").module), []
    for node in torch_dynamo.recorded_ops()[start:]:
        if (family := _family(node, this)) and family.ends_in_losses():
            _dropped().update(family.logits)
            edits.append(family.fuse)
    current_trace().edits += edits
    return bool(edits)


class _Family:
    """One call of an output layer, and all that was made from its logits."""

    def __init__(self, layer: Node, operands: Args, half: torch.dtype) -> None:
        self._layer, self._operands, self._half = layer, operands, half
        # For each node, the nodes that lead to it from the layer, and their steps.
        self.logits: dict[Node, dict[Node, Step]] = {layer: {}}
        self._losses: dict[Node, dict[Node, Step]] = {}

    def ends_in_losses(self) -> bool:
        """Tell whether there is a loss, and nothing else reads the logits or writes to them."""
        waiting = [self._layer]
        for node in waiting:
            for user in filter(_reads_values, node.users):
                if not (step := _step(user, node)):
                    return False
                path = self.logits[node] | {user: step}
                if not self._can_follow(path, _examples(user)):
                    return False
                if step[0] == "cross_entropy":
                    self._losses[user] = path
                else:
                    self.logits[user] = path
                    waiting.append(user)
        return bool(self._losses)

    def _can_follow(self, path: dict[Node, Step], expected: Any) -> bool:
        (input, weight, bias), steps = _examples(self._operands), _examples([*path.values()])
        with torch_dynamo.on_examples():
            rows, factor = input.to(self._half), weight.to(self._half)
            result = _graph.head_loss(steps, rows, weight, bias, factor)
        if not isinstance(result, Tensor):
            return result is not None
        # Part of the path may have run with gradients off, and the fused loss would not.
        has_gradient = {t.requires_grad for t in (result, expected, _examples(self._layer))}
        return result.dtype == expected.dtype and len(has_gradient) == 1

    def fuse(self) -> None:
        """Rewrite the graph. Each step gets copies, which later writes cannot reach."""
        graph, (input, weight, bias) = self._layer.graph, self._operands

        def copied(place: Node, node: Node) -> Node:
            if not isinstance(_examples(node), Tensor):
                return node
            with graph.inserting_before(place):
                return graph.call_method("clone", (node,))

        with graph.inserting_before(self._layer):
            rows = graph.call_method("to", (input, self._half), {"copy": True})
            factor = graph.call_method("to", (weight, self._half))
        operands = rows, weight, bias and copied(self._layer, bias), factor
        for loss, path in self._losses.items():
            steps = [map_arg(step, functools.partial(copied, at)) for at, step in path.items()]
            loss.target, loss.args = _graph.head_loss, (tuple(steps), *operands)
        for node in reversed(self.logits):
            for each in *itertools.filterfalse(_reads_values, node.users), node:
                if not each.users:  # The model may have kept some logits.
                    graph.erase_node(each)


def _family(node: Node, this: Pass) -> _Family | None:
    """Do `_loss_only.deferring`."""
    if not (found := _graph.call_in(node)):
        return None
    (op, scope, flags), args, kwargs = found
    if op.func is not F.linear or kwargs or not table_for(scope).defers_logits:
        return None
    operands = (*args, None)[:3]
    tensors = _examples(operands)
    half = {device: dtype for device, is_on, dtype in flags[0] if is_on}.get(tensors[0].device.type)
    if half and torch_tensors.is_compiled(*tensors) and this.takes(*tensors):
        return _Family(node, operands, half)
    return None


def _examples(value: Any) -> Any:
    return map_arg(value, lambda node: node.meta.get("example_value"))


def _reads_values(node: Node) -> bool:
    if node.target is getattr:
        return isinstance(_examples(node), Tensor)
    return node.target not in ("size", "numel")


def _step(node: Node, logits: Node) -> Step | None:
    """Return the step that a node takes from the logits, if it is one of PyTorch's functions."""
    func, args, kwargs = torch_dynamo.as_op(node.op, node.target), node.args, node.kwargs
    if found := _graph.call_in(node):
        func, args, kwargs = found[0].op.func, found[1], found[2]
    name, others = getattr(func, "__name__", ""), other_arguments(logits, func, args)
    method = getattr(Tensor, name, None)
    is_stock = func is F.cross_entropy or (method and func in (method, getattr(torch, name, None)))
    if others is None or not is_stock:
        return None
    return name, map_arg(others, _constant), map_arg(kwargs, _constant)


def _constant(node: Node) -> Any:
    """Return a float in place of its node, unless it comes from a tensor."""
    value = _examples(node)
    is_known = isinstance(value, torch.SymFloat) and value.node.has_hint()
    return _graph.fixed(value) if is_known else node
