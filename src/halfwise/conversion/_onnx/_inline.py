"""Replacing each call of a model's own function by the function's nodes.

It writes each node once. The inliner in onnx-ir takes quadratic time, and the one in ONNX loses a
call's metadata, which names the module that it came from. `_limits` has checked the model.
"""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import onnx

from halfwise.conversion._onnx import _blobs, _walk

Key = tuple[str, str, str]


def functions(model: onnx.ModelProto) -> dict[Key, onnx.FunctionProto]:
    return {(_domain(f), f.name, f.overload): f for f in model.functions}


def callee(node: onnx.NodeProto) -> Key:
    return _domain(node), node.op_type, node.overload


def names_in(graph: Any) -> Iterator[str]:
    """Yield a value's name for each place where a graph or a function has it."""
    if isinstance(graph, onnx.FunctionProto):
        yield from (*graph.input, *graph.output)
    else:
        yield from (v.name for v in (*graph.input, *graph.output, *graph.initializer))
        for note in graph.quantization_annotation:
            yield from (note.tensor_name, *(p.value for p in note.quant_parameter_tensor_names))
    yield from (value.name for value in graph.value_info)
    for node in graph.node:
        yield from (*node.input, *node.output)
        yield from (s.tensor_name for c in node.device_configurations for s in c.sharding_spec)


def passed_through(function: onnx.FunctionProto) -> set[int]:
    """Return the outputs that are also an input or an earlier output, and need an `Identity`."""
    seen, found = set(function.input), set()
    for position, name in enumerate(function.output):
        if name in seen:
            found.add(position)
        seen.add(name)
    return found


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model without functions. The one given is left as it is."""
    if not model.functions:
        return model
    result = onnx.ModelProto(**_fields(model, "graph", "functions", "opset_import"))
    inliner = _Inliner(model)
    inliner.copy_graph(model.graph, result.graph, None)
    for domain, version in inliner.opsets.items():
        result.opset_import.add(domain=domain, version=version)
    return result


class _Caller(NamedTuple):
    """What the nodes of a function take from one call of it."""

    names: ChainMap[str, str]
    attributes: Mapping[str, onnx.AttributeProto]
    metadata: Mapping[str, str]

    def name(self, name: str) -> str:
        try:
            return name and self.names[name]
        except KeyError:
            raise ValueError(f"a function reads {name!r}, which it does not define.") from None


class _Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


class _Inliner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.opsets = {_domain(opset): opset.version for opset in model.opset_import}
        self._functions = functions(model)
        graphs = list(_blobs.graphs(model.graph))
        self._values = _Names(name for graph in graphs for name in names_in(graph))
        self._nodes = _Names(node.name for graph in graphs for node in graph.node)

    def copy_graph(self, source: Any, graph: onnx.GraphProto, call: _Caller | None) -> None:
        graph.CopyFrom(onnx.GraphProto(**_fields(source, "node", "value_info")))
        if call:
            given = [value.name for value in (*source.input, *source.initializer)]
            own = self._renamed([*given, *_written(source)])
            call = call._replace(names=call.names.new_child(own))
            for value in (*graph.input, *graph.output, *graph.initializer):
                value.name = call.name(value.name)
            for note in graph.quantization_annotation:
                note.tensor_name = call.names.get(note.tensor_name, "")
                for parameter in note.quant_parameter_tensor_names:
                    parameter.value = call.names.get(parameter.value, "")
        self._copy_nodes(source, graph, call)

    def _copy_nodes(self, source: Any, graph: onnx.GraphProto, call: _Caller | None) -> None:
        for node in source.node:
            if (function := self._functions.get(callee(node))) is not None:
                self._inline(node, function, graph, call)
            else:
                self._copy_node(node, graph, call)
        # Of two descriptions of a value the later counts, and that should be the caller's.
        formals = set(source.input) if isinstance(source, onnx.FunctionProto) else ()
        for value in source.value_info:
            if not call or (value.name in call.names and value.name not in formals):
                graph.value_info.append(value)
                graph.value_info[-1].name = call.name(value.name) if call else value.name

    def _copy_node(self, source: Any, graph: onnx.GraphProto, call: _Caller | None) -> None:
        node = graph.node.add(**_fields(source, "attribute"))
        if call:
            node.name = self._nodes.fresh(source.name or "node")
            node.input[:] = map(call.name, source.input)
            node.output[:] = map(call.name, source.output)
            own = {entry.key for entry in source.metadata_props}
            for key, value in call.metadata.items():
                if key not in own:
                    node.metadata_props.add(key=key, value=value)
            for spec in (s for c in node.device_configurations for s in c.sharding_spec):
                spec.tensor_name = call.name(spec.tensor_name)
        for name, attribute in _bound(source, call):
            if not _blobs.bodies(attribute):
                node.attribute.append(attribute)
                node.attribute[-1].name = name
                continue
            copy = node.attribute.add(**_fields(attribute, "g", "graphs"))
            if attribute.HasField("g"):
                self.copy_graph(attribute.g, copy.g, call)
            for body in attribute.graphs:
                self.copy_graph(body, copy.graphs.add(), call)

    def _inline(self, node: Any, function: Any, graph: Any, outer: _Caller | None) -> None:
        self._import(function)
        inputs = [*map(outer.name if outer else str, node.input)]
        outputs = [*map(outer.name if outer else str, node.output)]
        if any(inputs[len(function.input) :]) or any(outputs[len(function.output) :]):
            raise ValueError(f"a call of {function.name!r} has too many inputs or outputs.")
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        results = [*enumerate(zip(function.output, outputs, strict=False))]
        copied = passed_through(function)
        names |= {formal: actual for i, (formal, actual) in results if actual and i not in copied}
        names |= self._renamed(name for name in _written(function) if name not in names)
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        metadata = {**(outer.metadata if outer else {})}
        metadata |= {entry.key: entry.value for entry in node.metadata_props}
        call = _Caller(ChainMap(names), defaults | dict(_bound(node, outer)), metadata)
        start = len(graph.node)
        self._copy_nodes(function, graph, call)
        for position, (formal, actual) in results:
            if actual and position in copied:
                copy = onnx.NodeProto(op_type="Identity", input=[formal])
                self._copy_node(copy, graph, call)
                graph.node[-1].output.append(actual)
        if node.doc_string and len(graph.node) > start:
            last = graph.node[-1]
            last.doc_string = "\n".join(filter(None, (node.doc_string, last.doc_string)))

    def _import(self, function: onnx.FunctionProto) -> None:
        for opset in function.opset_import:
            version = self.opsets.setdefault(_domain(opset), opset.version)
            if version != opset.version and (
                _domain(opset)
                or _revisions(function, version) != _revisions(function, opset.version)
            ):
                raise ValueError(
                    f"the function {function.name!r} has version {opset.version} of the opset "
                    f"{opset.domain or 'ai.onnx'}, but the model has {version}."
                )

    def _renamed(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self._values.fresh(name) for name in dict.fromkeys(names) if name}


def _bound(node: onnx.NodeProto, call: _Caller | None) -> Iterator[tuple[str, onnx.AttributeProto]]:
    """Yield a node's attributes by name. A reference to one that was not given is left out."""
    for attribute in node.attribute:
        if not call or not attribute.ref_attr_name:
            yield attribute.name, attribute
        elif attribute.ref_attr_name in call.attributes:
            yield attribute.name, call.attributes[attribute.ref_attr_name]


def _revisions(function: onnx.FunctionProto, opset: int) -> list[int | None]:
    """Return when each standard op last changed. Two opsets are alike if all of these are."""
    nodes = (node for graph in _blobs.graphs(function) for node in graph.node if not _domain(node))
    schemas = (_walk.schema(node.op_type, opset) for node in nodes)
    return [schema.since_version if schema else None for schema in schemas]


def _written(graph: Any) -> Iterator[str]:
    return (name for node in graph.node for name in node.output)


def _domain(message: Any) -> str:
    return "" if message.domain == "ai.onnx" else message.domain


def _fields(message: Any, *left_out: str) -> dict[str, Any]:
    return {
        field.name: value for field, value in message.ListFields() if field.name not in left_out
    }
