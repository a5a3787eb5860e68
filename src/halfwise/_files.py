"""Writing a file whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], what: str) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` if the block ends without an error."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save the {what}: there is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot save the {what}: {target} is not an ordinary file.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def refuse_overwrite(path: Path, originals: Iterable[Path]) -> None:
    """Raise if `path` is one of the files that a result was made from, by whatever name."""
    for original in originals if path.exists() else ():
        if original.exists() and path.samefile(original):
            raise ValueError(f"Saving to {path} would overwrite the input. Choose another name.")
