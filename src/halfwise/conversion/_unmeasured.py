"""Finding the nodes whose values no example measured. They compute in float32."""

import math
from collections.abc import Iterator

from halfwise.conversion._graph import INPUT, OUTPUT, Graph, Node, Role, Value, downstream, upstream
from halfwise.conversion._ranges import Ranges
from halfwise.conversion._rules import Force, Pins, Rule, pinned
from halfwise.policy import Trait

REASON = "no example measured it"


def pins(graph: Graph, rules: dict[Node, Rule], ranges: Ranges | None, notes: list[str]) -> Pins:
    """Yield the nodes whose values may be of any size."""
    if ranges is None:
        # A policy that asks for half gets it, since no measurement argues against it.
        yield from pinned((node for node in graph.nodes if node.is_real), REASON, Force.DEFAULT)
        return
    unrun = [node for node in graph.nodes if _unseen(node, ranges)]
    starved, silent = _blank(graph, ranges)
    unknown = list(_of_unknown_size(unrun, ranges))
    starts = [*unknown, *starved]
    after = downstream(_floats(starts), lambda node, _: not _sets_scale(node))
    before = upstream((value for node in silent for value in node.sources()), lambda _: True)
    inside = [node for node in unrun if node.is_real]
    yield from pinned([*inside, *starts, *after, *before], REASON, Force.WILDCARD)
    if unknown and (names := _names(inside)):
        notes.append(
            f"No example runs the branch or loop with {names}, so it computes in float32, as does "
            "what follows from it. Add an example that does."
        )
    held = (*starved, *after, *before)
    costs = any(node.is_product and rules[node].rule != "float32" for node in held)
    if costs and (names := _names(starved or silent)):
        notes.append(
            f"The examples give {names} only zeros, NaN or nothing, so "
            f"{'what follows from' if starved else 'all that feeds'} it computes in float32. "
            "Add an example with real values."
        )


def _sets_scale(node: Node) -> bool:
    """Tell whether its results have the size that they had on the examples, whatever it reads."""
    return node.op in Trait.BOUNDED and node.op not in ("batch_norm", "exp")


def _unseen(node: Node, ranges: Ranges) -> bool:
    values = (v for v in node.tied_values() if v.castable and v.contents is None)
    return any(value not in ranges and value.writer for value in values)


def _floats(nodes: list[Node]) -> Iterator[Value]:
    return (v for node in nodes for v in node.outputs if v.kind not in ("integer", "bool"))


def _of_unknown_size(unrun: list[Node], ranges: Ranges) -> Iterator[Node]:
    """Leave out a branch that only passes on what was measured, as an exported squeeze does."""
    sizes = dict(ranges)
    for node in unrun:
        read = [value for value in node.sources() if value.kind not in ("integer", "bool")]
        size = max((sizes.get(value, math.inf) for value in read), default=math.inf)
        is_known = node.moves and size < math.inf
        if is_known and all(size <= ranges.get(value, size) for value in node.outputs):
            sizes.update(dict.fromkeys(node.outputs, size))
        else:
            yield node


def _blank(graph: Graph, ranges: Ranges) -> tuple[list[Node], list[Node]]:
    """Return the products, and the outputs, that depend on the inputs but got nothing from them."""

    def reached(inputs: list[Value], through: set[Value]) -> set[Value]:
        found, stack = set(inputs), list(inputs)
        while stack:
            ports = [port for port in stack.pop().ports if port.role is not Role.SHAPE]
            fresh = {v for p in ports for v in p.node.outputs if v in through and v not in found}
            found |= fresh
            stack += fresh
        return found

    inputs = [value for node in graph.nodes if node.op == INPUT for value in node.outputs]
    filled = {value for value in graph.values if ranges.get(value) != 0}
    if len(filled) == len(graph.values):
        return [], []
    # A weight of zeros, as a new adapter has, gives zeros on any input.
    zeros = (v for v in graph.values if v.contents and not v.contents.largest)
    off = {port.node for value in zeros for port in value.ports if port.role is Role.FACTOR}
    given = reached(inputs, {value for value in graph.values if value.writer not in off})
    blank = given - reached([value for value in inputs if value in filled], filled)

    def is_starved(node: Node) -> bool:
        factors = [p.value for p in node.ports if p.role is Role.FACTOR] or node.sources()[:1]
        return node not in off and not blank.isdisjoint([*factors, *node.outputs[:1]])

    starved = [node for node in graph.nodes if node.is_product and is_starved(node)]
    empty = given - filled
    silent = [n for n in graph.nodes if n.op == OUTPUT and not empty.isdisjoint(n.sources())]
    return starved, silent


def _names(nodes: list[Node]) -> str:
    more = f" and {len(nodes) - 3:,} more" if len(nodes) > 3 else ""
    return ", ".join(node.name for node in nodes[:3]) + more
