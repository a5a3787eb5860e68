"""Reading an ONNX model, and refusing a damaged one."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from halfwise.conversion._onnx import _blobs
from halfwise.conversion._onnx._blobs import Blob

MAX_NODES = 5_000_000
MAX_FUNCTION_DEPTH = 100
# Protocol buffers allow no more.
MAX_FILE_BYTES = (1 << 31) - 1
_MAX_SPARSE_ELEMENTS = 1 << 28


class Original(NamedTuple):
    skeleton: onnx.ModelProto
    blobs: list[Blob]
    files: list[Path]  # the model's own, then its external data
    size: int


def read(model: onnx.ModelProto | Path) -> Original:
    """Return a private copy of a model. A fault in it is a `ValueError`."""
    path = model if isinstance(model, Path) else None
    if isinstance(model, Path):
        if (size := model.stat().st_size) > MAX_FILE_BYTES:
            raise ValueError("an ONNX file may take 2 GiB. A larger model needs external data.")
        proto = _parsed(model.read_bytes())
    else:
        proto = onnx.ModelProto()
        proto.CopyFrom(model)
    if not proto.HasField("graph") or not proto.graph.output or not proto.opset_import:
        raise ValueError("it is truncated, or not an ONNX model: it has no graph or no opset.")
    _check_expansion(proto)
    _densify(proto)
    blobs, files = _blobs.take_out(proto, path)
    # A cleared field keeps its memory for as long as its message lives.
    skeleton = onnx.ModelProto.FromString(proto.SerializeToString())
    if path is None:
        return Original(skeleton, blobs, [], skeleton.ByteSize() + sum(b.length for b in blobs))
    external = sum({blob.place: blob.length for blob in blobs if blob.place}.values())
    return Original(skeleton, blobs, [path, *files], size + external)


def _parsed(data: bytes) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the model. Run: git lfs pull")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ValueError("it is truncated, or not an ONNX model.") from None


def _check_expansion(model: onnx.ModelProto) -> None:
    """Refuse functions that call themselves, or that would grow too large when inlined."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    @functools.cache
    def called(key: tuple[str, str, str], depth: int) -> int:
        if depth > MAX_FUNCTION_DEPTH:
            raise ValueError(f"its functions call themselves, or nest over {depth - 1} deep.")
        return count(functions[key], depth)

    def count(body: Any, depth: int) -> int:
        total = 0
        for node in [node for graph in _blobs.graphs(body) for node in graph.node]:
            key = node.domain, node.op_type, node.overload
            total += called(key, depth + 1) if key in functions else 1
        return total

    if count(model.graph, 0) > MAX_NODES:
        raise ValueError(f"with its functions inlined it has over {MAX_NODES:,} nodes.")


def _densify(model: onnx.ModelProto) -> None:
    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        if np.prod(sparse.dims, dtype=float) > _MAX_SPARSE_ELEMENTS:
            raise ValueError(f"a sparse tensor may have {_MAX_SPARSE_ELEMENTS:,} elements.")
        if any(t.data_location for t in (sparse.values, sparse.indices)):
            raise ValueError("sparse tensors in external data are not supported.")
        values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, array.shape)] = (
            values
        )
        return onnx.numpy_helper.from_array(array, sparse.values.name)

    for graph in _blobs.graphs(model.graph):
        graph.initializer.extend(map(dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for node in graph.node:
            if (
                node.op_type == "Constant"
                and node.attribute[:1]
                and node.attribute[0].sparse_tensor.dims
            ):
                tensor = dense(node.attribute[0].sparse_tensor)
                node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", tensor))
