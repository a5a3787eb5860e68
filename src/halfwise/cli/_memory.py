"""The peak memory of one piece of work, whatever ran before it."""

import gc
import itertools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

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
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise it logs every start and stop.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = json.loads(trace.read_bytes())["traceEvents"]
    changes = sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"])
    return max(itertools.accumulate((e["args"]["Bytes"] for e in changes), initial=0))
