"""Finding the routers of a mixture of experts.

A router's choice is unlike others. All earlier layers feed it, experts included, so keeping it
exact leaves nothing to convert. And a near tie is between two experts that it rates alike.
"""

from halfwise.conversion._graph import (
    OUTPUT,
    Graph,
    Node,
    Role,
    Value,
    downstream,
    readers,
    upstream,
)


def routers(graph: Graph, static: set[Value], choices: set[Node]) -> dict[Node, list[Node]]:
    """Return each product that scores experts, with the choices that are made from its scores."""
    found = {}
    for node in graph.nodes if choices else ():
        is_layer = node.is_product and _weights(node, static)
        if is_layer and (own := _choices_among_experts(node, static, choices)):
            found[node] = own
    return found


def _choices_among_experts(gate: Node, static: set[Value], choices: set[Node]) -> list[Node]:
    count = _width(gate.outputs[0]) if gate.outputs else 0

    def only_scores(node: Node, reached: set[Value]) -> bool:
        floats = (value for value in node.sources() if value.kind == "float32")
        return not node.is_product and all(v in reached or v in static for v in floats)

    own = [node for node in downstream(gate.outputs, only_scores) if node in choices]
    among = [node for node in own if any(_width(value) == count for value in node.sources())]
    if count < 2 or not among:
        return []
    # There is an expert for each score: a layer beside the gate, or a slice of a stacked weight.
    beside = _layers_beside(gate, static)
    steered = _steered(among)
    layers = [n for n in (*beside, *steered) if n.is_product and not n.op.startswith("conv")]
    shapes = [weight.shape or () for node in layers for weight in _weights(node, static)]
    is_stacked = any(len(shape) == 3 and shape[0] == count for shape in shapes)
    is_applied = any(len(set(node.sources()) - static) > 1 for node in steered)
    return own if is_applied and (is_stacked or len(beside) >= count) else []


def _width(value: Value) -> int:
    return value.shape[-1] if value.shape else 0


def _weights(node: Node, static: set[Value]) -> list[Value]:
    """Return the weights that a product multiplies by, as stored and as rearranged or picked."""
    factors = [port.value for port in node.ports if port.role is Role.FACTOR]
    moved = (value for n in upstream(factors, lambda n: n.moves) for value in n.sources())
    return [v for v in (*factors, *moved) if v in static and len(v.shape or ()) > 1]


def _layers_beside(gate: Node, static: set[Value]) -> list[Node]:
    """Return the other layers that read the gate's input, or rows of it, perhaps scaled."""
    given = [value for value in gate.sources() if value not in static]
    given += [v for n in upstream(given, lambda n: n.moves) for v in n.sources()[:1]]
    near = downstream(given, lambda node, _: node.moves or node.op == "mul")
    return [n for n in near if n.is_product and n is not gate and _weights(n, static)]


def _steered(choices: list[Node]) -> set[Node]:
    """Return the nodes that the chosen indices reach, up to the first products."""
    found: set[Node] = set()
    stack = [v for node in choices for v in node.outputs if v.kind in ("integer", "bool")]
    while stack:
        for node in readers(stack.pop()):
            if node not in found and node.op != OUTPUT:
                found.add(node)
                stack += () if node.is_product else node.outputs
    return found
