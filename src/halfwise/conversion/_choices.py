"""Discrete choices. The least error can change one, so all that feeds it stays exact.

Examples cannot show that a choice is safe: they may hold no value near its boundary.
"""

from collections.abc import Iterable

from halfwise.conversion._graph import BOUNDARY, Graph, Node, Role, Value, downstream, upstream
from halfwise.conversion._piecewise import floats, makes_no_jump, variables
from halfwise.conversion._routers import routers
from halfwise.conversion._rules import Force, Pins, Rule, pinned
from halfwise.policy import Trait


def pins(graph: Graph, rules: dict[Node, Rule], static: set[Value], notes: list[str]) -> Pins:
    """Yield each choice, and the nodes that feed it. A policy may waive a choice by naming it."""

    def is_waived(node: Node, force: Force) -> bool:
        return rules[node].rule != "float32" and rules[node].force >= force

    every = {node for node in graph.nodes if _chooses(node)}
    gates = {
        gate: own
        for gate, own in routers(graph, static, every).items()
        if all(rules[node][:2] != ("float32", Force.NAMED) or node.blocked for node in own)
    }

    def cone(values: Iterable[Value], waived: Force) -> list[Node]:
        """A router's own product is exact, and what it reads may be rounded."""
        met: dict[Node, None] = {}

        def passes(node: Node) -> bool:
            if node in gates:
                met[node] = None
                return False
            return not (is_waived(node, waived) and (_rounded(node) or node in every))

        return [*upstream(values, passes), *met]

    rounded = {n: v for n in graph.nodes if not is_waived(n, Force.NAMED) and (v := _rounded(n))}
    nodes = cone((value for values in rounded.values() for value in values), Force.NAMED)
    nodes += [node for node in rounded if node.op not in ("interpolate", "one_hot")]
    yield from pinned(nodes, "feeds rounding, an integer or a shape", Force.WILDCARD, exact=True)

    held = set(nodes)
    choices = [n for n in graph.nodes if not is_waived(n, Force.WILDCARD) and n in every]
    deciding = (value for node in choices for value in floats(node)[int(node.snaps) :])
    nodes = cone(deciding, Force.WILDCARD)
    yield from pinned([*choices, *nodes], "feeds a discrete choice", Force.DEFAULT, exact=True)

    if gates:
        first = next(iter(gates.values()))[-1]
        notes.append(
            "Its routers compute in float32 from rounded inputs, so a near tie may pick another "
            f"expert. For the same routes as in float32, use ops={{{first.op!r}: 'float32'}}: all "
            "before the last router then stays in float32."
        )
    products = [n for n in nodes if n.is_product and rules[n].force is Force.DEFAULT]
    products = [node for node in products if node not in gates]
    fed = set(
        downstream((v for n in products if n not in held for v in n.outputs), lambda *_: True)
    )
    if costly := {node.label: str(node) for node in choices if node in fed}:
        notes.append(
            f"All that feeds a choice stays in float32, as for {', '.join(costly.values())}. If a "
            "near tie may go either way, give that op the rule 'follow', or use ops={'*': 'half'}."
        )


def _rounded(node: Node) -> list[Value]:
    """Return the values that a node turns into whole numbers, or into a shape."""
    to_integer = node.op == "to" and any(value.kind == "integer" for value in node.outputs)
    if node.op in Trait.ROUNDS or to_integer:
        return floats(node)
    if node.op in ("interpolate", "one_hot"):  # Scales or a depth give the shape.
        fixed = [port.value for port in node.ports if port.role is Role.FIXED]
        return [value for value in fixed if value.kind in ("float32", "float")]
    if node.op in Trait.SETS_SIZE:
        return [value for value in node.sources() if value.kind in ("float32", "float", "bool")]
    return []


def _chooses(node: Node) -> bool:
    # No near tie makes a NaN or an infinity, and the others only pass on what they are given.
    passes_on = node.op in ("clone", "dropout", "native_dropout", BOUNDARY)
    if not (read := floats(node)) or node.op in Trait.FINDS_NON_FINITE or passes_on:
        return False
    if node.op in Trait.FINDS_ZEROS:
        is_test = any(value.kind in ("integer", "bool") for value in node.outputs)
        return is_test and any(map(_is_clipped, read))
    if node.op in ("eq", "ne"):  # A computed value equals a constant only by design.
        return len(set(variables(node))) > 1 or any(map(_is_clipped, read))
    if node.op in Trait.COMPARES or node.op == "sign":
        return not makes_no_jump(node)
    if node.op == "threshold" and len(node.literals) == 2:
        return node.literals[0] != node.literals[1]
    always_chooses = node.op in Trait.CHOOSES and node.op not in Trait.SORTS
    if node.snaps or node.op in Trait.JUMPS or always_chooses:
        return True
    return any(value.kind in ("integer", "bool") and value.ports for value in node.outputs)


def _is_clipped(value: Value, steps: int = 4) -> bool:
    """Tell whether a near tie decides if a value is at a limit, as a ReLU's is at zero."""
    if (node := value.writer) is None or not steps:
        return False
    if node.op in Trait.CLAMPS or node.op in Trait.RECTIFIES:
        return True
    return node.moves and any(_is_clipped(v, steps - 1) for v in floats(node)[:2])
