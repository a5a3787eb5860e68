"""The peak memory of one piece of work, whatever ran before it."""

import gc
import itertools
import os
from collections.abc import Callable

import torch


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Run `work`, and return the most that it held at once from PyTorch's allocator.

    The process's resident size would not do: it keeps what earlier work freed, and grows by
    whichever library code runs for the first time.
    """
    gc.collect()  # Older garbage, freed part-way, would lower the count.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but reports each block to the profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # This silences the profiler's own log.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    assert profile.kineto_results is not None
    # `profile.function_events` has only each op's total, which hides a peak inside an op.
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
