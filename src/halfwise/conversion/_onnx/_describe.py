"""From a tidy ONNX model to the planner's graph."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from halfwise.conversion._constants import inspect
from halfwise.conversion._graph import (
    BOUNDARY,
    GUESSED_DIMENSION,
    INPUT,
    OUTPUT,
    TIED_ROLES,
    Graph,
    Node,
    Role,
    Value,
)
from halfwise.conversion._onnx import _blobs, _fused, _ops, _walk
from halfwise.conversion._onnx._kernels import Kernels
from halfwise.conversion._onnx._tidy import Type
from halfwise.conversion._onnx._walk import FLOAT, is_op
from halfwise.conversion._products import sums_nothing
from halfwise.policy import PREFIX, torch_names

HALVES = {torch.float16: ir.DataType.FLOAT16, torch.bfloat16: ir.DataType.BFLOAT16}


class Use(NamedTuple):
    """An input of a node, or an output of one of its bodies or of the main graph."""

    node: str | None
    body: str | None
    position: int


def describe(
    model: ir.Model,
    types: dict[str, Type],
    blobs: list[_blobs.Blob],
    dtype: torch.dtype,
    kernels: Kernels | None,
) -> Graph:
    """Return the graph. Its keys are names, which hold in any copy of the model."""
    return _Describer(model, types, blobs, dtype, kernels).graph


def arrays(tensor: Any, blobs: list[_blobs.Blob]) -> Iterator[Any]:
    """Yield a tensor's elements in flat chunks."""
    if (index := _blobs.index_of(tensor)) is None:
        yield tensor.numpy().ravel()
    else:
        kind = tensor.dtype.numpy()
        yield from (np.frombuffer(c, kind) for c in blobs[index].chunks(kind.itemsize))


@functools.cache
def _formals(op_type: str, opset: int) -> tuple[list[str], list[str], dict[str, set[str]], bool]:
    """Return the type variables of an op's inputs and outputs, and the types that each allows."""
    schema = _walk.schema(op_type, opset)
    if schema is None:
        return [], [], {}, False
    allowed = {c.type_param_str: set(c.allowed_type_strs) for c in schema.type_constraints}
    alike = all(formal.is_homogeneous for formal in (*schema.inputs, *schema.outputs))
    return [f.type_str for f in schema.inputs], [f.type_str for f in schema.outputs], allowed, alike


class _Describer:
    def __init__(
        self,
        model: ir.Model,
        types: dict[str, Type],
        blobs: list[_blobs.Blob],
        dtype: torch.dtype,
        kernels: Kernels | None,
    ) -> None:
        self.graph = Graph()
        self._types, self._blobs, self._dtype = dict(types), blobs, dtype
        self._half, self._kernels = HALVES.get(dtype, FLOAT), kernels
        self._opset = model.opset_imports[""]
        self._values: dict[ir.Value, Value] = {}
        for value in model.graph.inputs:
            node = self.graph.add(Node(str(value.name), "input", INPUT))
            self.graph.write(node, self._value(value), tied=not value.is_initializer())
        self._body(model.graph)
        for position, value in enumerate(model.graph.outputs):
            node = self.graph.add(Node(str(value.name), "output", OUTPUT))
            self.graph.read(node, self._value(value), Role.TIED, Use(None, None, position))
        for source, described in self._values.items():
            self._complete(source, described)

    def _type(self, value: ir.Value | None) -> Type:
        return self._types.get(str(value and value.name), Type(0))

    def _value(self, value: ir.Value) -> Value:
        if value not in self._values:
            self._values[value] = Value(str(value.name), value.name, "other")
            self.graph.values.append(self._values[value])
        described = self._values[value]
        if described.kind == "other" and (element := self._type(value).element):
            described.kind = _kind(ir.DataType(element))
        return described

    def _complete(self, source: ir.Value, value: Value) -> None:
        _, shape, container = self._type(source)
        value.castable = container == "{}"
        if shape is not None:
            value.shape = tuple(GUESSED_DIMENSION if size is None else size for size in shape)
        is_cast = any(port.node.op == "to" for port in value.ports)
        if (value.kind == "float32" or is_cast) and (
            tensor := _walk.constant_of(source)
        ) is not None:
            value.shape = tuple(tensor.shape.numpy())
            if value.kind in ("float32", "float", "integer") and tensor.dtype.bitwidth >= 16:
                value.contents = inspect(arrays(tensor, self._blobs), self._dtype)

    def _body(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            self._value(value)
        for node in graph:
            if is_op(node, "Constant"):
                if (tensor := _walk.constant_of(node.outputs[0])) is not None:
                    self._types[str(node.outputs[0].name)] = Type(
                        tensor.dtype, tuple(tensor.shape.numpy())
                    )
            elif is_op(node, "If", "Loop", "Scan") and self._is_regular(node):
                self._control(node)
            else:
                self._plain(node)

    def _plain(self, source: ir.Node) -> None:
        op_type, inputs = source.op_type, source.inputs
        reads, writes, allowed, alike = _formals("" if source.domain else op_type, self._opset)
        formals = [*_zipped(inputs, reads), *_zipped(source.outputs, writes)]
        if alike:  # After an unknown op, inference gives up. A type variable still has one type.
            known = {f: self._type(v) for v, f in formals if self._type(v).element and f in allowed}
            for value, formal in formals:
                if formal in known and not self._type(value).element:
                    self._types[str(value.name)] = known[formal]._replace(shape=None)
        if is_op(source, "Cast"):
            self._types.setdefault(str(source.outputs[0].name), Type(source.attributes["to"].value))
        node = self.graph.add(self._node(source))
        roles = {} if source.domain else _ops.ROLES.get(op_type, {})
        if is_op(source, "Cast") and source.attributes["to"].value not in (self._half, FLOAT):
            roles = {0: Role.FIXED}
        if self._kernels and not source.domain:
            node.unserved = self._kernels.lack(op_type, self._opset, self._half)
        if roles.get(0) is Role.SHAPE and (given := inputs[0]):  # Its type still picks the kernel.
            if node.unserved:
                roles = {}
            elif reads and not self._allows_half(given, allowed[reads[0]]):
                roles = {0: Role.FIXED}
        fixed = [v for i, v in enumerate(inputs) if roles.get(i) in (Role.FIXED, Role.SHAPE)]
        fixed += _ops.fixed_outputs(source)
        tied = {(v, f) for v, f in formals if f in allowed}
        node.blocked = self._obstacle(source, [(v, allowed[f]) for v, f in tied if v not in fixed])
        for position, given in enumerate(inputs):
            if given is not None:
                role = roles.get(position, Role.TIED)
                is_variable = bool(reads) and reads[min(position, len(reads) - 1)] in allowed
                if role is not Role.SHAPE and (node.blocked or not is_variable):
                    role = Role.FIXED
                self.graph.read(node, self._value(given), role, Use(source.name, None, position))
        for name, body in _walk.bodies(source):
            self._body(body)
            for position, value in enumerate(body.outputs):
                self.graph.read(
                    node, self._value(value), Role.FIXED, Use(source.name, name, position)
                )
        is_float = any(port.role in TIED_ROLES for port in node.ports[:1])
        if is_float and _fused.inner_of(source, self._opset):
            node.inner = Value(f"the inside of {source.name}", _ops.Inside(node.key), "float32")
        variables = {value for value, _ in tied}
        for value in source.outputs:
            is_tied = value in variables and value not in fixed and not node.blocked
            if value.name:
                self.graph.write(node, self._value(value), is_tied)

    def _node(self, source: ir.Node) -> Node:
        op_type, attributes = source.op_type, source.attributes
        label = f"{source.domain}::{op_type}" if source.domain else op_type
        node = Node(str(source.name), label, "", source.name, paths=_ops.paths(source))
        if source.domain or _walk.schema(op_type, self._opset) is None:
            node.op = "bucketize" if op_type.startswith(_ops.CHOOSERS) else ""
            return node
        shapes = [self._type(value).shape for value in source.inputs[:2]]
        rank = next((len(shape) - 2 for shape in shapes if shape and 3 <= len(shape) <= 5), 2)
        node.op, *aliases = torch_names(op_type, rank) or [""]
        if op_type == "MatMul" and self._is_matrix(source.inputs[1]):
            aliases.append("linear")
        if "Scatter" in op_type and attributes.get_string("reduction", "none") in ("add", "mul"):
            node.op, aliases = "scatter_add", [node.op, *aliases]
        if op_type == "MatMul" and shapes[0]:
            node.depth = shapes[0][-1]
        if op_type == "Einsum" and len(source.inputs) > 1:
            node.depth = 1 if sums_nothing(attributes["equation"].as_string()) else None
        if op_type == "Shrink" and attributes.get_float("bias", 0.0) != attributes.get_float(
            "lambd", 0.5
        ):
            node.op, aliases = "hardshrink", [node.op]
        is_nearest = op_type == "GridSample" and attributes.get_string("mode") == "nearest"
        node.snaps = is_nearest or op_type == "MaxRoiPool"
        node.aliases, node.judge = (*aliases, PREFIX + op_type), _ops.judge(source)
        node.literals = _ops.literals(source)
        return node

    def _is_matrix(self, value: ir.Value | None) -> bool:
        """Tell whether this is a linear layer's weight, transposed or not."""
        writer = value and value.producer()
        if writer and is_op(writer, "Transpose", "Identity"):
            value = writer.inputs[0]
        return value is not None and _walk.constant_of(value) is not None

    def _obstacle(self, node: ir.Node, tied: list[tuple[ir.Value, set[str]]]) -> str | None:
        """Say why a node cannot run in half, if it has to do with float32 at all."""
        roles = _ops.ROLES.get(node.op_type, {})
        read = [v for i, v in enumerate(node.inputs) if v and roles.get(i) is not Role.SHAPE]
        elements = {self._type(value).element for value in (*read, *node.outputs) if value.name}
        if node.domain or _walk.schema(node.op_type, self._opset) is None:
            return "the op is unknown" if elements & {0, FLOAT} else None
        if FLOAT not in elements and (0 not in elements or node.op_type in ("Shape", "Size")):
            return None
        if node.op_type in _ops.RANDOM:
            return "draws random numbers"
        if node.op_type == "Einsum" and len(node.inputs) > 2 and self._dtype == torch.float16:
            return "its partial products cannot be measured"
        # ONNX defines MeanVarianceNormalization with a float32 constant, whatever the type.
        if not torch_names(node.op_type) or is_op(node, "CastLike", "MeanVarianceNormalization"):
            return "the op has no rule for half"
        for value, allowed in tied:
            if (
                not self._type(value).element
                and "tensor(float)" in allowed
                and node.op_type != "Cast"
            ):
                return "its types are unknown, after an unknown op"
            if not self._allows_half(value, allowed):
                return f"the op takes no {self._half.name.lower()} in opset {self._opset}"
        return None

    def _allows_half(self, value: ir.Value, allowed: set[str]) -> bool:
        element, _, container = self._type(value)
        return element != FLOAT or container.format(f"tensor({self._half.name.lower()})") in allowed

    def _is_regular(self, node: ir.Node) -> bool:
        bodies = [body for _, body in _walk.bodies(node)]
        extra = int(node.op_type == "Loop")
        inputs = 0 if node.op_type == "If" else len(node.inputs)
        shapes = {(len(body.inputs), len(body.outputs) - extra) for body in bodies}
        return shapes == {(inputs, len(node.outputs))}

    def _control(self, source: ir.Node) -> None:
        """Give each value that enters or leaves a body a node, which fixes one type for it."""
        bodies, name = dict(_walk.bodies(source)), str(source.name)
        allowed = _formals(source.op_type, self._opset)[2]["V"]
        first = {"If": 1, "Loop": 2, "Scan": 0}[source.op_type]
        carried = len(source.inputs) - first - source.attributes.get_int("num_scan_inputs", 0)

        def cross(node: Node, value: ir.Value | None, use: Use | None = None) -> None:
            if value is None or not value.name:
                return
            if not self._type(value).element or not self._allows_half(value, allowed):
                node.blocked = f"{source.op_type} cannot carry it in half"
            if use:
                self.graph.read(node, self._value(value), Role.TIED, use)
            else:
                self.graph.write(node, self._value(value))

        entries = []
        for position, value in enumerate(source.inputs):
            entries.append(node := self.graph.add(Node(name, source.op_type, BOUNDARY)))
            cross(node, value, Use(name, None, position))
            if "body" in bodies:
                cross(node, bodies["body"].inputs[position])
        for body in bodies.values():
            self._body(body)
        exits = entries[first : first + carried]
        exits += [
            self.graph.add(Node(name, source.op_type, BOUNDARY)) for _ in source.outputs[carried:]
        ]
        for key, body in bodies.items():
            skipped = int(source.op_type == "Loop")
            for position, node in enumerate(exits, skipped):
                cross(node, body.outputs[position], Use(name, key, position))
        for node, value in zip(exits, source.outputs, strict=True):
            cross(node, value)


def _zipped(values: Sequence[ir.Value | None], formals: list[str]) -> list[tuple[ir.Value, str]]:
    """Pair values with their type variables. The last may stand for any number of them."""
    present = [(i, value) for i, value in enumerate(values) if value is not None and value.name]
    return [(value, formals[min(i, len(formals) - 1)]) for i, value in present if formals]


def _kind(element: ir.DataType) -> str:
    if element == FLOAT:
        return "float32"
    if element.is_floating_point():
        return "float"
    return "bool" if element == ir.DataType.BOOL else "integer" if element.is_integer() else "other"
