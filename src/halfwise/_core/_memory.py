"""The peak memory of one piece of work, whatever ran before it."""

import contextlib
import gc
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Run `work`, and return the most that it held at once from PyTorch's allocator.

    The process's resident size would not do: it keeps what earlier work freed, and grows by
    whichever library code runs for the first time.
    """
    if device.type == "cuda":
        with _old_garbage_kept():
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            work()
            return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but reports each block to the profiler.
    profile: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    with _old_garbage_kept(), _quiet_profiler(), profile:
        work()
    # `profile.function_events` has only each op's total, which hides a peak inside an op.
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


@contextlib.contextmanager
def _quiet_profiler() -> Iterator[None]:
    """Silence the profiler's own log, whose level it reads when it first starts."""
    is_users = "KINETO_LOG_LEVEL" in os.environ
    try:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        yield
    finally:
        if not is_users:
            os.environ.pop("KINETO_LOG_LEVEL", None)


@contextlib.contextmanager
def _old_garbage_kept() -> Iterator[None]:
    """Older garbage, freed part-way, would lower the count. Collecting it first would be slow."""
    if gc.get_freeze_count():  # The program has frozen objects, which must stay so.
        gc.collect()
        yield
        return
    try:
        gc.freeze()
        yield
    finally:
        gc.unfreeze()
