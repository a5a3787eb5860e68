"""Parts of a graph that half precision harms, found from its structure and constants alone.

Examples do not replace this: they may hold no padding, and no value near a rounding boundary.
"""

import torch

from halfwise._core import type_name
from halfwise.conversion._constants import inspect
from halfwise.conversion._graph import INPUT, Graph, Node, Role, Value, downstream, upstream
from halfwise.conversion._rules import Force, Pins, Rule, pinned
from halfwise.policy import Kind, Trait, default_entry

_JOINS = {"add", "sub", "minimum", "where"}  # These apply a mask to attention scores.
_FLOATS = ("float32", "float")


def pins(
    graph: Graph, rules: dict[Node, Rule], dtype: torch.dtype, headroom: float, measured: bool
) -> Pins:
    """Yield the nodes that should stay in float32, the strongest reasons first."""
    yield from _constants(graph, dtype, headroom, measured)
    yield from _angles(graph)
    yield from _masks(graph)
    yield from _integers(graph)
    if dtype == torch.float16:  # bfloat16 has float32's range.
        yield from _counts(graph)
        yield from _wide_ranges(graph, rules)


def _variables(node: Node) -> list[Value]:
    return [v for v in node.sources() if v.kind in _FLOATS and v.contents is None]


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
            # One tiny element of a constant does not matter where it is added to larger values.
            adds = node.op in ("add", "sub") or default_entry(node.op).kind is Kind.NORM
            absorbs = adds or node.is_product or node.moves
            is_bias = port is not None and port.role is Role.ADDEND
            vanishes = (contents.underflows and not is_bias) or (contents.has_tiny and not absorbs)
            if contents.overflows or vanishes:
                yield from pinned([node], unfit, Force.NAMED)
            if vanishes and node.moves:
                lost += node.outputs
            is_divisor = node.op == "div" and (port is None or port is not node.ports[0])
            shows = not (is_divisor or node.op in Trait.CLAMPS or node.op in Trait.BOUNDED)
            if contents.largest > limit and shows and not node.is_product:
                yield from pinned([node], f"reads a constant near {name}'s limit", Force.WILDCARD)
                large += [value for value in node.outputs if value.kind in _FLOATS]
    yield from pinned(downstream(lost, lambda node, _: node.moves), unfit, Force.NAMED)

    adders: set[Node] = set()

    def spreads(node: Node, reached: set[Value]) -> bool:
        if node.is_product:
            if any(port.role is Role.ADDEND and port.value in reached for port in node.ports):
                adders.add(node)
            return node in adders or (not measured and node.op not in Trait.ATTENTION)
        if node.op == "div" and len(node.ports) > 1 and node.ports[1].value in reached:
            return False
        return node.op not in Trait.BOUNDED

    reached = (n for n in downstream(large, spreads) if spreads(n, set()) or not n.is_product)
    yield from pinned(reached, "carries a mask, or another very large constant", Force.WILDCARD)


def _angles(graph: Graph) -> Pins:
    """An angle of 1,000 radians has no digits left in half. Rotary embeddings have such angles."""
    waves = [node for node in graph.nodes if node.op in Trait.READS_ANGLES]
    angles = (value for node in waves for value in node.sources())
    cone = upstream(angles, lambda node: not node.is_product or node.depth == 1)
    return pinned([*waves, *cone], "computes or reads an angle", Force.DEFAULT, exact=True)


def _masks(graph: Graph) -> Pins:
    """A mask that the caller supplies may hold float32's minimum."""
    reason = "reads what may be an attention mask"
    masks = (port.value for port in graph.ports if port.role is Role.MASK)
    builders = upstream(masks, lambda node: node.moves or node.op in ("add", "sub", "mul"))
    yield from pinned(builders, reason, Force.WILDCARD)

    def keeps_masks(node: Node) -> bool:
        is_scaling = node.op in ("mul", "div") and len(_variables(node)) == 1
        return node.moves or node.op in _JOINS or is_scaling

    softmaxes = [node for node in graph.nodes if node.op in ("softmax", "log_softmax")]
    chain = {*softmaxes, *upstream((v for node in softmaxes for v in node.sources()), keeps_masks)}
    logits = {value for node in chain for value in node.sources()}
    unbounded, masked, kept = _unbounded(graph), set[Value](), []
    for node in graph.nodes:
        if node in chain:
            terms = _variables(node) if node.op in _JOINS and len(_variables(node)) > 1 else []
        elif node.is_product and not logits.isdisjoint(node.outputs):
            terms = [port.value for port in node.ports if port.role is Role.ADDEND]
        else:
            continue
        if not unbounded.isdisjoint(terms) or (node in chain and masked & {*node.sources()}):
            kept.append(node)
            masked.update(node.outputs if node.op not in ("softmax", "log_softmax") else ())
    added = (p.value for node in kept for p in node.ports if p.role is not Role.FACTOR)
    builders = upstream(added, lambda node: not unbounded.isdisjoint(node.outputs))
    yield from pinned([*kept, *builders], reason, Force.WILDCARD)


def _unbounded(graph: Graph) -> set[Value]:
    """Return the inputs, and what arithmetic alone makes of them.

    On examples without padding such a mask is all zeros, which says nothing of its range.
    """
    given, learned, found = set[Value](), set[Value](), set[Value]()
    for node in graph.nodes:
        sources = node.sources()
        if node.is_product or any(v.is_weight or v in learned for v in sources):
            learned.update(node.outputs)
        elif node.op == INPUT or not given.isdisjoint(sources):
            given.update(node.outputs)
            # Choosing between constants, and adding such masks, makes no new magnitude.
            is_plain = node.moves or node.op == "add"
            if (not is_plain or not found.isdisjoint(sources)) and node.op not in Trait.BOUNDED:
                found.update(value for value in node.outputs if value.kind != "bool")
    return found


def _counts(graph: Graph) -> Pins:
    """A count of elements can pass 65,504 on a larger input, and dividing by that gives zeros."""
    counts: set[Value] = set()
    for node in graph.nodes:
        roles, sources = {port.role for port in node.ports}, node.sources()
        if roles == {Role.SHAPE} or node.op == "sum":
            counts.update(value for value in node.outputs if value.kind == "integer")
        elif counts.isdisjoint(sources):
            continue
        elif not counts.issuperset(_variables(node)):
            if node.op in ("mul", "div"):
                yield from pinned([node], "computes with integers", Force.DEFAULT)
        elif (node.op in Trait.ARITHMETIC or node.op in Trait.CLAMPS or node.op == "prod") or (
            node.moves and node.op != "full" and sources[0] in counts
        ):
            counts.update(node.outputs)


def _integers(graph: Graph) -> Pins:
    """Positions and counts are exact in half only up to 2,048, or 256."""
    counted: set[Value] = set()
    for node in graph.nodes:
        kinds, variables = {value.kind for value in node.sources()}, _variables(node)
        if node.op in Trait.ROUNDS:
            is_counted = True
        elif variables:
            ends = node.is_product or node.op in Trait.BOUNDED
            is_counted = counted.issuperset(variables) and not ends
        else:
            is_counted = node.op in Trait.SETS_SIZE or (node.op == "to" and "integer" in kinds)
        if is_counted or ("integer" in kinds and node.op in Trait.ARITHMETIC):
            counted.update(node.outputs if is_counted or not variables else ())
            yield from pinned([node], "computes with integers", Force.DEFAULT)


def _wide_ranges(graph: Graph, rules: dict[Node, Rule]) -> Pins:
    """A square or an exponential stays in float32 until it is combined with another value."""

    def is_square(node: Node) -> bool:
        sources = node.sources()
        is_own_product = node.op == "mul" and len(sources) == 2 and sources[0] is sources[1]
        return is_own_product or node.op in ("pow", "square")

    def stays_wide(node: Node, reached: set[Value]) -> bool:
        ends = node.is_product or node.op in Trait.BOUNDED
        return not ends and reached.issuperset(_variables(node))

    def chain(starts: list[Node]) -> list[Node]:
        after = downstream((value for node in starts for value in node.outputs), stays_wide)
        return [*starts, *(node for node in after if not node.is_product)]

    summed = (value for node in graph.nodes if node.op in Trait.SUMS for value in node.sources())
    near = upstream(summed, lambda node: node.moves or is_square(node))
    # Dividing by an overflow gives zeros, which nobody notices.
    divisors = [p.value for p in graph.ports if p.node.op in ("div", "rsqrt", "reciprocal", "pow")]
    below = set(upstream(divisors, lambda node: not node.is_product))
    variances = [node for node in near if is_square(node) and node in below]
    yield from pinned(chain(variances), "is part of a variance", Force.WILDCARD)
    growing = [
        node
        for node in graph.nodes
        if (node.op in Trait.GROWS or is_square(node)) and rules[node].rule != "half"
    ]
    yield from pinned(chain(growing), "reads a power, a sum or an exponential", Force.DEFAULT)
