"""Between protos and onnx-ir, with nothing lost on the way.

onnx-ir has no map type, which a classifier's `ZipMap` returns. And an edit that replaces a value or
a tensor need not carry its metadata over: whatever has its name at the end gets that back.
"""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from halfwise.conversion._logs import muted
from halfwise.conversion._onnx import _blobs, _metadata

# A value with such a type has none in onnx-ir, and keeps it in its metadata, under this key.
_KEY = "halfwise.type"
_NOTES = "halfwise.notes"
# onnx-ir logs the faults that it passes over. The checker then names those that matter.
_LOGGER = "onnx_ir"


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    for value in _values(proto):
        if _holds_map(value.type):
            value.metadata_props.add(key=_KEY, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    try:
        with muted(_LOGGER):
            model = ir.from_proto(proto)
    finally:
        _restore(proto)
    model.meta[_NOTES] = _metadata.ValueNotes(proto)
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    with muted(_LOGGER):
        _restore(proto := ir.to_proto(model))
    if notes := model.meta.get(_NOTES):
        notes.restore(proto)
    return proto


def _restore(proto: onnx.ModelProto) -> None:
    for value in _values(proto):
        for entry in [entry for entry in value.metadata_props if entry.key == _KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)


def _values(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    """Only another domain's ops make or read a map."""
    if any(opset.domain for opset in proto.opset_import):
        for graph in _blobs.graphs(proto.graph):
            yield from (*graph.input, *graph.value_info, *graph.output)


def _holds_map(kind: onnx.TypeProto) -> bool:
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, which).elem_type
    return which == "map_type"
