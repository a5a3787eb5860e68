"""What it can cost to work out a formula, whether with numbers or by expanding its symbols."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_MOST_BITS, _MOST_EXPANDED = 1 << 18, 4096
# Attention over several feature maps has a shape with the square of a long sum.
MOST_FOR_A_SHAPE = 1 << 16


class TooCostly(Exception):
    """Working out a formula could take minutes, or gigabytes."""


class Cost(NamedTuple):
    """Estimates from above, for a formula's value and for the polynomial that it expands to."""

    bits: float
    is_float: bool = False
    terms: int = 1
    degree: float = 0


# A size can be larger, but then so is the tensor that has it.
SIZE = Cost(16, degree=1)


def of_number(number: float) -> Cost:
    """A tiny number counts as its reciprocal does, since it may be divided by."""
    bits = abs(math.log2(abs(number))) if 0 < abs(number) < math.inf else 0
    return Cost(bits, isinstance(number, float))


def of_step(kind: str, parts: Sequence[Cost]) -> Cost:
    """Return the cost of one operation on `parts`. Each `kind` is a way in which results grow."""
    bits = [part.bits for part in parts]
    most, is_float = max(bits, default=0), any(part.is_float for part in parts)
    degree = max((part.degree for part in parts), default=0)
    if kind == "sum":
        total = most + math.log2(sum(2 ** (each - most) for each in bits) or 1)
        result = Cost(total, is_float, sum(part.terms for part in parts), degree)
    elif kind == "product":
        terms = math.prod(part.terms for part in parts)
        result = Cost(sum(bits), is_float, terms, sum(part.degree for part in parts))
    elif kind == "power" and len(parts) == 2 and not is_float:
        result = _power(*parts)
    elif kind == "shift" and len(parts) == 2:
        result = of_step("product", [parts[0], _power(Cost(1), parts[1])])
    elif kind == "decimals" and len(parts) == 2:
        _power(of_number(10), parts[1])
        result = parts[0]
    elif kind == "logarithm":
        result = Cost(math.log2(most + 1), is_float=True)
    elif kind in ("float", "power"):
        result = Cost(max(most, 64), is_float=True)
    else:  # It is no larger than its largest part, and expanding treats it as one symbol.
        result = Cost(most, is_float and kind != "whole", degree=min(degree, 1))
    if result.is_float:
        result = result._replace(bits=min(result.bits, 1024))
    if result.bits > _MOST_BITS:
        raise TooCostly
    return result


def check_expansion(cost: Cost, most: int = _MOST_EXPANDED) -> Cost:
    """SymPy expands a size and looks for common factors, which is slow for a high degree."""
    if max(cost.bits, cost.terms * max(cost.degree, 1) ** 2) > most:
        raise TooCostly
    return cost


def _power(base: Cost, exponent: Cost) -> Cost:
    if exponent.bits > math.log2(_MOST_BITS):
        raise TooCostly
    times = round(2**exponent.bits)
    terms = math.comb(base.terms - 1 + min(times, _MOST_EXPANDED), base.terms - 1)
    return Cost(max(base.bits, 1) * times, False, terms, base.degree * times)
