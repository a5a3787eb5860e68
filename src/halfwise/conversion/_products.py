"""How much a matrix product computes."""

import math
import re

from halfwise.conversion._graph import Node, Role
from halfwise.policy import Trait


def sums_nothing(equation: str) -> bool:
    """Tell whether an einsum of several operands is an outer or an elementwise product."""
    operands, arrow, result = equation.partition("->")
    letters = re.findall("[A-Za-z]", operands)
    return set(letters) <= set(result) if arrow else len(letters) == len(set(letters))


def work(node: Node) -> float:
    """Return about how many multiplications a matrix product makes, and 0 for any other node."""
    factors = [port.value for port in node.ports if port.role in (Role.FACTOR, Role.TIED)]
    if not node.is_product or len(factors) < 2 or not node.outputs:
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
    return max(a.size * out.shape[-1], b.size * out.shape[-2])
