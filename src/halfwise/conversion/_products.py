"""How much a matrix product computes."""

import math
import re

from halfwise.conversion._graph import UNKNOWN, Node, Role, Value
from halfwise.policy import Trait

# What the name of an op that has no rule says about it.
_MULTIPLIES = re.compile(r"matmul|gemm|(\b|_)b?mm(\b|_)|linear|conv(?!ert)|attention|attn|moe|lstm")
_LOOKS_UP = re.compile(r"embed|gather|quantize|interpolate|upsample")


def sums_nothing(equation: str) -> bool:
    """Tell whether an einsum of several operands is an outer or an elementwise product."""
    operands, arrow, result = equation.partition("->")
    letters = re.findall("[A-Za-z]", operands)
    return set(letters) <= set(result) if arrow else len(letters) == len(set(letters))


def multiplies(node: Node) -> bool:
    """Tell whether a node is a product of float32 matrices, or an unknown op that seems to be."""
    if node.is_product:
        return bool(node.tied_values() or node.blocked)
    name = node.label.lower()
    is_unknown = node.blocked and (not node.op or node.blocked == UNKNOWN)
    if not is_unknown or _LOOKS_UP.search(name):
        return False
    return bool(_MULTIPLIES.search(name) or _matrices(node))


def _matrices(node: Node) -> list[Value]:
    return [v for v in node.sources() if v.is_weight and len(v.shape or ()) > 1]


def _unknown_work(node: Node, given: Value) -> float:
    """Take it that each row of the input meets each matrix, or else each other row."""
    shape = given.shape or (1, 1)
    rows = given.size / max(shape[-1], 1)
    if matrices := _matrices(node):
        return rows * sum(math.prod((matrix.shape or ())[-2:]) for matrix in matrices)
    return given.size * shape[-min(len(shape), 2)]


def work(node: Node) -> float:
    """Return about how many multiplications a matrix product makes, and 0 for any other node."""
    if not multiplies(node) or not node.outputs:
        return 0.0
    factors = [port.value for port in node.ports if port.role in (Role.FACTOR, Role.TIED)]
    if node.blocked:  # Its ports have no roles.
        factors = [value for value in node.sources() if value.kind != "bool"]
        factors = factors[node.op in Trait.BIAS_FIRST and len(factors[0].shape or ()) == 1 :]
    if factors and not node.is_product:
        return _unknown_work(node, factors[0])
    if len(factors) < 2:
        return 0.0
    a, b, out = factors[0], factors[1], node.outputs[0]
    if node.op in Trait.RECURRENT:
        steps = a.size / max(a.shape[-1], 1) if a.shape else a.size
        return steps * sum(v.size for v in factors[1:] if not v.writer or v.writer.is_real)
    if node.op in Trait.ATTENTION:
        return 2.0 * a.size * (b.shape[-2] if b.shape and len(b.shape) > 1 else 1)
    if node.op.startswith("conv") and b.shape:
        return (a if "transpose" in node.op else out).size * b.size / max(b.shape[0], 1)
    if node.op in ("einsum", "tensordot", "bilinear") or not out.shape or len(out.shape) < 2:
        return max(math.sqrt(a.size * b.size * out.size), a.size, b.size)
    if node.op == "grouped_mm" or node.label == "GroupedMatMul":  # A row meets one expert.
        return a.size * out.shape[-1]
    return max(a.size * out.shape[-1], b.size * out.shape[-2])
