"""Putting a model into the form that the other passes expect. What it computes does not change.

Afterwards it has no functions; its nodes are in order; every node and value has a name of its own;
its large constants are initializers of the main graph; and no `Cast` is to the type it reads.
"""

import contextlib
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from halfwise._core import first_line
from halfwise.conversion._onnx import _blobs, _inference, _inline, _metadata, _serde, _walk
from halfwise.conversion._onnx._kernels import Kernels
from halfwise.conversion._onnx._walk import FLOAT, is_op

# The nodes that we add need opset 9. From opset 22, convolutions and LSTMs take bfloat16.
_OLDEST_OPSET, _USUAL_OPSET, _BFLOAT16_OPSET = 9, 13, 22


class Type(NamedTuple):
    element: int  # 0 if unknown
    shape: tuple[int | None, ...] | None = None
    container: str = "{}"  # as in a schema: "seq({})"


def tidied(
    skeleton: onnx.ModelProto, half: ir.DataType, kernels: Kernels | None, notes: list[str]
) -> tuple[onnx.ModelProto, dict[str, Type]]:
    """Return the tidy model, and the type of each value that has a known one."""
    model = _serde.from_proto(_inline.inlined(skeleton))
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    model.opset_imports.setdefault("", _USUAL_OPSET)
    _fix_weights(model, notes)
    model.graph.sort()
    _check(model)
    model = _upgraded(model, half, kernels, notes)
    _name(model.graph)
    _hoist(model.graph)
    types = _inferred(_serde.to_proto(model))
    _simplify(model.graph, types)
    tidy = _serde.to_proto(model)
    # `_hoist` passes over a malformed constant, whose data would then be written for each call.
    held = [i for tensor, _ in _blobs.tensors(tidy) if (i := _blobs.index_of(tensor)) is not None]
    if len(set(held)) < len(held):
        raise ValueError("it is not valid ONNX: a function has a malformed constant.")
    return tidy, types


def _fix_weights(model: ir.Model, notes: list[str]) -> None:
    """Old exporters list every weight as an input, which would have to keep its type."""
    graph = model.graph
    listed = [value for value in graph.inputs if value.is_initializer()]
    is_habit = model.ir_version < 4 or len(listed) == len(graph.initializers) > 1
    if listed and is_habit:
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        notes.append("The weights were also listed as inputs. They no longer are.")
    model.ir_version = max(model.ir_version, 4)


def _check(model: ir.Model) -> None:
    """Run ONNX's checker, but let pass what runtimes do: their own ops, and unstated shapes."""
    proto, opset = _serde.to_proto(model), model.opset_imports[""]
    data = proto.SerializeToString()
    for value in (*proto.graph.input, *proto.graph.output):
        if not value.HasField("type") or value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()
    proto.graph.name = proto.graph.name or "graph"
    proto.ir_version = min(proto.ir_version, onnx.IR_VERSION)
    proto.opset_import.add(domain="unknown", version=1)
    for graph in _blobs.graphs(proto.graph):
        for node in graph.node:
            if not node.domain and _walk.schema(node.op_type, opset) is None:
                node.domain = "unknown"
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        raise ValueError(f"it is not valid ONNX: {' '.join(str(error).split())[:400]}") from None
    _inference.check(proto, data)


def _upgraded(
    model: ir.Model, half: ir.DataType, kernels: Kernels | None, notes: list[str]
) -> ir.Model:
    opset = model.opset_imports[""]
    ops = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    if opset == 8 and "Scan" in ops:
        return model  # ONNX's converter would drop its batch dimension.
    targets = [_USUAL_OPSET] if opset < _OLDEST_OPSET else []
    lost = ops.intersection(kernels.lost_in_22 if kernels else ())
    if half == ir.DataType.BFLOAT16 and opset < _BFLOAT16_OPSET:
        gains = {o for o in ops if _takes_bfloat16(o, _BFLOAT16_OPSET) > _takes_bfloat16(o, opset)}
        pays = "Conv" in gains if lost else bool(gains)
        targets = [_BFLOAT16_OPSET] * pays + [_USUAL_OPSET] * (opset < _USUAL_OPSET)
    elif opset == 11 and kernels and "Clip" in ops and kernels.lack("Clip", opset, half):
        targets = [12]  # That step changes no op's meaning. The one from 10 rewrites many.
    if not targets:
        return model
    _name(model.graph)  # The converter drops metadata, and names are how it is put back.
    fault, before = None, _serde.to_proto(model)
    for target in targets:
        try:
            proto = onnx.version_converter.convert_version(before, target)
        except Exception as error:  # It raises many kinds.
            fault = first_line(error)
            continue
        _metadata.restore_nodes(before.graph, proto.graph, {})
        _metadata.ValueNotes(before).restore(proto)
        model.graph = _serde.from_proto(proto).graph
        model.ir_version = max(model.ir_version, 10 if target == _BFLOAT16_OPSET else 7)
        return model
    if _USUAL_OPSET in targets:
        raise ValueError(f"its opset, {opset}, is too old, and could not be raised: {fault}")
    notes.append(f"More ops take {half.name.lower()} in opset {targets[0]}, but: {fault}")
    return model


def _takes_bfloat16(op_type: str, opset: int) -> bool:
    schema = _walk.schema(op_type, opset)
    constraints = schema.type_constraints if schema else ()
    return any("tensor(bfloat16)" in constraint.allowed_type_strs for constraint in constraints)


def _name(graph: ir.Graph) -> None:
    names = _walk.Names(graph)
    seen_values: set[str | None] = set()
    seen_nodes: set[str | None] = {None, ""}
    for inner in _walk.graphs(graph):
        inner.name = inner.name or "graph"
        for value in _walk.own_values(inner):
            if value.name in seen_values:
                value.name = names.fresh(str(value.name))
            seen_values.add(value.name)
        for node in inner:
            if node.name in seen_nodes:
                node.name = names.fresh(node.name or node.op_type)
            seen_nodes.add(node.name)


def _hoist(main: ir.Graph) -> None:
    names = _walk.Names(main)
    # Each call of a function has a copy of its constants' nodes, and all read one blob.
    by_blob: dict[int, ir.Value] = {}
    for graph in _walk.graphs(main):
        for value in _walk.own_values(graph):
            tensor, node = _walk.constant_of(value), value.producer()
            if graph is main and not node:
                continue
            if tensor is None or (index := _blobs.index_of(tensor)) is None:
                continue
            name = str(value.name)
            if value.is_graph_output():
                name = names.fresh(name)
            if (hoisted := by_blob.get(index)) is None:
                hoisted = by_blob[index] = _initializer(name, tensor, [value, node or value])
                main.register_initializer(hoisted)
            if value.is_graph_output():
                graph.append(copy := names.node(name, "Identity", [hoisted]))
                copy.outputs[0].name, copy.outputs[0].shape = value.name, value.shape
                copy.outputs[0].type = value.type
                graph.outputs[:] = [copy.outputs[0] if v is value else v for v in graph.outputs]
            value.replace_all_uses_with(hoisted)
            if node:
                graph.remove(node, safe=True)
            else:
                del graph.initializers[str(value.name)]


def _initializer(name: str, tensor: Any, replaced: list[ir.Value | ir.Node]) -> ir.Value:
    """Return a value that holds the tensor, and the metadata of what it replaces."""
    value = ir.Value(name=name, const_value=tensor, shape=ir.Shape(tensor.shape.numpy()))
    value.dtype = tensor.dtype
    value.doc_string = "\n".join(dict.fromkeys(filter(None, (r.doc_string for r in replaced))))
    for source in replaced:
        value.metadata_props.update(source.metadata_props)
    return value


def _inferred(proto: onnx.ModelProto) -> dict[str, Type]:
    # Inference is only a help: what it leaves unknown is worked out later, or stays in float32.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=False)
    types: dict[str, Type] = {}
    for graph in _blobs.graphs(proto.graph):
        types |= {t.name: Type(t.data_type, tuple(t.dims)) for t in graph.initializer}
        for value in (*graph.value_info, *graph.output, *graph.input):
            if (found := _type(value.type)).element:
                types[value.name] = found
    return types


def _type(proto: Any, container: str = "{}") -> Type:
    for field, word in ("sequence_type", "seq({})"), ("optional_type", "optional({})"):
        if proto.HasField(field):
            return _type(getattr(proto, field).elem_type, container.format(word))
    tensor = proto.tensor_type
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
        for d in tensor.shape.dim
    )
    return Type(tensor.elem_type, tuple(sizes) if tensor.HasField("shape") else None, container)


def _simplify(graph: ir.Graph, types: dict[str, Type]) -> None:
    """State the types that nodes take from their inputs, and drop casts that do nothing."""

    def element(value: ir.Value | None) -> int:
        return types.get(str(value and value.name), Type(0)).element

    for node in list(graph.all_nodes()):
        if is_op(node, "CastLike") and (target := element(node.inputs[1])):
            node.op_type = "Cast"
            node.resize_inputs(1)
            _walk.set_attribute(node, "to", target)
        is_like = is_op(node, "EyeLike", "RandomNormalLike", "RandomUniformLike")
        if is_like and "dtype" not in node.attributes and element(node.inputs[0]):
            _walk.set_attribute(node, "dtype", element(node.inputs[0]))
        if is_op(node, "Cast") and element(node.inputs[0]) == FLOAT == node.attributes["to"].value:
            bypass(node)


def bypass(node: ir.Node) -> None:
    """Remove a cast that does nothing."""
    assert node.graph is not None
    if node.outputs[0].is_graph_output():
        node.op_type = "Identity"
        node.attributes.clear()
    else:
        node.outputs[0].replace_all_uses_with(node.inputs[0])  # type: ignore[arg-type]
        node.graph.remove(node, safe=True)
