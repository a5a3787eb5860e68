"""A model's metadata. What an exporter recorded of the source code goes, and the rest is kept."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import Any

import onnx

from halfwise.conversion._onnx import _blobs

# These hold paths, lines of code, or the arguments of a call.
_TRACE_KEYS = {
    "pkg.torch.onnx.stack_trace",
    "pkg.torch.onnx.fx_node",
    "pkg.onnxscript.shape_inference_error",
}
# The TorchScript exporter writes in a node's doc string. A traced node gets a line for each frame.
_FRAME_END = re.compile(r"\(\d+\): [\w<>.]+$")
# A scripted node gets a heading, and source lines to the end.
_HEADING = re.compile(r'^(?:Serialized)?[ \t]*File "[^"\n]*", line \d+', re.MULTILINE)


def remove_traces(model: onnx.ModelProto) -> None:
    """Remove what PyTorch's exporters record of the code and the machine that made a model."""
    holders: list[Any] = [model, *(tensor for tensor, _ in _blobs.tensors(model))]
    for graph in _blobs.all_graphs(model):
        holders += [graph, *graph.node, *_values(graph)]
    for holder in holders:
        entries = holder.metadata_props
        if any(entry.key in _TRACE_KEYS for entry in entries):
            kept = [entry for entry in entries if entry.key not in _TRACE_KEYS]
            holder.ClearField("metadata_props")
            holder.metadata_props.extend(kept)
        if holder.doc_string and isinstance(holder, onnx.NodeProto):
            holder.doc_string = _without_trace(holder.doc_string)


def _without_trace(text: str | bytes) -> str:
    text = text if isinstance(text, str) else text.decode(errors="replace")
    lines = _HEADING.split(text, maxsplit=1)[0].splitlines(keepends=True)
    return "".join(line for line in lines if not _is_frame(line))


def _is_frame(line: str) -> bool:
    """Tell whether a line is like `/src/net.py(12): forward` or `<stdin>(1): <module>`."""
    if not (end := _FRAME_END.search(line)):
        return False
    file = line[: end.start()]
    return file.endswith((".py", ">")) or PureWindowsPath(file).root != ""


class ValueNotes:
    """What a model says of its values and tensors, to put back after an edit has replaced them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._values: dict[str, onnx.ValueInfoProto] = {}
        self._tensors: dict[str, Any] = {}
        self._quantization: dict[str, onnx.TensorAnnotation] = {}
        graphs = list(_blobs.graphs(model.graph))
        for graph in graphs:
            self._values |= {v.name: v for v in _values(graph) if _has_notes(v) or _denotes(v.type)}
            self._tensors |= {name: t for name, t in _tensors(graph) if _has_notes(t)}
            self._quantization |= {note.tensor_name: note for note in graph.quantization_annotation}
        if self:  # Two subgraphs may use one name for different values.
            counts = Counter(name for graph in graphs for name in _defined(graph))
            for notes in self._values, self._tensors, self._quantization:
                for name in [name for name in notes if counts[name] > 1]:
                    del notes[name]

    def __bool__(self) -> bool:
        return bool(self._values or self._tensors or self._quantization)

    def restore(self, model: onnx.ModelProto) -> None:
        for graph in _blobs.graphs(model.graph) if self else ():
            defined, described = _defined(graph), {value.name for value in _values(graph)}
            for name in defined:
                if name in self._values and name not in described:
                    graph.value_info.add(name=name)
            for value in _values(graph):
                if (source := self._values.get(value.name)) is not None:
                    _copy_notes(source, value)
                    _copy_denotations(source.type, value.type)
            for name, tensor in _tensors(graph):
                if name in self._tensors:
                    _copy_notes(self._tensors[name], tensor)
            annotated = {note.tensor_name for note in graph.quantization_annotation}
            missing = (name for name in defined if name not in annotated)
            graph.quantization_annotation.extend(filter(None, map(self._quantization.get, missing)))


def restore_nodes(source: onnx.GraphProto, graph: onnx.GraphProto, names: dict[str, str]) -> None:
    """Give a graph and its nodes the names and notes that they had before a change of opset.

    ONNX's converter replaces some nodes, such as `Upsample`, by unnamed ones with the same first
    input. `names` collects the old name of each value that those write.
    """
    _copy_notes(source, graph)
    by_name, kept = {node.name: node for node in source.node}, {node.name for node in graph.node}
    replaced, written = defaultdict(list), _defined(graph)
    for node in reversed(source.node):
        if node.name not in kept and node.input:
            replaced[node.input[0]].append(node)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        if (old := by_name.get(node.name)) is None:
            if not node.input or not replaced[node.input[0]]:
                continue
            old = replaced[node.input[0]].pop()
            if len(old.output) == len(node.output) == 1 and old.output[0] not in written:
                names[node.output[0]] = old.output[0]
                node.output[0] = old.output[0]
        node.name = old.name
        _copy_notes(old, node)
        attributes = {attribute.name: attribute for attribute in old.attribute}
        for attribute in node.attribute:
            if (before := attributes.get(attribute.name)) is not None:
                if before.doc_string:
                    attribute.doc_string = before.doc_string
                for pair in zip(_blobs.bodies(before), _blobs.bodies(attribute), strict=False):
                    restore_nodes(*pair, names)
    for value in _values(graph):
        value.name = names.get(value.name, value.name)


def _values(graph: Any) -> list[onnx.ValueInfoProto]:
    if isinstance(graph, onnx.FunctionProto):
        return [*graph.value_info]
    return [*graph.value_info, *graph.input, *graph.output]


def _tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Yield the initializers and the `value` attributes, each under the name of its value."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "value" and attribute.HasField("t") and node.output:
                yield node.output[0], attribute.t


def _defined(graph: onnx.GraphProto) -> dict[str, None]:
    given = [value.name for value in (*graph.input, *graph.initializer)]
    return dict.fromkeys([*given, *(name for node in graph.node for name in node.output)])


def _has_notes(message: Any) -> bool:
    return bool(message.doc_string or message.metadata_props)


def _copy_notes(source: Any, target: Any) -> None:
    if source.doc_string:
        target.doc_string = source.doc_string
    target.ClearField("metadata_props")
    target.metadata_props.extend(source.metadata_props)


def _denotes(kind: onnx.TypeProto) -> bool:
    return bool(kind.denotation) or any(size.denotation for size in kind.tensor_type.shape.dim)


def _copy_denotations(source: onnx.TypeProto, target: onnx.TypeProto) -> None:
    if source.denotation:
        target.denotation = source.denotation
    sizes = source.tensor_type.shape.dim, target.tensor_type.shape.dim
    for old, new in zip(*sizes, strict=False):
        if old.denotation:
            new.denotation = old.denotation
