"""Putting a skeleton and its blobs together again, in memory or on disk."""

from collections.abc import Iterator
from pathlib import Path

import onnx

from halfwise._files import refuse_overwrite, replacing
from halfwise.conversion._onnx import _blobs
from halfwise.conversion._onnx._blobs import Blob

# Above this, one file would near the limit of protocol buffers, and writing it would need copies.
_MOST_INLINE_BYTES = 1 << 30
# Large tensors start on a page, so that a runtime can map them.
_PAGE, _MAPPED_BYTES = 4096, 1 << 20


def size(skeleton: onnx.ModelProto, blobs: list[Blob]) -> int:
    return skeleton.ByteSize() + sum(blob.length for _, blob in _held(skeleton, blobs))


def whole(skeleton: onnx.ModelProto, blobs: list[Blob]) -> onnx.ModelProto:
    model = onnx.ModelProto.FromString(skeleton.SerializeToString())
    for tensor, blob in _held(model, blobs):
        _blobs.embed(tensor, blob.read())
    return model


def save(skeleton: onnx.ModelProto, blobs: list[Blob], originals: list[Path], path: Path) -> None:
    """Write one file; or, if the model is large or had external data, also `NAME.data`."""
    refuse_overwrite(path, originals)
    if path.suffix.lower() == ".pt2":
        raise ValueError(f"{path}: this is an ONNX model, so name the file .onnx.")
    is_external = len(originals) > 1 or size(skeleton, blobs) > _MOST_INLINE_BYTES
    if not is_external or not any(_held(skeleton, blobs)):
        with replacing(path, "model") as file:
            file.write(whole(skeleton, blobs).SerializeToString())
        return
    data_path = path.with_name(f"{path.name}.data")
    refuse_overwrite(data_path, originals)
    model = onnx.ModelProto.FromString(skeleton.SerializeToString())
    with replacing(path, "model") as file, replacing(data_path, "model's weights") as data:
        for tensor, blob in _held(model, blobs):
            data.write(bytes(-data.tell() % (_PAGE if blob.length >= _MAPPED_BYTES else 64)))
            _blobs.point(tensor, location=data_path.name, offset=data.tell(), length=blob.length)
            data.writelines(blob.chunks(1))
        file.write(model.SerializeToString())
        file.flush()


def _held(model: onnx.ModelProto, blobs: list[Blob]) -> Iterator[tuple[onnx.TensorProto, Blob]]:
    for tensor, _ in _blobs.tensors(model):
        if (index := _blobs.index_of(tensor)) is not None:
            yield tensor, blobs[index]
