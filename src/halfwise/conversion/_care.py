"""Parts of a graph that half precision harms, found from its structure and constants alone.

Examples do not replace this: they may hold no padding, and no value near a rounding boundary.
"""

from collections.abc import Callable, Iterable, Iterator

import torch

from halfwise._errors import type_name
from halfwise.conversion import _traits
from halfwise.conversion._graph import INPUT, OUTPUT, Graph, Node, Role, Value, readers
from halfwise.conversion._numbers import inspect
from halfwise.conversion._rules import Force, Rule
from halfwise.conversion._traits import is_product, moves

Pins = Iterator[tuple[Node, Rule]]

FEEDS_ROUNDING = "feeds rounding, an integer or a shape"

# A single tiny element of a constant is lost in what these add it to.
_ABSORBS = {"add", "sub", "batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm"}
_FLOATS = ("float32", "float")


def pins(
    graph: Graph, rules: dict[Node, Rule], dtype: torch.dtype, headroom: float, measured: bool
) -> Pins:
    """Yield the nodes that should stay in float32, the weightiest reasons first."""
    yield from _rounding(graph)
    yield from _constants(graph, dtype, headroom, measured)
    yield from _angles(graph)
    yield from _masks(graph)
    yield from _integers(graph)
    if dtype == torch.float16:  # bfloat16 has float32's range.
        yield from _wide_ranges(graph, rules)


def _pinned(nodes: Iterable[Node], reason: str, force: Force, exact: bool = False) -> Pins:
    rule = Rule("float32", force, reason, exact)
    return ((node, rule) for node in nodes if node.op not in (INPUT, OUTPUT))


def upstream(values: Iterable[Value], passes: Callable[[Node], bool]) -> list[Node]:
    """Return the nodes that compute the values, as far back as they satisfy `passes`."""
    found: dict[Node, None] = {}
    stack = list(values)
    while stack:
        node = stack.pop().writer
        if node is not None and node not in found and passes(node):
            found[node] = None
            stack += node.sources()
    return list(found)


def _downstream(values: Iterable[Value], passes: Callable[[Node, set[Value]], bool]) -> list[Node]:
    """Return the readers of the values, and of the float results of those that satisfy `passes`."""
    found: dict[Node, None] = {}
    reached = set(stack := list(values))
    while stack:
        for node in readers(stack.pop()):
            found[node] = None
            fresh = [v for v in node.outputs if v.kind in _FLOATS and v not in reached]
            if fresh and passes(node, reached):
                reached.update(fresh)
                stack += fresh
    return list(found)


def _variables(node: Node) -> list[Value]:
    return [v for v in node.sources() if v.kind in _FLOATS and v.contents is None]


def _rounding(graph: Graph) -> Pins:
    """The smallest error can move such a value by a whole step."""

    def starts(node: Node) -> list[Value]:
        to_integer = node.op == "to" and any(value.kind == "integer" for value in node.outputs)
        if node.op in _traits.ROUNDS or to_integer:
            return [value for value in node.sources() if value.kind in _FLOATS]
        if node.op in ("interpolate", "one_hot"):  # Scales or a depth give the shape.
            return [p.value for p in node.ports if p.role is Role.FIXED and p.value.kind in _FLOATS]
        if node.op in _traits.SHAPES:
            return [value for value in node.sources() if value.kind in (*_FLOATS, "bool")]
        return []

    ends = {node: values for node in graph.nodes if (values := starts(node))}
    cone = upstream((value for values in ends.values() for value in values), lambda _: True)
    cone += [node for node in ends if node.op not in ("interpolate", "one_hot")]
    return _pinned(cone, FEEDS_ROUNDING, Force.WILDCARD, exact=True)


def _constants(graph: Graph, dtype: torch.dtype, headroom: float, measured: bool) -> Pins:
    """Constants that the type cannot hold, and the values that a very large one becomes part of."""
    name, limit = type_name(dtype), torch.finfo(dtype).max / headroom
    unfit = f"reads a constant that {name} cannot hold"
    large, lost = [], []
    for node in graph.nodes:
        held = [(p.value.contents, p) for p in node.ports if p.role not in (Role.SHAPE, Role.MASK)]
        own = [(inspect([node.literals], dtype), None)] if node.literals else []
        for contents, port in [*held, *own]:
            if contents is None or (port and port.value.kind != "float32" and node.op != "to"):
                continue
            absorbs = is_product(node.op) or moves(node.op) or node.op in _ABSORBS
            is_bias = port is not None and port.role is Role.ADDEND
            vanishes = (contents.underflows and not is_bias) or (contents.has_tiny and not absorbs)
            if contents.overflows or vanishes:
                yield from _pinned([node], unfit, Force.NAMED)
            if vanishes and moves(node.op):
                lost += node.outputs
            is_divisor = node.op == "div" and (port is None or port is not node.ports[0])
            shows = not (is_divisor or node.op in _traits.LIMITS or node.op in _traits.BOUNDED)
            if contents.largest > limit and shows and not is_product(node.op):
                yield from _pinned([node], f"reads a constant near {name}'s limit", Force.WILDCARD)
                large += [value for value in node.outputs if value.kind in _FLOATS]
    yield from _pinned(_downstream(lost, lambda node, _: moves(node.op)), unfit, Force.NAMED)

    def spreads(node: Node, reached: set[Value]) -> bool:
        if is_product(node.op):
            return not measured and node.op != _traits.ATTENTION
        if node.op == "div" and len(node.ports) > 1 and node.ports[1].value in reached:
            return False
        return node.op not in _traits.BOUNDED

    reached = (n for n in _downstream(large, spreads) if spreads(n, set()) or not is_product(n.op))
    yield from _pinned(reached, "carries a mask, or another very large constant", Force.WILDCARD)


def _angles(graph: Graph) -> Pins:
    """An angle of 1,000 radians has no digits left in half. Rotary embeddings have such angles."""
    waves = [node for node in graph.nodes if node.op in _traits.WAVES]
    angles = (value for node in waves for value in node.sources())
    cone = upstream(angles, lambda node: not is_product(node.op) or node.depth == 1)
    return _pinned([*waves, *cone], "computes or reads an angle", Force.DEFAULT, exact=True)


def _masks(graph: Graph) -> Pins:
    """A mask that the caller supplies may hold float32's minimum."""
    reason = "reads what may be an attention mask"
    masks = (port.value for port in graph.ports if port.role is Role.MASK)
    builders = upstream(masks, lambda node: moves(node.op) or node.op in ("add", "sub", "mul"))
    yield from _pinned(builders, reason, Force.WILDCARD)

    given = {value for node in graph.nodes if node.op == INPUT for value in node.outputs}
    for node in graph.nodes:
        if moves(node.op) and not given.isdisjoint(_variables(node)):
            given.update(node.outputs)
    for node in graph.nodes:
        if node.op in ("softmax", "log_softmax"):
            chain = upstream(node.sources(), lambda n: moves(n.op) or n.op in ("add", "baddbmm"))
            if any(not moves(n.op) and not given.isdisjoint(_variables(n)) for n in chain):
                kept = (n for n in [node, *chain] if not is_product(n.op))
                yield from _pinned(kept, reason, Force.DEFAULT)


def _integers(graph: Graph) -> Pins:
    """Positions and counts are exact in half only up to 2,048, or 256."""
    counted: set[Value] = set()
    for node in graph.nodes:
        kinds, variables = {value.kind for value in node.sources()}, _variables(node)
        if node.op in _traits.ROUNDS:
            is_counted = True
        elif variables:
            ends = is_product(node.op) or node.op in _traits.BOUNDED
            is_counted = counted.issuperset(variables) and not ends
        else:
            is_counted = node.op in _traits.SHAPES or (node.op == "to" and "integer" in kinds)
        if is_counted or ("integer" in kinds and node.op in ("add", "sub", "mul", "div")):
            counted.update(node.outputs if is_counted or not variables else ())
            yield from _pinned([node], "computes with integers", Force.DEFAULT)


def _wide_ranges(graph: Graph, rules: dict[Node, Rule]) -> Pins:
    """A square or an exponential stays in float32 until it is combined with another value."""

    def is_square(node: Node) -> bool:
        sources = node.sources()
        is_own_product = node.op == "mul" and len(sources) == 2 and sources[0] is sources[1]
        return is_own_product or node.op in ("pow", "square")

    def stays_wide(node: Node, reached: set[Value]) -> bool:
        ends = is_product(node.op) or node.op in _traits.BOUNDED
        return not ends and reached.issuperset(_variables(node))

    def chain(starts: list[Node]) -> list[Node]:
        after = _downstream((value for node in starts for value in node.outputs), stays_wide)
        return [*starts, *(node for node in after if not is_product(node.op))]

    summed = (value for node in graph.nodes if node.op in _traits.SUMS for value in node.sources())
    near = upstream(summed, lambda node: moves(node.op) or is_square(node))
    # Dividing by an overflow gives zeros, which nobody notices.
    divisors = [p.value for p in graph.ports if p.node.op in ("div", "rsqrt", "reciprocal", "pow")]
    below = set(upstream(divisors, lambda node: not is_product(node.op)))
    variances = [node for node in near if is_square(node) and node in below]
    yield from _pinned(chain(variances), "is part of a variance", Force.WILDCARD)
    growing = [
        node
        for node in graph.nodes
        if (node.op in _traits.GROWS or is_square(node)) and rules[node].rule != "half"
    ]
    yield from _pinned(chain(growing), "reads a power, a sum or an exponential", Force.DEFAULT)
