"""Reading an ONNX model, and refusing a damaged one."""

from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from halfwise.conversion._onnx import _blobs, _limits, _metadata, _sparse
from halfwise.conversion._onnx._blobs import Blob

# Protocol buffers allow no more.
MAX_FILE_BYTES = (1 << 31) - 1
_PARSER_DEPTH = 100


class Original(NamedTuple):
    skeleton: onnx.ModelProto
    blobs: list[Blob]
    files: list[Path]  # the model's own, then its external data
    size: int


def read(model: onnx.ModelProto | Path) -> Original:
    """Return a copy of a model, without its exporter's traces. A fault is a `ValueError`."""
    path = model if isinstance(model, Path) else None
    if isinstance(model, Path):
        if (size := model.stat().st_size) > MAX_FILE_BYTES:
            raise ValueError("an ONNX file may take 2 GiB. A larger model needs external data.")
        proto = _parsed(model.read_bytes())
        _limits.check_nesting(proto)
    else:
        _limits.check_nesting(model)
        proto = onnx.ModelProto()
        proto.CopyFrom(model)
    if not proto.HasField("graph") or not proto.graph.output or not proto.opset_import:
        raise ValueError("it is truncated, or not an ONNX model: it has no graph or no opset.")
    _metadata.remove_traces(proto)
    _sparse.densify(proto)
    blobs, files = _blobs.take_out(proto, path)
    _limits.check_expansion(proto)
    # A cleared field keeps its memory for as long as its message lives.
    skeleton = _parsed(proto.SerializeToString())
    if path is None:
        return Original(skeleton, blobs, [], skeleton.ByteSize() + sum(b.length for b in blobs))
    external = sum({blob.place: blob.length for blob in blobs if blob.place}.values())
    return Original(skeleton, blobs, [path.absolute(), *files], size + external)


def _parsed(data: bytes) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the model. Run: git lfs pull")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        if _is_too_deep(data):
            raise ValueError(_limits.TOO_DEEP) from None
        raise ValueError("it is truncated, or not an ONNX model.") from None


def _is_too_deep(data: bytes) -> bool:
    """Tell whether messages nest deeper than the parser goes, whose error need not say so."""
    pending = [(onnx.ModelProto.DESCRIPTOR, data, 0)]
    while pending:
        kind, data, depth = pending.pop()
        if depth > _PARSER_DEPTH:
            return True
        try:
            fields = UnknownFieldSet(Empty.FromString(data))  # This reads one level only.
        except DecodeError:
            return False
        for field in fields:
            known = kind.fields_by_number.get(field.field_number)
            is_message = known and known.message_type and isinstance(field.data, bytes)
            # Each level of nesting takes at least two bytes.
            if is_message and len(field.data) >= 2 * (_PARSER_DEPTH - depth):
                pending.append((known.message_type, field.data, depth + 1))
    return False
