"""Finding a decoder's cache of keys and values.

One call's cache is the next call's input, so both ends must have one type. It is also the largest
thing that a call moves, so no cast of it belongs in the graph.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from halfwise.conversion._graph import (
    INPUT,
    OUTPUT,
    TIED_ROLES,
    Graph,
    Node,
    Value,
    readers,
    upstream,
)
from halfwise.policy import Trait

# Not `past` alone: a forecaster's `past_values` are its data.
_NAME = re.compile(r"cache|past_?k|(?<![a-z])(present|kv)", re.IGNORECASE)


class Cache(NamedTuple):
    tensors: int
    nodes: list[Node]  # its inputs and outputs, and the nodes between or next to them
    attention: list[Node]


def find(graph: Graph, static: set[Value]) -> Cache | None:
    """A cache is two of: extended and handed back, read by attention, and named as one."""
    finder = _Finder(graph, static)
    ends = [n for n in graph.nodes if n.op in (INPUT, OUTPUT) and n.tied_values()]
    ends = [node for node in ends if node.tied_values()[0].castable]
    if not any(map(finder.is_layer, graph.nodes)):
        return None
    sources = [node for node in ends if node.op == INPUT]
    found = {node: path for node in sources if (path := finder.extended(node))}
    is_decoder = bool(found)
    for node in sources:  # An encoder's keys and values are only read.
        if node not in found and finder.is_only_attended(node.outputs[0]):
            path = finder.returned(node)
            if not node.is_state and (_is_named(node) or (path and is_decoder)):
                found[node] = [node, *readers(node.outputs[0]), *path]
    # The first step may have no cache to take. But a recurrent state's two ends stay alike.
    if all(node in found for node in sources if _is_named(node)):
        taken = {node for path in found.values() for node in path}
        for node in ends:
            if node.op == OUTPUT and node not in taken and _is_named(node) and not node.is_state:
                (value,) = node.sources()
                if value.writer and value.writer.is_real and finder.attention(_origins(value)):
                    found[node] = [value.writer, node]
    starts = (value for node in found for value in node.outputs or _origins(node.sources()[0]))
    nodes = {node: None for path in found.values() for node in path}
    return Cache(len(found), list(nodes), finder.attention(starts)) if found else None


def _is_named(end: Node) -> bool:
    return any(map(_NAME.search, (end.name, *end.aliases)))


def _origins(value: Value) -> list[Value]:
    """Return a value, and what it is a rearrangement of."""
    nodes = upstream([value], lambda node: node.moves)
    return [value, *(each for node in nodes for each in node.sources() if each.kind == "float32")]


def _moves(node: Node) -> bool:
    return node.moves


def _copies(starts: Iterable[Value], passes: Callable[[Node], bool] = _moves) -> set[Value]:
    """Return the values that hold these ones' numbers."""
    found = set(stack := list(starts))
    while stack:
        for port in stack.pop().ports:
            node, fresh = port.node, list[Value]()
            if node.op in Trait.ATTENTION and port is not node.ports[0]:
                fresh = node.outputs[1:3]  # ONNX's op extends the cache itself.
            elif passes(node):
                fresh = node.outputs
            fresh = [v for v in fresh if port.role in TIED_ROLES and v.tied and v not in found]
            found.update(fresh)
            stack += fresh
    return found


class _Finder:
    def __init__(self, graph: Graph, static: set[Value]) -> None:
        self._updates, self._static = graph.updates, static

    def is_layer(self, node: Node) -> bool:
        weights = (value for value in node.sources() if value in self._static)
        is_plain = node.is_product and node.op not in Trait.ATTENTION
        return is_plain and any(value.kind == "float32" for value in weights)

    def returned(self, source: Node) -> list[Node]:
        """Return the nodes that carry an input to an output of its own rank, with that output."""
        copies, own = _copies(source.outputs), self._updates.get(source)
        rank = len(source.outputs[0].shape or ())
        sinks = [
            node
            for value in copies
            for node in readers(value)
            if node.op == OUTPUT and (node is own or not node.is_state)
            if not (rank and value.shape) or len(value.shape) == rank
        ]
        if own and own not in sinks:
            return []
        ends = (value for node in sinks for value in node.sources())
        return [*sinks, *upstream(ends, lambda node: not copies.isdisjoint(node.outputs))]

    def extended(self, source: Node) -> list[Node]:
        """Return the same, if the input is a cache to which this call adds."""
        path, copies = self.returned(source), _copies(source.outputs)
        joins = [node for node in path if node.is_real and set(self._variables(node)) - copies]
        if not joins or _is_named(source):
            return path if joins else []
        is_fused = any(node.op in Trait.ATTENTION for node in joins)
        is_read = is_fused or self.attention(value for node in joins for value in node.outputs)
        return path if is_read and self.is_only_attended(source.outputs[0]) else []

    def attention(self, starts: Iterable[Value]) -> list[Node]:
        """Return the products of these values with others that are not weights."""
        copies = _copies(starts, self._passes_on)
        nodes = {node: None for value in copies for node in readers(value)}
        return [
            node
            for node in nodes
            if node.is_product and not node.blocked and not self.is_layer(node)
            if not copies.issuperset(self._variables(node)) or node.op in Trait.ATTENTION
        ]

    def is_only_attended(self, value: Value) -> bool:
        attention = self.attention([value])
        nodes = (node for each in _copies([value], self._passes_on) for node in readers(each))
        others = (n for n in nodes if n not in attention and n.op != OUTPUT)
        return bool(attention) and all(map(self._passes_on, others))

    def _variables(self, node: Node) -> list[Value]:
        return [v for v in node.sources() if v.kind == "float32" and v not in self._static]

    def _passes_on(self, node: Node) -> bool:
        """Attention that is spelled out may scale its keys first."""
        is_scaling = node.op in ("mul", "div") and any(v.size == 1 for v in node.sources())
        return node.moves or is_scaling or (node.op in ("mul", "div") and bool(node.literals))
