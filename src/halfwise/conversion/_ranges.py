"""What measured magnitudes say about each node."""

import math
from collections.abc import Mapping

import torch

from halfwise._errors import type_name
from halfwise.conversion._graph import Node, Port, Role, Value

Ranges = Mapping[Value, float]  # the largest finite magnitude that each value took
Shifts = dict[Port, int]  # each is divided by 2 to this power

# A factor that is scaled below this has too many subnormal elements.
_LEAST_SCALED = 2.0**-6


def trouble(node: Node, ranges: Ranges, dtype: torch.dtype, headroom: float) -> str | None:
    """Say why the node's values do not suit the type, if they do not."""
    info, name = torch.finfo(dtype), type_name(dtype)
    sizes = [ranges.get(value, 0.0) for value in node.tied_values() if value.contents is None]
    largest = max(sizes, default=0.0)
    if largest > info.max:
        return f"its values overflow {name}"
    if largest > info.max / headroom:
        return f"its values come within {headroom:g}x of overflowing {name}"
    if any(0 < size < info.tiny for size in sizes):
        return f"its values underflow {name}"
    return None


def rescaling(node: Node, ranges: Ranges, dtype: torch.dtype, headroom: float) -> Shifts | None:
    """Return the shifts that bring an overflowing product into range, if there are any."""
    info = torch.finfo(dtype)

    def size(value: Value) -> float:
        return ranges.get(value, 0.0) if value.contents is None else value.contents.largest

    def excess(value: Value) -> int:
        return math.ceil(math.log2(max(size(value) * headroom / info.max, 1.0)))

    factors = [p for p in node.ports if p.role is Role.FACTOR and p.value.contents is None]
    addends = [port for port in node.ports if port.role is Role.ADDEND]
    if not factors or any(port.role is Role.TIED for port in node.ports):
        return None
    shifts = {port: excess(port.value) for port in factors}
    needed = max(map(excess, [*node.outputs, *(port.value for port in addends)]))
    for _ in range(needed - sum(shifts.values())):
        shifts[max(factors, key=lambda port: size(port.value) / 2 ** shifts[port])] += 1
    total = sum(shifts.values())
    scaled = [size(port.value) / 2**shift for port, shift in shifts.items()]
    scaled += [size(value) / 2**total for value in node.outputs]
    if not 0 < total < 120 or min(scaled) < _LEAST_SCALED:
        return None
    return {port: shift for port, shift in shifts.items() if shift} | dict.fromkeys(addends, total)
