"""The library's error and warning, and how they point at the user's code."""

import difflib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType

import torch

# The folders of halfwise and of PyTorch.
LIBRARIES = tuple(os.path.dirname(p) + os.sep for p in (os.path.dirname(__file__), torch.__file__))


class PrecisionError(RuntimeError):
    """A precision policy was broken, or training cannot go on under it."""

    __module__ = "halfwise"


class PrecisionWarning(UserWarning):
    """halfwise skipped, fell back or ignored something that you may want to know about."""

    __module__ = "halfwise"


def _is_library(frame: FrameType) -> bool:
    is_contextlib = frame.f_globals.get("__name__") == "contextlib"
    return is_contextlib or frame.f_code.co_filename.startswith(LIBRARIES)


def _user_frame() -> tuple[FrameType, int]:
    """Return the nearest frame outside halfwise and torch, and its depth below the caller."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and _is_library(frame):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def _callers_of_backward() -> Iterator[FrameType]:
    """Yield the user's frame of each thread that waits for a backward pass."""
    entries = torch.autograd.backward.__code__, torch.autograd.grad.__code__
    for frame in sys._current_frames().values():
        is_waiting = False
        while frame.f_back and _is_library(frame):
            is_waiting, frame = is_waiting or frame.f_code in entries, frame.f_back
        if is_waiting and not _is_library(frame):
            yield frame


def user_line() -> str:
    """Return `file:line` of the user's code that is running."""
    frame, _ = _user_frame()
    # A GPU's backward pass runs on a thread of its own, which has none of the user's frames.
    frames = (_is_library(frame) and [*_callers_of_backward()]) or [frame]
    return " or ".join(sorted({f"{each.f_code.co_filename}:{each.f_lineno}" for each in frames}))


def warn(message: str) -> None:
    """Issue a PrecisionWarning at the user's line."""
    warnings.warn(message, PrecisionWarning, stacklevel=_user_frame()[1])


def suggest(word: object, valid: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` for the nearest valid word, or nothing if none is near."""
    near = difflib.get_close_matches(str(word).lower(), sorted(valid), n=1, cutoff=0.5)
    return f" Did you mean {near[0]!r}?" if near else ""


def type_name(dtype: torch.dtype) -> str:
    """Return `float16` for `torch.float16`."""
    return str(dtype).removeprefix("torch.")


def printable(text: object) -> str:
    """Return `text` on one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def first_line(error: BaseException) -> str:
    """Return the start of another library's message, to quote in one of ours."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0] if len(lines[0]) <= 400 else f"{lines[0][:400]}..."
