"""Making a model also return the largest finite magnitude of each of its values."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from halfwise.conversion._onnx import _fused, _walk
from halfwise.conversion._onnx._ops import Inside
from halfwise.conversion._onnx._walk import FLOAT, is_op

UNSEEN = -1.0  # The magnitude of a value in a body that did not run.

_INFINITY, _ZERO = np.array(np.inf, np.float32), np.array(0, np.float32)

Key = str | Inside


def add_probes(model: ir.Model, wanted: Collection[Key]) -> tuple[list[Key], list[str]]:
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
    def __init__(self, model: ir.Model, wanted: Collection[Key]) -> None:
        self._wanted, self._names = wanted, _walk.Names(model.graph)
        self._opset = model.opset_imports[""]

    def add(self, graph: ir.Graph, op: str, inputs: Sequence[ir.Value], **attrs: Any) -> ir.Value:
        graph.append(node := self._names.node("probe", op, inputs, **attrs))
        return node.outputs[0]

    def vector(self, graph: ir.Graph) -> tuple[ir.Value, list[Key]]:
        """Return the magnitudes in a graph and its bodies, and whose they are."""
        nodes = list(graph)
        graph.remove(nodes)
        add = _Builder(self, graph, self._opset)
        parts, names = [self._unseen(graph, 1)], list[Key]([""])

        def record(key: Key, value: ir.Value) -> None:
            parts.append(add("Reshape", add.peak(value), np.array([1], np.int64)))
            names.append(key)

        # Straight after its writer, so that the runtime can free each value as early as before.
        def measure(values: Sequence[ir.Value]) -> None:
            for value in (value for value in values if value.name in self._wanted):
                record(str(value.name), value)

        measure(graph.inputs)
        for node in nodes:
            graph.append(node)
            measure(node.outputs)
            if (key := Inside(str(node.name))) in self._wanted:
                record(key, _fused.inner_of(node, self._opset)(node, add))  # type: ignore[misc]
            if is_op(node, "If", "Loop", "Scan"):
                part, inner = self._branches(node) if node.op_type == "If" else self._loop(node)
                parts.append(part)
                names += inner
        return _typed(self.add(graph, "Concat", parts, axis=0), len(names)), names

    def _branches(self, node: ir.Node) -> tuple[ir.Value, list[Key]]:
        bodies = [body for _, body in _walk.bodies(node)]
        found = [self.vector(body) for body in bodies]
        names = [name for _, inner in found for name in inner]
        for body in bodies:
            parts = [v if v.graph is body else self._unseen(body, len(inner)) for v, inner in found]
            body.outputs.append(_typed(self.add(body, "Concat", parts, axis=0), len(names)))
        return self._new_output(node), names

    def _loop(self, node: ir.Node) -> tuple[ir.Value, list[Key]]:
        body, graph = node.attributes["body"].as_graph(), node.graph
        assert graph is not None
        vector, names = self.vector(body)
        body.outputs.append(vector)
        for name in {"scan_output_axes", "scan_output_directions"} & set(node.attributes):
            _walk.set_attribute(node, name, [*node.attributes[name].as_ints(), 0])
        steps = [self._new_output(node), self._unseen(graph, 1, len(names))]  # It may not run.
        rows = self.add(graph, "Concat", steps, axis=0)
        return _Builder(self, graph, self._opset).reduce("ReduceMax", rows, 0), names

    def _new_output(self, node: ir.Node) -> ir.Value:
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = self._names.fresh("probe")
        return node.outputs[-1]

    def _unseen(self, graph: ir.Graph, *shape: int) -> ir.Value:
        return self.add(graph, "Constant", [], value=ir.tensor(np.full(shape, UNSEEN, np.float32)))


class _Builder:
    """Appends nodes to one graph. An array stands for a constant, which is made once."""

    def __init__(self, prober: _Prober, graph: ir.Graph, opset: int) -> None:
        self._add, self._opset = functools.partial(prober.add, graph), opset
        self._constants: dict[str, ir.Value] = {}

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self._add(op, [*map(self._value, inputs)], **attributes)

    def reduce(self, op: str, value: ir.Value, axis: int) -> ir.Value:
        if self._opset < 18:
            return self(op, value, axes=[axis], keepdims=0)
        return self(op, value, np.array([axis], np.int64), keepdims=0)

    def peak(self, value: ir.Value) -> ir.Value:
        size = self("Abs", value)
        finite = self("Where", self("Less", size, _INFINITY), size, _ZERO)
        # An empty tensor's maximum is -inf, which would be read as a body that did not run.
        return self("Max", self("ReduceMax", finite, keepdims=0), _ZERO)

    def _value(self, given: Any) -> ir.Value:
        if isinstance(given, ir.Value):
            return given
        if (key := f"{given.dtype} {given.tolist()}") not in self._constants:
            self._constants[key] = self._add("Constant", [], value=ir.tensor(given))
        return self._constants[key]


def _typed(vector: ir.Value, length: int) -> ir.Value:
    vector.dtype, vector.shape = FLOAT, ir.Shape([length])
    return vector
