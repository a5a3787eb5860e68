"""Telling the user what a long conversion is doing."""

import sys
import threading
import time
from types import TracebackType

# Quick conversions stay silent.
_QUIET_SECONDS = 3.0
_SECONDS_BETWEEN_LINES = 10.0
_FIRST_STEP = "reading the model"


class Progress:
    """Shows the current step on standard error: live in a terminal, and else a line at a time."""

    def __init__(self, enabled: bool) -> None:
        self._step, self._stream = _FIRST_STEP, sys.stderr
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True) if enabled else None

    def __call__(self, step: str) -> None:
        self._step = step

    def __enter__(self) -> "Progress":
        if self._thread:
            self._thread.start()
        return self

    def __exit__(self, _: object, __: object, ___: TracebackType | None) -> None:
        self._done.set()
        if self._thread:
            self._thread.join()

    def _show(self) -> None:
        start, stream = time.monotonic(), self._stream
        if stream is None or self._done.wait(_QUIET_SECONDS):
            return
        is_live, width = stream.isatty(), 0
        # Lines stay in a log, so let a bad file's error be the only one, however slow the imports.
        while not is_live and self._step == _FIRST_STEP and time.monotonic() - start < 15:
            if self._done.wait(_QUIET_SECONDS):
                return
        while True:
            line = f"halfwise: {self._step} ({time.monotonic() - start:.0f} s)"
            width = max(width, len(line))
            stream.write(f"{line:{width}}\r" if is_live else f"{line}\n")
            stream.flush()
            if self._done.wait(0.5 if is_live else _SECONDS_BETWEEN_LINES):
                break
        if is_live:
            stream.write(" " * width + "\r")
