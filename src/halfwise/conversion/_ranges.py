"""What measured magnitudes say about each node."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping

import torch

from halfwise._core import type_name
from halfwise.conversion._graph import INPUT, Graph, Node, Port, Role, Value
from halfwise.policy import Trait

Ranges = Mapping[Value, float]  # the largest finite magnitude that each value took
Headrooms = Mapping[Value, float]
Shifts = dict[Port, int]  # each is divided by 2 to this power

# A factor that is scaled below this has too many subnormal elements.
_LEAST_SCALED = 2.0**-6
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}


def headrooms(graph: Graph, ranges: Ranges, headroom: float) -> Headrooms:
    """Return how much larger each value may get: a product of two that grow grows twice as fast."""
    powers = _powers(graph, {node for node in graph.nodes if node.op == INPUT})
    values = [*graph.values, *(node.inner for node in graph.nodes if node.inner)]
    room = {value: min(headroom, 1e50) ** max(powers[value], 1) for value in values}
    if tables := {n: r for n in graph.nodes if (r := _unread_rows(n, ranges)) > headroom}:
        ratio = min(max(tables.values()), 1e50)
        for value, power in _powers(graph, tables).items():
            room[value] *= ratio ** max(power, 0)
    return room


def _unread_rows(node: Node, ranges: Ranges) -> float:
    """Return how much larger a table's numbers are than those that the examples looked up."""
    if not (node.op in Trait.LOOKS_UP and node.outputs and (seen := ranges.get(node.outputs[0]))):
        return 0.0
    table, *indices = node.sources()
    is_varied = any(index.writer for index in indices)
    return table.contents.largest / seen if table.contents and is_varied else 0.0


def _powers(graph: Graph, starts: Container[Node]) -> dict[Value, float]:
    """Return k for each value that grows as s**k when the results of `starts` grow by s."""
    powers: dict[Value, float] = defaultdict(float)
    for node in graph.nodes:
        read = [powers[value] for value in node.sources()] or [0.0]
        factors = [powers[port.value] for port in node.ports if port.role is Role.FACTOR]
        if node in starts:
            power = 1.0
        elif node.op in Trait.BOUNDED or node.op == "tan" or node.op.startswith(("lstm", "gru")):
            power = 0.0
        elif node.op == "mul":
            power = sum(read)
        elif node.op == "div":
            power = read[0] - sum(read[1:])
        elif node.op in ("pow", "square"):
            contents = (value.contents for value in node.sources()[1:])
            power = read[0] * [*node.literals, *(c.largest for c in contents if c), 2][0]
        elif node.op in _ROOTS:
            power = read[0] * _ROOTS[node.op]
        else:
            power = max([*read, sum(factors)] if factors else read)
        floats = [value for value in node.outputs if value.kind not in ("integer", "bool")]
        powers.update(dict.fromkeys(floats, min(max(power, -2), 2)))
        if node.inner:  # Scores and squares are products of two values that may both grow.
            pair = read[:2] if node.is_product else read[:1] * 2
            powers[node.inner] = min(sum(pair), 2)
    return powers


def trouble(node: Node, ranges: Ranges, dtype: torch.dtype, room: Headrooms) -> str | None:
    """Say why the node's values do not suit the type, if they do not."""
    info, name = torch.finfo(dtype), type_name(dtype)
    values = [value for value in node.tied_values() if value.contents is None]
    sizes = [ranges.get(value, 0.0) for value in values]
    if max(sizes, default=0.0) > info.max:
        return f"its values overflow {name}"
    if tight := [room[value] for value in values if ranges.get(value, 0) * room[value] > info.max]:
        return f"its values come within {min(tight):g}x of overflowing {name}"
    if any(0 < size < info.tiny for size in sizes):
        return f"its values underflow {name}"
    return _trouble_inside(node, ranges, dtype, room)


def _trouble_inside(node: Node, ranges: Ranges, dtype: torch.dtype, room: Headrooms) -> str | None:
    if node.inner is None:
        return None
    info, size = torch.finfo(dtype), ranges.get(node.inner, 0.0)
    if size * room[node.inner] > info.max:
        return f"values inside it may overflow {type_name(dtype)}"
    is_lost = 0 < size < info.tiny and not node.is_product
    return f"values inside it underflow {type_name(dtype)}" if is_lost else None


def rescaling(node: Node, ranges: Ranges, dtype: torch.dtype, room: Headrooms) -> Shifts | None:
    """Return the shifts that bring an overflowing product into range, if there are any."""
    info = torch.finfo(dtype)

    def size(value: Value) -> float:
        return ranges.get(value, 0.0) if value.contents is None else value.contents.largest

    def excess(value: Value) -> int:
        return math.ceil(math.log2(max(size(value) * room[value] / info.max, 1.0)))

    factors = [p for p in node.ports if p.role is Role.FACTOR and p.value.contents is None]
    addends = [port for port in node.ports if port.role is Role.ADDEND]
    if not factors or any(port.role is Role.TIED for port in node.ports):
        return None
    if _trouble_inside(node, ranges, dtype, room):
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
