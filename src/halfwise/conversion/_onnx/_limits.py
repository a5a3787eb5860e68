"""Refusing a model that nests too deep, or that inlining would make too large.

The counts take time in proportion to the file, whatever it would grow to.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

import onnx

from halfwise.conversion._onnx import _blobs, _inline

MAX_NODES = 5_000_000
# A call counts as a node, since it costs as much even if its function is empty.
MAX_INLINED_NODES = 1_000_000
MAX_FUNCTION_DEPTH = 100
# Protocol buffers nest 100 deep. A subgraph takes three of those, and a value's type up to nine.
MAX_NESTING = 30
TOO_DEEP = f"it nests too deep. Subgraphs may be nested {MAX_NESTING} deep."


def check_nesting(model: onnx.ModelProto) -> None:
    for top in _blobs.tops(model):
        for _ in _levels(top):
            pass


def check_expansion(model: onnx.ModelProto) -> None:
    """Refuse functions that call themselves, or that would grow too large when inlined."""
    own = sum(len(graph.node) for graph in _blobs.graphs(model.graph))
    cost = _Costs(model).of(model.graph, 0) if model.functions else _Cost(nodes=own)
    if cost.nodes - own > MAX_INLINED_NODES:
        raise ValueError(
            f"inlining its functions would take over {MAX_INLINED_NODES:,} nodes and calls."
        )
    if cost.nodes > MAX_NODES:
        raise ValueError(f"with its functions inlined it has over {MAX_NODES:,} nodes.")
    if cost.size > _blobs.MAX_GROWTH_BYTES:
        raise ValueError(
            f"inlining its functions would copy over {_blobs.MAX_GROWTH_BYTES >> 20} MiB of "
            "attributes, names and metadata."
        )


def _levels(graph: Any, level: int = 0) -> Iterator[tuple[Any, int]]:
    """Yield a graph or function and the graphs in it, each with how deep it is."""
    if level > MAX_NESTING:
        raise ValueError(TOO_DEEP)
    yield graph, level
    for attribute in _blobs.attributes(graph):
        for inner in _blobs.bodies(attribute):
            yield from _levels(inner, level + 1)


@dataclasses.dataclass
class _Cost:
    """The most that a body can come to, with the calls in it inlined."""

    nodes: int = 0
    size: int = 0  # bytes that inlining writes
    nesting: int = 0  # of subgraphs
    depth: int = 0  # of calls
    # How often each value is named and each attribute is referred to. The caller supplies some.
    values: Counter[str] = dataclasses.field(default_factory=Counter)
    attributes: Counter[str] = dataclasses.field(default_factory=Counter)


class _Costs:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = _inline.functions(model)
        self._known: dict[_inline.Key, _Cost] = {}

    def of(self, body: Any, depth: int) -> _Cost:
        cost = _Cost()
        for graph, level in _levels(body):
            cost.nesting = max(cost.nesting, level)
            cost.values.update(_inline.names_in(graph) if depth else ())
            for node in graph.node:
                cost.nodes += 1
                cost.attributes.update(a.ref_attr_name for a in node.attribute if a.ref_attr_name)
                if _inline.callee(node) in self._functions:
                    self._add_call(cost, node, level, depth + 1)
        cost.size += sum(len(name) * count for name, count in cost.values.items())
        return cost

    def _add_call(self, cost: _Cost, node: onnx.NodeProto, level: int, depth: int) -> None:
        function = self._functions[_inline.callee(node)]
        inner = self._of_function(_inline.callee(node), depth)
        _refuse_graphs(function, node.attribute)
        cost.nodes += inner.nodes
        cost.size += inner.size + inner.nodes * sum(p.ByteSize() for p in node.metadata_props)
        cost.depth = max(cost.depth, inner.depth + 1)
        cost.nesting = max(cost.nesting, level + inner.nesting)
        if cost.nesting > MAX_NESTING:
            raise ValueError(f"with its functions inlined, {TOO_DEEP}")
        for formals, actuals in (function.input, node.input), (function.output, node.output):
            for formal, actual in zip(formals, actuals, strict=False):
                cost.values[actual] += inner.values[formal]
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                cost.attributes[attribute.ref_attr_name] += inner.attributes[attribute.name]
            else:
                cost.size += inner.attributes[attribute.name] * attribute.ByteSize()

    def _of_function(self, key: _inline.Key, depth: int) -> _Cost:
        if key not in self._known and depth <= MAX_FUNCTION_DEPTH:
            function = self._functions[key]
            _refuse_graphs(function, function.attribute_proto)
            cost = self._known[key] = self.of(function, depth)
            cost.nodes += len(_inline.passed_through(function))
            defaults = (cost.attributes[a.name] * a.ByteSize() for a in function.attribute_proto)
            cost.size += function.ByteSize() + sum(defaults)
        if key not in self._known or depth + self._known[key].depth > MAX_FUNCTION_DEPTH:
            raise ValueError(
                f"its functions call themselves, or nest over {MAX_FUNCTION_DEPTH} deep."
            )
        return self._known[key]


def _refuse_graphs(function: onnx.FunctionProto, attributes: Any) -> None:
    if any(map(_blobs.bodies, attributes)):
        raise ValueError(
            f"the function {function.name!r} takes a graph as an attribute, and cannot be inlined."
        )
