"""The allocator's statistics. They count each storage while it lives, and no kernel's workspace."""

import weakref

from torch import UntypedStorage

sizes: dict[int, int] = {}  # By address.
_held = _peak = 0


def note(storage: UntypedStorage) -> None:
    global _held, _peak
    if storage.nbytes() and (address := storage.data_ptr()) not in sizes:
        sizes[address] = storage.nbytes()
        _held += storage.nbytes()
        _peak = max(_peak, _held)
        weakref.finalize(storage, _free, address)


def _free(address: int) -> None:
    global _held
    _held -= sizes.pop(address)


def memory_allocated(device: object = None) -> int:
    return _held


def max_memory_allocated(device: object = None) -> int:
    return _peak


def reset_peak_memory_stats(device: object = None) -> None:
    global _peak
    _peak = _held


STATISTICS = memory_allocated, max_memory_allocated, reset_peak_memory_stats
