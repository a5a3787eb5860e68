"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import signal
import stat
import threading
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], what: str) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` if the block ends without an error."""
    with drafting(Path(os.path.realpath(path)), what) as draft:
        yield draft.file
        draft.finish()
        draft.install()


class Draft:
    """A file that is to become `target`.

    Where the file system allows it, the file has no name until then, so that nothing is left of it
    however the process ends.
    """

    def __init__(self, target: Path, file: BinaryIO, path: Path) -> None:
        self.target, self.file, self._path = target, file, path

    def finish(self) -> None:
        """Wait until the disk has all of it."""
        self.file.flush()
        os.fsync(self.file.fileno())

    def install(self) -> None:
        """Put it in the target's place, at one instant."""
        if not self._path.exists():
            number = self.file.fileno()
            # Python follows the link in /proc only if it is given a descriptor, which goes unused.
            os.link(f"/proc/self/fd/{number}", self._path, src_dir_fd=number)
        os.replace(self._path, self.target)

    def is_installed(self) -> bool:
        status = os.fstat(self.file.fileno())
        return self.target.exists() and os.path.samestat(self.target.stat(), status)


@contextlib.contextmanager
def drafting(target: Path, what: str, like: Path | None = None) -> Iterator[Draft]:
    """Yield a draft with the permissions of `like` or the target. Uninstalled, it is dropped."""
    folder, like = target.parent, like or target
    if not folder.is_dir():
        raise FileNotFoundError(f"Cannot save the {what}: there is no folder {folder}.")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot save the {what}: {target} is not an ordinary file.")
    path, file = folder / f".{uuid.uuid4().hex}.tmp", None
    with _unwinding_on_termination(), naming_full_disk(f"save the {what} in {folder}"):
        try:
            try:
                file = _unnamed(folder) or path.open("x+b")
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(folder)) from None
            if like.is_file():
                os.fchmod(file.fileno(), stat.S_IMODE(like.stat().st_mode))
            yield Draft(target, file, path)
        finally:
            # On a full disk, closing fails once more to write what is buffered.
            with contextlib.suppress(OSError), file or contextlib.nullcontext():
                path.unlink()


class _DiskFull(OSError):
    """Its message names the folder."""

    def __str__(self) -> str:
        return str(self.strerror)


@contextlib.contextmanager
def naming_full_disk(action: str) -> Iterator[None]:
    """Say what could not be done, and where: the error of a failed write names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in _FULL or isinstance(error, _DiskFull):
            raise
        message = f"Cannot {action}: there is no room ({os.strerror(error.errno)})."
        raise _DiskFull(error.errno, message) from None


def refuse_overwrite(path: Path, originals: Iterable[Path]) -> None:
    """Raise if `path` is one of the files that a result was made from, by whatever name."""
    if is_among(path, originals):
        raise ValueError(f"Saving to {path} would overwrite the input. Choose another name.")


def is_among(path: Path, others: Iterable[Path]) -> bool:
    return path.exists() and any(other.exists() and path.samefile(other) for other in others)


def _unnamed(folder: Path) -> BinaryIO | None:
    """Return a new file with no name, if one can be made in the folder and named later."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # NFS has none, for one.
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


@contextlib.contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Make a signal that would end the process on the spot run the block's clean-up first.

    A signal that the program handles or ignores is left to it. Only the main thread may do this.
    """
    is_main = threading.current_thread() is threading.main_thread()
    fatal = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    taken = [number for number in fatal if signal.getsignal(number) is signal.SIG_DFL]
    received: list[int] = []
    is_running = True

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if is_running and len(received) == 1:
            raise SystemExit(128 + number)

    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        is_running = False
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
