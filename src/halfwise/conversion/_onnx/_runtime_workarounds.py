"""Avoiding a crash in ONNX Runtime 1.32, as it loads a model at default options.

It crashes when it fuses a transpose of the batch into a `MatMul` across a cast, even one that it
added itself. A batch-first recurrent layer under a linear one is exported this way. The fault is
gone once the tests named `test_a_transposed_batch_*` pass without this module.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from halfwise.conversion._onnx import _walk
from halfwise.conversion._onnx._walk import is_op

# The runtime may first remove these, or merge them into their neighbours.
_REMOVABLE = "Cast", "Identity", "Dropout", "Expand", "Reshape", "Slice", "Transpose"
_REMOVABLE_WITH_A_SCALAR = "Add", "Sub", "Mul", "Div"
_MOST_STEPS = 32


def block_transpose_fusion(
    products: Iterable[ir.Node], is_half: Callable[[ir.Value], bool], names: _walk.Names, opset: int
) -> None:
    """Put `Flatten` and `Reshape` after the transpose. The runtime would drop `Reshape` alone."""
    reshaped: dict[tuple[ir.Graph, ir.Value], ir.Value] = {}
    for node in products:
        assert node.graph is not None
        for position, value in enumerate(node.inputs):
            if value is None or not any(map(is_half, _since_batch_moved(value))):
                continue
            if (node.graph, value) not in reshaped:
                shape = names.node(f"{value.name}_shape", "Shape", [value])
                flat = names.node(f"{value.name}_flat", "Flatten", [value])
                again = names.node(
                    f"{value.name}_again", "Reshape", [*flat.outputs, *shape.outputs]
                )
                if opset >= 14:
                    _walk.set_attribute(again, "allowzero", 1)
                node.graph.insert_before(node, [shape, flat, again])
                reshaped[node.graph, value] = again.outputs[0]
            node.replace_input_with(position, reshaped[node.graph, value])


def _since_batch_moved(value: ir.Value | None) -> list[ir.Value]:
    """Return the values that lead to this one, if transposes among them move the batch."""
    path: list[ir.Value] = []
    order: list[int] = []
    is_moved = False
    while value is not None and len(path) < _MOST_STEPS:
        path.append(value)
        node = value.producer()
        if node and is_op(node, "Transpose"):
            own = list(node.attributes.get_ints("perm", ()))
            order = [own[axis] for axis in order] if sorted(order) == [*range(len(own))] else own
            is_moved = is_moved or _moves_batch(own) or _moves_batch(order)
        value = _passed_on(node) if node else None
    return path if is_moved else []


def _passed_on(node: ir.Node) -> ir.Value | None:
    if is_op(node, *_REMOVABLE_WITH_A_SCALAR):
        others = [value for value in node.inputs if not _is_scalar(value)]
        return others[0] if len(others) == 1 else None
    return node.inputs[0] if is_op(node, *_REMOVABLE) else None


def _is_scalar(value: ir.Value | None) -> bool:
    if value and (node := value.producer()) and is_op(node, "Cast"):
        value = node.inputs[0]
    tensor = _walk.constant_of(value) if value else None
    return tensor is not None and tensor.size == 1


def _moves_batch(order: list[int]) -> bool:
    middle, last = list(range(1, len(order) - 1)), len(order) - 1
    return bool(middle) and order in ([*middle, 0, last], [*middle, last, 0])
