"""Small things that every pass over an ONNX graph needs."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir

FLOAT = ir.DataType.FLOAT
# The attributes that a `Constant` has, unless it is sparse or text.
_DENSE_NUMBERS = [["value_float"], ["value_floats"], ["value_int"], ["value_ints"]]


def bodies(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    """Yield a node's subgraphs, each with a name of its own."""
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.GRAPH:
            yield name, attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from ((f"{name}{i}", graph) for i, graph in enumerate(attribute.as_graphs()))


def graphs(graph: ir.Graph) -> list[ir.Graph]:
    """Return a graph and all inside it, outer ones first."""
    return [graph, *graph.subgraphs()]


def own_values(graph: ir.Graph) -> list[ir.Value]:
    """Return the values that one graph defines."""
    written = (value for node in graph for value in node.outputs if value.name)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *written]))


def is_op(node: ir.Node, *op_types: str) -> bool:
    return node.op_type in op_types and not node.domain


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    node.attributes[name] = ir.convenience.convert_attribute(name, value)


@functools.cache
def schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, "")
    except onnx.defs.SchemaError:
        return None


def constant_of(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the tensor of an initializer, or of a `Constant` node."""
    node = value.producer()
    if node and is_op(node, "Constant") and [*node.attributes] == ["value"]:
        # `get_const_tensor` would name the tensor, and thousands of such names swell a file.
        return node.attributes.get_tensor("value")
    is_readable = [*node.attributes] in _DENSE_NUMBERS if node else not value.is_graph_input()
    return ir.convenience.get_const_tensor(value) if is_readable else None


class Names:
    """Hands out names that no value or node in a model has."""

    def __init__(self, graph: ir.Graph) -> None:
        self._taken = {value.name for inner in graphs(graph) for value in own_values(inner)}
        self._taken |= {node.name for node in graph.all_nodes()}
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name

    def node(self, name: str, op_type: str, inputs: Sequence[ir.Value], **attrs: Any) -> ir.Node:
        """Return a new node with one output, both under one name.

        ONNX Runtime finds a weight's `Cast` among its reader's inputs by the node's name, and
        crashes if the output is called anything else.
        """
        node = ir.node(op_type, inputs, attrs, name=self.fresh(name))
        node.outputs[0].name = node.name
        return node
