"""Telling the user what a long conversion, search or comparison is doing."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

# Quick conversions stay silent.
_QUIET_SECONDS = 3.0
_SECONDS_BETWEEN_LINES = 10.0
_FIRST_STEP = "reading the model"


class Progress:
    """Shows the current step on standard error: live in a terminal, and else a line at a time."""

    def __init__(self, enabled: bool) -> None:
        self._step, self._stream = _FIRST_STEP, sys.stderr if enabled else None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __call__(self, step: str) -> None:
        self._step = step

    def __enter__(self) -> "Progress":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _show(self) -> None:
        start, stream = time.monotonic(), self._stream
        if stream is None or self._done.wait(_QUIET_SECONDS):
            return
        is_live = stream.isatty()
        # Slow imports alone must not put a line in a log before a bad file's one-line error.
        while not is_live and self._step == _FIRST_STEP and time.monotonic() - start < 15:
            if self._done.wait(_QUIET_SECONDS):
                return
        with _live_line(stream) if is_live else contextlib.nullcontext() as live:
            while not self._done.is_set():
                line = f"halfwise: {self._step} ({time.monotonic() - start:.0f} s)"
                if live:
                    live.update(line, refresh=True)
                else:
                    print(line, file=stream, flush=True)
                self._done.wait(0.5 if is_live else _SECONDS_BETWEEN_LINES)


@contextlib.contextmanager
def progress_bar(enabled: bool) -> Iterator[Callable[[str, float], None]]:
    """Yield a function of the current step and the share that is done. Only a terminal gets a bar.

    The bar is drawn in that function and has no thread, so it takes nothing from work being timed.
    """
    if not (enabled and sys.stderr and sys.stderr.isatty()):
        with Progress(enabled) as lines:
            yield lambda step, share: lines(f"{share:.0%} done, {step}")
        return
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    with _live_line(sys.stderr, auto_refresh=False) as live:

        def draw(step: str, share: float) -> None:
            line = Table.grid(padding=(0, 1))
            line.add_row(ProgressBar(1, share, width=24), f"{share:4.0%}", step)
            live.update(line, refresh=True)

        yield draw


def _live_line(stream: TextIO, auto_refresh: bool = True) -> Any:
    """Return what `Console.status` is built on. That itself would capture the user's prints."""
    from rich.console import Console  # Rich is slow to import, and few runs get this far.
    from rich.live import Live

    console = Console(file=stream, force_jupyter=False, markup=False, highlight=False)
    return Live(
        console=console,
        auto_refresh=auto_refresh,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
