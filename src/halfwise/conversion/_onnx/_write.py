"""Putting the large tensors (blobs) back into the model that lacks them (the skeleton)."""

import contextlib
import mmap
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import onnx

from halfwise._core import Draft, drafting, is_among, refuse_overwrite
from halfwise.conversion._onnx import _blobs
from halfwise.conversion._onnx._blobs import Blob

# Above this, one file would near the limit of protocol buffers, and writing it would need copies.
_MOST_INLINE_BYTES = 1 << 30
# Large tensors start on a page, so that a runtime can map them.
_PAGE, _MAPPED_BYTES = 4096, 1 << 20
# A model reads this copy of its weights in mid-save. It is not hidden, as a killed save needs it.
_INTERIM = "halfwise-{}.data"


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
    folder, target = Path(os.path.realpath(path.parent)), Path(os.path.realpath(path))
    data = folder / f"{path.name}.data"
    spent = [file for file in _weights_of(target, data) if not is_among(file, originals)]
    is_external = len(originals) > 1 or size(skeleton, blobs) > _MOST_INLINE_BYTES
    with contextlib.ExitStack() as stack:
        if is_external and any(_held(skeleton, blobs)):
            refuse_overwrite(data, originals)
            # A model finds its weights from the folder that it is opened in, so a link to another
            # folder is replaced: the model there would be left with weights that are not its own.
            target = target if target.parent == folder else folder / path.name
            drafts, interim = _pair(skeleton, blobs, target, data, stack)
            spent = [file for file in spent if file != data]
        else:
            drafts, interim = [stack.enter_context(drafting(target, "model"))], None
            drafts[0].file.write(whole(skeleton, blobs).SerializeToString())
        for draft in drafts:
            draft.finish()
        try:
            _install(drafts, interim, spent)
        except BaseException:
            # Once an old file is replaced there is no way back, so try to finish the save.
            done = max((n for n, d in enumerate(drafts, 1) if d.is_installed()), default=0)
            if done:
                _install(drafts[done:], interim, spent)
            elif interim:
                interim.target.unlink(missing_ok=True)
            raise


def _pair(
    skeleton: onnx.ModelProto,
    blobs: list[Blob],
    target: Path,
    data: Path,
    stack: contextlib.ExitStack,
) -> tuple[list[Draft], Draft | None]:
    """Return the drafts in the order of their installation, and the interim weights, if any.

    Two files cannot be replaced at one instant. So an old model first gives way to one that reads a
    copy of the new weights. A link would not do for the copy: ONNX refuses both kinds.
    """
    model = onnx.ModelProto.FromString(skeleton.SerializeToString())
    weights = stack.enter_context(drafting(data, "model's weights"))
    places, file = [], weights.file
    for tensor, blob in _held(model, blobs):
        file.write(bytes(-file.tell() % (_PAGE if blob.length >= _MAPPED_BYTES else 64)))
        places.append((tensor, file.tell(), blob.length))
        file.writelines(blob.chunks(1))

    def reading(source: Draft) -> Draft:
        for tensor, offset, length in places:
            _blobs.point(tensor, location=source.target.name, offset=offset, length=length)
        draft = stack.enter_context(drafting(target, "model"))
        draft.file.write(model.SerializeToString())
        return draft

    if not target.exists():
        return [weights, reading(weights)], None
    name = _INTERIM.format(uuid.uuid4().hex)
    interim = stack.enter_context(drafting(data.with_name(name), "model's weights", like=data))
    file.seek(0)
    shutil.copyfileobj(file, interim.file, _MAPPED_BYTES)
    interim.finish()
    return [reading(interim), weights, reading(weights)], interim


def _install(drafts: list[Draft], interim: Draft | None, spent: list[Path]) -> None:
    if interim and drafts and not interim.is_installed():
        interim.install()
    for draft in drafts:
        draft.install()
    for path in [interim.target, *spent] if interim else spent:
        path.unlink(missing_ok=True)


def _weights_of(model: Path, data: Path) -> list[Path]:
    """Return the files that an earlier save left for `model`, and that it still reads."""
    files = [*filter(os.path.isfile, [data, *data.parent.glob(_INTERIM.format("?" * 32))])]
    if not files or not model.is_file():
        return []
    # A model that is empty or cannot be read names no file.
    with (
        contextlib.suppress(OSError, ValueError),
        model.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        entries = {f: onnx.StringStringEntryProto(key="location", value=f.name) for f in files}
        return [f for f, entry in entries.items() if text.find(entry.SerializeToString()) >= 0]
    return []


def _held(model: onnx.ModelProto, blobs: list[Blob]) -> Iterator[tuple[onnx.TensorProto, Blob]]:
    for tensor, _ in _blobs.tensors(model):
        if (index := _blobs.index_of(tensor)) is not None:
            yield tensor, blobs[index]
