"""Trying a file's program in a copy of this process, before it runs in this one.

One op can ask for any amount of memory or time, or crash, and only a process can be stopped in the
middle of one. A fork already has the weights, and the custom ops that the user imported.
"""

import contextlib
import ctypes
import faulthandler
import os
import resource
import selectors
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import torch

from halfwise.conversion._export._stored import OWN_LOAD
from halfwise.conversion._memory_limit import OUT_OF_MEMORY, bytes_allowed
from halfwise.conversion._time_limit import TookTooLong

_PR_SET_PDEATHSIG = 1
_ENDED, _NO_MEMORY = b"e", b"m"
# `poll` takes its milliseconds in 32 bits.
_LONGEST_WAIT = 2e6


def check(run: Callable[[], object], size: int, seconds: float, failure: str) -> None:
    """Raise if `run` passes its limits or crashes. Its own errors are left to the real run."""
    if sys.platform != "linux":  # Elsewhere a fork is unsafe, and its memory cannot be limited.
        return
    memory, (reading, writing) = bytes_allowed(size, torch.get_num_threads()), os.pipe()
    with open(reading, "rb", 0) as answers, open(writing, "wb", 0) as answer:
        with warnings.catch_warnings(action="ignore"):  # Python warns if there are other threads.
            child = os.fork()
        if not child:
            try:
                _limited(run, memory, answer)
            finally:
                os._exit(0)
        try:
            answer.close()
            with selectors.PollSelector() as selector:
                selector.register(answers, selectors.EVENT_READ)
                if not selector.select(min(seconds, _LONGEST_WAIT)):
                    raise TookTooLong(seconds)
            outcome = answers.read(1)
        finally:
            # A program that ignores SIGCHLD has no children to wait for.
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if outcome == _NO_MEMORY:
        raise ValueError(f"{failure}: one run may take {memory / 1e9:.1f} GB. {OWN_LOAD}")
    if outcome != _ENDED:
        raise ValueError(f"{failure}: it crashes PyTorch.")


def _limited(run: Callable[[], object], memory: int, answer: BinaryIO) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or used + memory < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (used + memory, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is reported in one line.
    faulthandler.disable()

    def attempt() -> None:
        outcome = _ENDED
        try:
            run()
        except Exception as error:
            if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
                outcome = _NO_MEMORY
        answer.write(outcome)

    # OpenMP would wait for this thread's workers, which a fork lacks. A new thread gets its own.
    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
