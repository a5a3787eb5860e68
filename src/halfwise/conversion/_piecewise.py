"""Telling whether a comparison makes a function jump. In a hand-written leaky ReLU it does not.

Both branches are evaluated at the comparison's boundary. If they agree there, a near tie may go
either way. A value that cannot be evaluated gets an arbitrary number, and so equals only itself.
"""

import math
from collections.abc import Iterator

import torch

from halfwise.conversion._graph import Node, Value, readers
from halfwise.policy import Trait, op_set

Known = dict[Value, float]

# How the result of a comparison is turned or combined before it is used. ONNX's have no op name.
_AND = {"logical_and", "bitwise_and", "and", "And"}
_LOGIC = _AND | op_set("logical_not logical_or bitwise_not bitwise_or or invert to sub Not Or")
_MOST_STEPS = 32  # This keeps the cost of one test independent of the graph's size.
_EPSILON, _LEAST_JUMP = 1e-5, 1e-3


def floats(node: Node) -> list[Value]:
    """Return the floats that a node reads, and what may be floats after an unknown op."""
    return [value for value in node.sources() if value.kind not in ("integer", "bool")]


def variables(node: Node) -> list[Value]:
    return [value for value in floats(node) if _constant(value) is None]


def makes_no_jump(test: Node) -> bool:
    """Tell whether a comparison, or a sign, is harmless if a near tie goes the other way."""
    tested = variables(test)
    given = [*test.literals, *(c for v in floats(test) if (c := _constant(v)) is not None)]
    boundary = given[0] if given else 0.0 if len(tested) == 1 else _arbitrary(0)
    if not tested or abs(boundary) >= 1e30:  # The test looks for an infinity.
        return True
    if abs(boundary) <= _EPSILON and _is_positive(tested[0]):  # The test guards a division.
        return True
    if (uses := _uses(test)) is None:
        return False
    flags, users = uses
    ties = _ties(tested, boundary)
    return all(_pieces_meet(node, flags, known) for known in ties for node in users)


def _uses(test: Node) -> tuple[set[Value], list[Node]] | None:
    """Return the forms of a test's result, and their readers, if all of those are known."""
    flags, users = set(test.outputs), []
    stack = list(flags)
    while stack:
        if not (found := readers(stack.pop())) or len(flags) > _MOST_STEPS:
            return None  # It may be the condition of a branch or a loop.
        for node in found:
            op = node.op or node.label
            if op in _AND and any(map(_marks_infinities, node.sources())):
                continue  # It only gives their sign, as in an exported `nan_to_num`.
            if op in _LOGIC and flags.issuperset(variables(node)):
                stack += set(node.outputs) - flags
                flags.update(node.outputs)
            else:
                users.append(node)
    return flags, users


def _marks_infinities(value: Value) -> bool:
    node = value.writer
    node = node.sources()[0].writer if node and node.op == "to" else node
    return node is not None and node.op == "isinf"


def _ties(tested: list[Value], boundary: float) -> Iterator[Known]:
    """Yield the tested values at the boundary, with those that they are simple functions of."""
    for sign in 1, -1:
        known = dict.fromkeys(tested, boundary)
        for value in tested:
            for _ in range(4):
                node = value.writer
                if not node or len(read := variables(node)) != 1 or read[0] in known:
                    break
                at = [_computed(node, {read[0]: x}) for x in (0, 1)]
                is_linear = node.op in Trait.ARITHMETIC or node.op in Trait.COPIES
                if node.op == "abs":
                    known[read[0]] = sign * known[value]
                elif (is_linear or node.op == "neg") and 0 < abs(at[1] - at[0]) < math.inf:
                    known[read[0]] = (known[value] - at[0]) / (at[1] - at[0])
                else:
                    break
                value = read[0]
        yield known


def _pieces_meet(node: Node, flags: set[Value], known: Known) -> bool:
    if node.op not in ("where", "masked_fill", "mul"):
        return False
    known = dict(known)
    pieces = [_number(value, known) for value in floats(node) if value not in flags]
    pieces += [*node.literals, 0.0] if node.op == "mul" else node.literals
    return len(pieces) == 2 and math.isclose(*pieces, rel_tol=_LEAST_JUMP, abs_tol=_LEAST_JUMP)


def _number(value: Value, known: Known) -> float:
    if value not in known:
        known[value] = _arbitrary(len(known))
        if (constant := _constant(value)) is not None:
            known[value] = constant
        elif (node := value.writer) and (node.op in Trait.POINTWISE or node.op in Trait.COPIES):
            known[value] = _computed(node, known) if len(known) < _MOST_STEPS else math.nan
    return known[value]


def _computed(node: Node, known: Known) -> float:
    if node.op in Trait.COPIES:
        return _number(node.sources()[0], known)
    if node.op not in Trait.POINTWISE:
        return math.nan
    given = [*(_number(value, known) for value in node.sources()), *node.literals]
    numbers = torch.tensor(given[::-1] if node.is_reversed else given, dtype=torch.float64)
    try:
        return getattr(torch.ops.aten, node.op)(*numbers).item()
    except RuntimeError:  # It has arguments that are not operands.
        return math.nan


def _arbitrary(count: int) -> float:
    return 1 + (count + 1) * math.e % 1


def _constant(value: Value, steps: int = 4) -> float | None:
    """Return the number that fills a value, if it is a constant of one number."""
    if value.contents is not None:
        return value.contents.filling
    node = value.writer
    if node and node.op in Trait.FILLS and all(v.kind != "float32" for v in node.sources()):
        return [*node.literals, float("ones" in node.op)][0]
    if node is None or (node.op not in Trait.COPIES and node.op != "neg") or not steps:
        return None
    number = _constant(node.sources()[0], steps - 1)
    return -number if number and node.op == "neg" else number


def _is_positive(value: Value, steps: int = 4) -> bool:
    if (node := value.writer) is None or not steps or not (read := node.sources()):
        return False
    if node.op in Trait.SUMS or node.op in Trait.COPIES:
        return _is_positive(read[0], steps - 1)
    powers = [*node.literals, *map(_constant, read[1:])] if node.op == "pow" else []
    return node.op in Trait.POSITIVE or powers == [2] or (node.op == "mul" and read == read[:1] * 2)
