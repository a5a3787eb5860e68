"""The editing steps for ONNX: for the converted model, and for the float32 twin that checks it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from halfwise.conversion._graph import Node, Port, Value
from halfwise.conversion._onnx import _blobs, _ops, _walk
from halfwise.conversion._onnx._describe import HALVES, Use, arrays
from halfwise.conversion._onnx._runtime_workarounds import block_transpose_fusion
from halfwise.conversion._onnx._tidy import bypass
from halfwise.conversion._onnx._walk import FLOAT, is_op, set_attribute

# A larger weight is rounded on disk for the twin, since casts would hold two more copies of it.
_MOST_ROUNDED_ELEMENTS = 1 << 25


class OnnxEditor:
    """Edits `model`, and adds to `blobs`. A large tensor is converted only as it is read."""

    def __init__(
        self, model: ir.Model, blobs: list[_blobs.Blob], dtype: torch.dtype, fold: bool
    ) -> None:
        self.dtype, self.blobs, self.casts = dtype, list(blobs), 0
        self._half, self._fold, self._main = HALVES[dtype], fold, model.graph
        self._names = _walk.Names(model.graph)
        graphs = list(_walk.graphs(model.graph))
        self._values = {value.name: value for graph in graphs for value in _walk.own_values(graph)}
        self._nodes = {node.name: node for graph in graphs for node in graph}
        self._owners = {b: node for node in self._nodes.values() for _, b in _walk.bodies(node)}
        self._halves: set[ir.Value] = set()

    def store(self, value: Value) -> None:
        self._halves.add(target := self._values[value.key])
        self._round(target, self._half)

    def lower(self, node: Node) -> None:
        for value in node.outputs:
            if value.tied:
                self._halves.add(target := self._values[value.key])
                if target.type is not None:
                    target.dtype = self._half
        source = self._nodes.get(node.key)
        if source is None or not any(value.tied for value in node.outputs):
            return
        if source.op_type in _ops.TYPE_ATTRIBUTES:
            set_attribute(source, _ops.TYPE_ATTRIBUTES[source.op_type], int(self._half))
        elif source.op_type == "ConstantOfShape":
            filling = np.array(_ops.literals(source) or [0.0]).astype(self._half.numpy())
            set_attribute(source, "value", ir.tensor(filling))
        elif source.op_type == "Optional" and "type" in source.attributes:
            source.attributes["type"].value.type.dtype = self._half

    def handle(self, port: Port) -> ir.Value:
        return self._values[port.value.key]

    def cast(self, handle: ir.Value, half: bool, port: Port) -> ir.Value:
        tensor = _walk.constant_of(handle)
        if half and self._fold and tensor is not None and tensor.size == 1:
            return self._constant(tensor.numpy().astype(self._half.numpy()), handle, port)
        return self._cast(handle, self._half if half else FLOAT, port)

    def scale(self, handle: ir.Value, factor: float, port: Port) -> ir.Value:
        by = self._constant(np.array(factor, np.float32), handle, port)
        return self._add("scaled", "Mul", [handle, by], port)

    def saturate(self, handle: ir.Value, limit: float, port: Port) -> ir.Value:
        ends = [self._constant(np.array(e, np.float32), handle, port) for e in (-limit, limit)]
        clamped = self._add("clamped", "Clip", [handle, *ends], port)
        is_infinite = self._add("infinite", "IsInf", [handle], port)
        return self._add("mask", "Where", [is_infinite, handle, clamped], port)

    def connect(self, port: Port, handle: ir.Value) -> None:
        use: Use = port.key
        if use.node is not None and use.body is None:
            self._nodes[use.node].replace_input_with(use.position, handle)
            return
        graph = self._reader(use)[0]
        old = graph.outputs[use.position]
        if handle is old:
            return
        if handle.graph is not graph:  # A body may not return a value from outside it.
            graph.append(copy := self._names.node(f"{handle.name}_copy", "Identity", [handle]))
            handle = copy.outputs[0]
        handle.shape = old.shape
        handle.dtype = self._half if self._is_half(handle) else FLOAT
        graph.outputs[use.position] = handle
        if graph is self._main and handle.name != port.node.name:
            self._pass_name(old, handle)

    def finish(self) -> None:
        """Remove the model's own casts that now do nothing, and avoid ONNX Runtime's crash."""
        for node in self._nodes.values():
            if is_op(node, "Cast") and node.attributes["to"].value == self._half:
                given = node.inputs[0]
                assert given is not None
                if self._is_half(given):
                    self._halves.add(node.outputs[0])
                    bypass(node)
        products = [node for node in self._nodes.values() if is_op(node, "MatMul")]
        block_transpose_fusion(products, self._is_half, self._names, self._main.opset_imports[""])

    def _is_half(self, value: ir.Value) -> bool:
        node = value.producer()
        if node and is_op(node, "Cast"):
            return node.attributes["to"].value == self._half
        if node and is_op(node, "Identity") and node.name not in self._nodes and node.inputs[0]:
            return self._is_half(node.inputs[0])
        tensor = _walk.constant_of(value)
        return value in self._halves or self._half in (value.dtype, tensor and tensor.dtype)

    def _pass_name(self, old: ir.Value, new: ir.Value) -> None:
        if not old.is_graph_input():
            name, old.name = old.name, self._names.fresh(f"{old.name}_uncast")
            new.name, new.doc_string = name, old.doc_string
            new.metadata_props.update(old.metadata_props)

    def _cast(self, value: ir.Value, to: ir.DataType, port: Port) -> ir.Value:
        self.casts += 1
        return self._add(to.name.lower(), "Cast", [value], port, to=int(to))

    def _constant(self, array: Any, beside: ir.Value, port: Port) -> ir.Value:
        node = self._names.node(f"{beside.name}_constant", "Constant", [], value=ir.tensor(array))
        return self._place(node, beside, port)

    def _add(self, word: str, op: str, inputs: Sequence[ir.Value], port: Port, **attrs: Any) -> Any:
        node = self._names.node(f"{port.value.name}_{word}", op, inputs, **attrs)
        return self._place(node, inputs[0], port)

    def _place(self, node: ir.Node, beside: ir.Value, port: Port) -> ir.Value:
        """Put a node in the graph that defines `beside`, so that a loop does not repeat it."""
        graph, before = self._reader(port.key)
        while graph is not beside.graph:
            before = self._owners[graph]
            assert before.graph is not None
            graph = before.graph
        if before is None:
            graph.append(node)
        else:
            graph.insert_before(before, node)
        return node.outputs[0]

    def _reader(self, use: Use) -> tuple[ir.Graph, ir.Node | None]:
        if use.node is None:
            return self._main, None
        node = self._nodes[use.node]
        assert node.graph is not None
        return (
            (node.graph, node) if use.body is None else (dict(_walk.bodies(node))[use.body], None)
        )

    def _round(self, value: ir.Value, dtype: ir.DataType) -> None:
        """Round a constant to half, and store it in `dtype`."""
        old: Any = _walk.constant_of(value)
        blobs, half = self.blobs, self._half.numpy()

        def chunks(_: int) -> Iterator[Any]:
            for array in arrays(old, blobs):
                with np.errstate(invalid="ignore"):  # A NaN stays one.
                    rounded = array.astype(half).astype(dtype.numpy(), copy=False)
                yield rounded.tobytes()

        new: Any
        if (index := _blobs.index_of(old)) is None:
            array = np.frombuffer(b"".join(chunks(1)), dtype.numpy())
            new = ir.tensor(array.reshape(old.shape.numpy()), name=old.name)
        else:
            blobs.append(_blobs.Blob(old.size * dtype.bitwidth // 8, chunks, origin=(index, dtype)))
            place = f"#{len(blobs) - 1}"
            new = ir.ExternalTensor(place, None, None, dtype, shape=old.shape, name=old.name)
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)
        if node := value.producer():
            node.attributes.clear()
            set_attribute(node, "value", new)
        else:
            value.const_value = new
        if value.type is not None:
            value.dtype = dtype


class TwinEditor(OnnxEditor):
    """Keeps the model in float32, and casts down and up wherever the converted one has half.

    ONNX Runtime's CPU provider computes most float16 nodes in float32 and hides their overflow. The
    twin rounds as a GPU does, and also runs where there is no bfloat16 arithmetic.
    """

    def store(self, value: Value) -> None:
        if value.size > _MOST_ROUNDED_ELEMENTS:
            self._round(self._values[value.key], FLOAT)
        else:
            self._halves.add(self._values[value.key])

    def lower(self, node: Node) -> None:
        self._halves.update(self._values[value.key] for value in node.outputs if value.tied)

    def handle(self, port: Port) -> ir.Value:
        value = super().handle(port)
        return self.cast(value, value in self._halves, port)

    def cast(self, handle: ir.Value, half: bool, port: Port) -> ir.Value:
        return self._cast(self._cast(handle, self._half, port), FLOAT, port) if half else handle

    def _is_half(self, value: ir.Value) -> bool:
        return False

    def _pass_name(self, old: ir.Value, new: ir.Value) -> None:
        """Its outputs are taken by position."""
