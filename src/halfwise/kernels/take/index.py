"""What an index outside a table means."""

import torch
from torch import Tensor

from halfwise._core import suggest, type_name
from halfwise.kernels._tensors import readable

# The order is that of `Mode` in csrc/indices.h.
MODES = ("raise", "clip", "wrap")


def check_index(index: Tensor, size: int, mode: str) -> None:
    """Raise for whatever is wrong that does not depend on the index's values."""
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}.{suggest(mode, MODES)}")
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"index must be int32 or int64, not {type_name(index.dtype)}")
    if size < 0:
        raise ValueError(f"size must not be negative, but is {size}")
    if size == 0 and index.numel() > 0:
        raise IndexError("every index is out of range for size 0")


def resolve_index(index: Tensor, size: int, mode: str) -> Tensor:
    """Return indices in 0..size-1. The result may be `index` itself.

    Where looking at the values would make the host wait, `"raise"` turns a bad index into `size`,
    and the op that uses it reports the error.
    """
    check_index(index, size, mode)
    if index.numel() == 0:
        return index
    if size > torch.iinfo(index.dtype).max:
        index = index.long()
    if mode == "clip":
        return index.clamp(0, size - 1)
    if mode == "wrap":
        return index.remainder(size)
    if readable(index):
        low, high = map(int, index.aminmax())
        if low < -size or high >= size:
            bad = low if low < -size else high
            raise IndexError(f"index {bad} is out of range for size {size}")
        if low >= 0:
            return index
    index = torch.where(index < 0, index + size, index)
    return index.masked_fill(index < 0, size)
