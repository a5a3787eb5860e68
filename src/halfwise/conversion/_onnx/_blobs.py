"""Large tensors' bytes, which stay out of the graph and are read a chunk at a time.

In their place the graph has external tensors at the location `#N`, which ONNX's checker takes for
data in memory. So inference, checking and copying cost the same at any model size.
"""

import math
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx import TensorProto

from halfwise.conversion._constants import CHUNK

# Smaller tensors stay in the graph, where shape inference can read them.
LARGE_BYTES = 2048
# The most that any one expansion, such as inlining or making tensors dense, may add to a model.
MAX_GROWTH_BYTES = 256 << 20
# Tied weights may share their bytes, and each is then converted and written by itself.
_MAX_SHARING = 8
# NumPy allows no more.
MAX_RANK = 64


class DataFile:
    """An external-data file. It is held open, so that it can be read after it is moved."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self.size, self._changed = self._state()
        status = os.fstat(self._file.fileno())
        self.identity = status.st_dev, status.st_ino

    def read(self, offset: int, length: int) -> bytes:
        data = os.pread(self._file.fileno(), length, offset)
        if len(data) != length or self._state() != (self.size, self._changed):
            raise ValueError(f"{self.path} has changed since it was opened. Convert it again.")
        return data

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


class Blob(NamedTuple):
    length: int
    # Yields the bytes. It takes a number of bytes, and each chunk but the last is a multiple of it.
    chunks: Callable[[int], Iterator[Any]]
    place: tuple[Path, int] | None = None  # the file and offset, if they are on disk
    origin: object = None  # equal for blobs that are derived from one tensor in one way

    def read(self) -> bytes:
        return b"".join(self.chunks(1))


def in_memory(data: bytes) -> Blob:
    view = memoryview(data)
    return _sliced(len(data), lambda start, length: view[start : start + length])


def _sliced(length: int, read: Callable[[int, int], Any]) -> Blob:
    def chunks(unit: int) -> Iterator[Any]:
        step = max(4 * CHUNK // unit, 1) * unit
        return (read(start, min(step, length - start)) for start in range(0, length, step))

    return Blob(length, chunks)


def index_of(tensor: TensorProto | ir.TensorProtocol) -> int | None:
    """Return which blob holds a tensor's data; `None` if it holds them itself."""
    if isinstance(tensor, TensorProto):
        places = [entry.value for entry in tensor.external_data if entry.key == "location"]
        return int(places[0][1:]) if places else None
    return int(str(tensor.location)[1:]) if isinstance(tensor, ir.ExternalTensor) else None


def point(tensor: TensorProto, **fields: object) -> None:
    """Make a tensor external, with these entries and no others."""
    embed(tensor, b"")
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: TensorProto, data: bytes) -> None:
    for name in "external_data", "data_location", "float_data", "int64_data", "double_data":
        tensor.ClearField(name)
    tensor.raw_data = data


def bodies(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g, *attribute.graphs] if attribute.HasField("g") else [*attribute.graphs]


def attributes(graph: Any) -> Iterator[onnx.AttributeProto]:
    """Yield the attributes of a graph's own nodes; for a function, also its defaults."""
    yield from getattr(graph, "attribute_proto", ())
    for node in graph.node:
        yield from node.attribute


def graphs(graph: Any) -> Iterator[Any]:
    """Yield a graph or function proto, and every graph inside it."""
    yield graph
    for attribute in attributes(graph):
        for inner in bodies(attribute):
            yield from graphs(inner)


def tops(model: onnx.ModelProto) -> list[Any]:
    """Return the graphs and functions that are inside no other."""
    training = [g for info in model.training_info for g in (info.initialization, info.algorithm)]
    return [model.graph, *model.functions, *training]


def all_graphs(model: onnx.ModelProto) -> Iterator[Any]:
    for top in tops(model):
        yield from graphs(top)


def is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in ("", "ai.onnx")


def tensors(model: onnx.ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Yield every tensor, and whether it is a value of a graph and not just an op's attribute."""
    for graph in all_graphs(model):
        yield from ((tensor, True) for tensor in getattr(graph, "initializer", ()))
        for attribute in getattr(graph, "attribute_proto", ()):
            yield from _tensors_in(attribute, False)
        for node in graph.node:
            for attribute in node.attribute:
                yield from _tensors_in(attribute, is_constant(node))


def _tensors_in(
    attribute: onnx.AttributeProto, is_value: bool
) -> Iterator[tuple[TensorProto, bool]]:
    if attribute.HasField("t"):
        yield attribute.t, is_value
    yield from ((tensor, False) for tensor in attribute.tensors)
    if attribute.HasField("sparse_tensor") or attribute.sparse_tensors:
        for sparse in attribute.sparse_tensor, *attribute.sparse_tensors:
            yield from ((t, False) for t in (sparse.values, sparse.indices) if t.ByteSize())


def take_out(model: onnx.ModelProto, path: Path | None) -> tuple[list[Blob], list[Path]]:
    """Move a model's large tensors into blobs. Return those, and the files that they are in."""
    blobs: list[Blob] = []
    files: dict[Path, DataFile] = {}
    found = list(tensors(model))
    external = {
        index: _external(tensor, path, files)
        for index, (tensor, _) in enumerate(found)
        if tensor.data_location == TensorProto.EXTERNAL
    }
    stored = sum({file.identity: file.size for file in files.values()}.values())
    if (
        total := sum(b.length for b in external.values())
    ) > MAX_GROWTH_BYTES + _MAX_SHARING * stored:
        raise ValueError(
            f"its tensors read the same external data too often: {total:,} bytes from {stored:,}. "
            f"The limit is {_MAX_SHARING} times the data, and {MAX_GROWTH_BYTES >> 20} MiB more."
        )
    for index, (tensor, is_value) in enumerate(found):
        if index in external:
            blob = external[index]
        elif tensor.HasField("raw_data"):
            blob = in_memory(tensor.raw_data)
        elif tensor.float_data or tensor.int64_data or tensor.double_data:
            blob = in_memory(onnx.numpy_helper.to_array(tensor).tobytes())
        else:
            tensor.ClearField("external_data")
            continue
        if blob.length != _length(tensor):
            raise ValueError(
                f"the tensor {tensor.name!r} has {blob.length:,} bytes, "
                f"but its shape needs {_length(tensor):,}."
            )
        if is_value and blob.length >= LARGE_BYTES:
            point(tensor, location=f"#{len(blobs)}")
            blobs.append(blob)
        elif tensor.external_data:
            embed(tensor, blob.read())
    return blobs, list(files)


def _length(tensor: TensorProto) -> int:
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} has a negative size.")
    if len(tensor.dims) > MAX_RANK:
        raise ValueError(f"the tensor {tensor.name!r} has over {MAX_RANK} dimensions.")
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def _external(tensor: TensorProto, model: Path | None, files: dict[Path, DataFile]) -> Blob:
    if model is None:
        raise ValueError(
            f"the tensor {tensor.name!r} is in an external file that was not loaded. "
            "Pass the model's path instead."
        )
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    path = (model.parent / location.replace("\\", "/")).resolve()
    # A download cache links both files into one other folder, and that folder is the model's too.
    folders = model.parent.resolve(), model.resolve().parent
    if PureWindowsPath(location).anchor or not any(map(path.is_relative_to, folders)):
        raise ValueError(f"the external data {location!r} is outside the model's folder.")
    if not os.path.isfile(path):
        raise ValueError(f"the external data {location!r} is missing. Put it beside the model.")
    file = files.get(path) or files.setdefault(path, DataFile(path))
    offset, length = int(fields.get("offset") or 0), int(fields.get("length") or _length(tensor))
    if min(offset, length) < 0 or offset + length > file.size:
        raise ValueError(
            f"the external data {location!r} is truncated: it has {file.size:,} bytes, "
            f"and {tensor.name!r} ends at {offset + length:,}."
        )
    blob = _sliced(length, lambda start, count: file.read(offset + start, count))
    return blob._replace(place=(path, offset))
