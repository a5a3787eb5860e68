"""Discrete choices. The least error can change one, so all that feeds it stays exact.

Examples cannot show that a choice is safe: they may hold no value near its boundary.
"""

import math
from collections.abc import Iterable, Iterator

from halfwise.conversion import _traits
from halfwise.conversion._graph import (
    BOUNDARY,
    Graph,
    Node,
    Role,
    Value,
    downstream,
    readers,
    upstream,
)
from halfwise.conversion._rules import Force, Pins, Rule, pinned
from halfwise.policy._names import op_set

_COMPARES = op_set("lt le gt ge")
# Their values are continuous. They choose only if their indices are used.
_SORTS = op_set("sort topk kthvalue")
_JUMPS = op_set(
    "threshold hardshrink fake_quantize_per_tensor_affine fake_quantize_per_channel_affine"
)
# These look for zeros, NaN or infinities, which no near tie makes.
_FINDS_SPECIAL = op_set(f"""
    isnan isinf isfinite isposinf isneginf any all logical_not logical_and logical_or count_nonzero
    to clone dropout native_dropout {BOUNDARY}
""")
_KEEPS_SIZE = op_set("abs neg to clone alias expand scalar_tensor full full_like new_full")
# How the result of a comparison is turned or combined before it is used. ONNX's have no op name.
_LOGIC = {
    *("logical_not", "logical_and", "logical_or", "bitwise_not", "bitwise_and", "bitwise_or"),
    *("and", "or", "invert", "to", "sub", "rsub", "Not", "And", "Or"),
}
_MOST_STEPS = 32


def pins(graph: Graph, rules: dict[Node, Rule], notes: list[str]) -> Pins:
    """Yield each choice, and the nodes that feed it. A policy may waive a choice by naming it."""

    def is_waived(node: Node, force: Force) -> bool:
        return rules[node].rule != "float32" and rules[node].force >= force

    def cone(values: Iterable[Value], waived: Force) -> list[Node]:
        return upstream(
            values, lambda n: not (is_waived(n, waived) and (_rounded(n) or _chooses(n)))
        )

    rounded = {n: v for n in graph.nodes if not is_waived(n, Force.NAMED) and (v := _rounded(n))}
    nodes = cone((value for values in rounded.values() for value in values), Force.NAMED)
    nodes += [node for node in rounded if node.op not in ("interpolate", "one_hot")]
    yield from pinned(nodes, "feeds rounding, an integer or a shape", Force.WILDCARD, exact=True)

    held = set(nodes)
    choices = [n for n in graph.nodes if not is_waived(n, Force.WILDCARD) and _chooses(n)]
    nodes = cone((value for node in choices for value in _inexact(node)), Force.WILDCARD)
    yield from pinned([*choices, *nodes], "feeds a discrete choice", Force.DEFAULT, exact=True)

    products = [n for n in nodes if _traits.is_product(n.op) and rules[n].force is Force.DEFAULT]
    fed = set(
        downstream((v for n in products if n not in held for v in n.outputs), lambda *_: True)
    )
    if costly := {node.label: str(node) for node in choices if node in fed}:
        notes.append(
            f"All that feeds a choice stays in float32, as for {', '.join(costly.values())}. If a "
            "near tie may go either way, give that op the rule 'follow', or use ops={'*': 'half'}."
        )


def _inexact(node: Node) -> list[Value]:
    """Return the floats that a node reads, and what may be floats after an unknown op."""
    return [value for value in node.sources() if value.kind not in ("integer", "bool")]


def _rounded(node: Node) -> list[Value]:
    """Return the values that a node turns into whole numbers, or into a shape."""
    to_integer = node.op == "to" and any(value.kind == "integer" for value in node.outputs)
    if node.op in _traits.ROUNDS or to_integer:
        return _inexact(node)
    if node.op in ("interpolate", "one_hot"):  # Scales or a depth give the shape.
        fixed = [port.value for port in node.ports if port.role is Role.FIXED]
        return [value for value in fixed if value.kind in ("float32", "float")]
    if node.op in _traits.SHAPES:
        return [value for value in node.sources() if value.kind in ("float32", "float", "bool")]
    return []


def _chooses(node: Node) -> bool:
    if not _inexact(node) or node.op in _FINDS_SPECIAL:
        return False
    if node.op in ("eq", "ne"):  # A computed value equals a constant only by design.
        return len(set(_variables(node))) > 1
    if node.op in _COMPARES or node.op == "sign":
        return _constant(node) < 1e30 and not _is_piecewise(node)
    if node.op in _JUMPS or (node.op in _traits.CHOOSES and node.op not in _SORTS):
        return True
    return any(value.kind in ("integer", "bool") and value.ports for value in node.outputs)


def _is_piecewise(test: Node) -> bool:
    """Tell whether a test only picks among functions of what it tests, as a leaky ReLU's does."""
    tested = set(_variables(test))
    tested.update(v for n in upstream(tested, lambda n: n.op in _KEEPS_SIZE) for v in _variables(n))
    flags, users = set(test.outputs), []
    stack = list(flags)
    while stack:
        if not (found := readers(stack.pop())):
            return False  # It is the condition of a branch or a loop.
        for node in found:
            if (node.op or node.label) in _LOGIC and flags.issuperset(_variables(node)):
                stack += set(node.outputs) - flags
                flags.update(node.outputs)
            else:
                users.append(node)
    for node in users:
        pieces = [value for value in _variables(node) if value not in flags]
        if node.op not in ("where", "masked_fill", "mul") or not pieces:
            return False
        if any(tested.isdisjoint(_ingredients(piece)) for piece in pieces):
            return False
        # A constant piece must meet the other at the boundary.
        if len(pieces) == 1 and abs(_constant(node) - _constant(test)) > 1e-5:
            return False
    return True


def _ingredients(value: Value) -> Iterator[Value]:
    """Yield a value, and the nearest that it is computed from with no product or sum between."""
    values = [value]
    for found in values:
        yield found
        node = found.writer
        if node and not _traits.is_product(node.op) and node.op not in _traits.SUMS:
            values += _variables(node)[: max(_MOST_STEPS - len(values), 0)]


def _variables(node: Node) -> list[Value]:
    return [value for value in _inexact(node) if _magnitude(value) is None]


def _constant(node: Node) -> float:
    """Return the magnitude of the constant that a node reads; 0 if there is none."""
    sizes = [*map(abs, node.literals), *map(_magnitude, _inexact(node))]
    return max(filter(None, sizes), default=0.0)


def _magnitude(value: Value, steps: int = 4) -> float | None:
    """Return the magnitude of a value that is one constant number, in whatever shape."""
    if value.contents is not None and value.size == 1:
        return math.inf if value.contents.has_infinity else value.contents.largest
    node = value.writer
    if node is None or node.op not in _KEEPS_SIZE or not steps:
        return None
    if node.op in ("scalar_tensor", "full", "full_like", "new_full"):
        return max(map(abs, node.literals), default=0.0)
    return _magnitude(node.sources()[0], steps - 1)
