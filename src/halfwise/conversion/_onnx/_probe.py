"""Making a model also return the largest finite magnitude of each of its values."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from halfwise.conversion._onnx import _walk
from halfwise.conversion._onnx._walk import FLOAT, is_op

UNSEEN = -1.0  # The magnitude of a value in a body that did not run.


def add_probes(model: ir.Model, wanted: Collection[str]) -> tuple[list[str], list[str]]:
    """Add outputs: a vector of magnitudes, then shapes. Return the values that each is about."""
    prober = _Prober(model, wanted)
    shaped = [value for value in _walk.own_values(model.graph) if value.name in wanted]
    vector, measured = prober.vector(model.graph)
    shapes = [prober.add(model.graph, "Shape", [value]) for value in shaped]
    for shape in shapes:
        shape.dtype = ir.DataType.INT64
    model.graph.outputs.extend([vector, *shapes])
    return measured, [str(value.name) for value in shaped]


class _Prober:
    def __init__(self, model: ir.Model, wanted: Collection[str]) -> None:
        self._wanted, self._names = wanted, _walk.Names(model.graph)
        self._main, self._opset = model.graph, model.opset_imports[""]

    def add(self, graph: ir.Graph, op: str, inputs: Sequence[ir.Value], **attrs: Any) -> ir.Value:
        graph.append(node := self._names.node("probe", op, inputs, **attrs))
        return node.outputs[0]

    def vector(self, graph: ir.Graph) -> tuple[ir.Value, list[str]]:
        """Return the magnitudes in a graph and its bodies, and whose they are."""
        nodes = list(graph)
        graph.remove(nodes)
        constants = [np.array(np.inf, np.float32), np.array(0, np.float32), np.array([1], np.int64)]
        infinity, zero, one = (self._constant(graph, array) for array in constants)
        parts, names = [self._unseen(graph, 1)], [""]

        # Straight after its writer, so that the runtime can free each value as early as before.
        def measure(values: Sequence[ir.Value]) -> None:
            for value in (value for value in values if value.name in self._wanted):
                size = self.add(graph, "Abs", [value])
                is_finite = self.add(graph, "Less", [size, infinity])
                finite = self.add(graph, "Where", [is_finite, size, zero])
                largest = self.add(graph, "ReduceMax", [finite], keepdims=0)
                if graph is not self._main:  # An empty tensor's is -inf, and it did run.
                    largest = self.add(graph, "Max", [largest, zero])
                parts.append(self.add(graph, "Reshape", [largest, one]))
                names.append(str(value.name))

        measure(graph.inputs)
        for node in nodes:
            graph.append(node)
            measure(node.outputs)
            if is_op(node, "If", "Loop", "Scan"):
                part, inner = self._branches(node) if node.op_type == "If" else self._loop(node)
                parts.append(part)
                names += inner
        return _typed(self.add(graph, "Concat", parts, axis=0), len(names)), names

    def _branches(self, node: ir.Node) -> tuple[ir.Value, list[str]]:
        bodies = [body for _, body in _walk.bodies(node)]
        found = [self.vector(body) for body in bodies]
        names = [name for _, inner in found for name in inner]
        for body in bodies:
            parts = [v if v.graph is body else self._unseen(body, len(inner)) for v, inner in found]
            body.outputs.append(_typed(self.add(body, "Concat", parts, axis=0), len(names)))
        return self._new_output(node), names

    def _loop(self, node: ir.Node) -> tuple[ir.Value, list[str]]:
        body, graph = node.attributes["body"].as_graph(), node.graph
        assert graph is not None
        vector, names = self.vector(body)
        body.outputs.append(vector)
        for name in {"scan_output_axes", "scan_output_directions"} & set(node.attributes):
            _walk.set_attribute(node, name, [*node.attributes[name].as_ints(), 0])
        steps = [self._new_output(node), self._unseen(graph, 1, len(names))]  # It may not run.
        rows = self.add(graph, "Concat", steps, axis=0)
        if self._opset < 18:
            return self.add(graph, "ReduceMax", [rows], axes=[0], keepdims=0), names
        axes = self._constant(graph, np.array([0], np.int64))
        return self.add(graph, "ReduceMax", [rows, axes], keepdims=0), names

    def _new_output(self, node: ir.Node) -> ir.Value:
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = self._names.fresh("probe")
        return node.outputs[-1]

    def _unseen(self, graph: ir.Graph, *shape: int) -> ir.Value:
        return self._constant(graph, np.full(shape, UNSEEN, np.float32))

    def _constant(self, graph: ir.Graph, array: Any) -> ir.Value:
        return self.add(graph, "Constant", [], value=ir.tensor(array))


def _typed(vector: ir.Value, length: int) -> ir.Value:
    vector.dtype, vector.shape = FLOAT, ir.Shape([length])
    return vector
