"""How much memory a model may take on one example. A small file can ask for any amount."""

import os
import re

# What ONNX Runtime, PyTorch and C++ say when an allocation fails.
OUT_OF_MEMORY = re.compile("bad_alloc|Failed to allocate memory|DefaultCPUAllocator")

# A run may take this much, and more for each byte of its model and example and for each thread.
_BYTES, _BYTES_PER_BYTE, _BYTES_PER_THREAD = 2 << 30, 1000, 32 << 20
_MOST_OF_THE_MACHINE = 0.8


def bytes_allowed(size: int, threads: int) -> int:
    """Return the limit for a model and an example that take `size` bytes together."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    wanted = _BYTES + _BYTES_PER_BYTE * size + _BYTES_PER_THREAD * threads
    return min(wanted, int(_MOST_OF_THE_MACHINE * machine))
