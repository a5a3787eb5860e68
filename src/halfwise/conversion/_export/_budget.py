"""Stopping an export whose reasoning about sizes takes too long.

Each step that pads, splits or strides a dynamic size makes its formula longer, and SymPy can then
take minutes over one op. Nothing in PyTorch bounds that.
"""

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# A language model with a cache takes about a third of this for each call.
_SECONDS, _SECONDS_PER_CALL = 15.0, 0.015
_POLL_SECONDS = 0.05


class OverBudget(BaseException):
    """It is no `Exception`, which PyTorch and SymPy would catch to try something else."""


def seconds_for(run: Callable[[], object]) -> float:
    """Return the budget of a model, from how many of PyTorch's functions one run calls."""
    calls = 0

    class Counter(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal calls
            # `torch.cond` traces this mode, and PyTorch 2.11 would then guard on the count.
            if not torch.compiler.is_compiling():
                calls += 1
            return func(*args, **(kwargs or {}))

    with Counter():
        run()
    return _SECONDS + _SECONDS_PER_CALL * calls


@contextlib.contextmanager
def within(seconds: float | None) -> Iterator[None]:
    """Raise `OverBudget` after this much work. Time spent waiting for a busy machine is free."""
    if seconds is None:
        yield
        return
    worker, done = threading.get_ident(), threading.Event()
    ends = [(clock, clock() + seconds) for clock in (time.monotonic, time.process_time)]

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            # SymPy has no state to leave half changed, unlike the tracer around it.
            if all(clock() > end for clock, end in ends) and _is_in_sympy(worker):
                interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
                interrupt(ctypes.c_ulong(worker), ctypes.py_object(OverBudget))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _is_in_sympy(thread: int) -> bool:
    frame = sys._current_frames()[thread]
    return str(frame.f_globals.get("__name__")).startswith("sympy.")
