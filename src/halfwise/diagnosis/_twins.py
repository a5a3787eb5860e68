"""Float32 values that are kept beside a tensor for a while, to run its readers on."""

import weakref
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from halfwise.diagnosis._records import block_length, fills_block, view_like

Note = TypeVar("Note")

# To change part of a block is to copy all of it, which is too slow for a larger one.
_LARGEST_PATCHED = 1 << 20


class _Twin(NamedTuple):
    dtype: torch.dtype  # of the tensor
    block: Tensor
    note: Any


class Twins(Generic[Note]):
    """Other values for blocks of memory, each with a note. They go when the memory is freed."""

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, _Twin] = weakref.WeakKeyDictionary()

    def note(self, tensor: Tensor) -> Note | None:
        twin = self._find(tensor)
        return twin.note if twin else None

    def values(self, tensor: Tensor) -> Tensor:
        """Return a tensor's other values, or itself if it has none."""
        twin = self._find(tensor)
        return view_like(twin.block, tensor) if twin else tensor

    def keep(self, tensor: Tensor, values: Tensor, note: Note) -> None:
        """Give a tensor these values. They are not copied if they fill its block."""
        length = block_length(tensor)
        is_alike = values.stride() == tensor.stride() or (
            values.is_contiguous() and tensor.is_contiguous()
        )
        if is_alike and tensor.numel() == length == block_length(values):
            block = values.as_strided((length,), (1,), 0)
        elif fills_block(tensor) or length <= _LARGEST_PATCHED:
            whole = self.values(tensor.as_strided((length,), (1,), 0))
            block = whole.to(values.dtype, copy=True)
            view_like(block, tensor).copy_(values)
        else:
            self.drop(tensor)
            return
        self.drop(tensor)
        self._by_storage[tensor.untyped_storage()] = _Twin(tensor.dtype, block, note)

    def renew(self, tensor: Tensor, note: Note) -> None:
        """Replace the note of a tensor that has a twin, and make that twin the newest."""
        storage = tensor.untyped_storage()
        self._by_storage[storage] = self._by_storage.pop(storage)._replace(note=note)

    def drop(self, tensor: Tensor) -> None:
        self._by_storage.pop(tensor.untyped_storage(), None)

    def trim(self, count: int, elements: int) -> None:
        """Drop the oldest, until no more than these are left."""
        for storage, twin in reversed(list(self._by_storage.items())):
            count, elements = count - 1, elements - twin.block.numel()
            if count < 0 or elements < 0:
                del self._by_storage[storage]

    def clear(self) -> None:
        self._by_storage.clear()

    def _find(self, tensor: Tensor) -> _Twin | None:
        twin = self._by_storage.get(tensor.untyped_storage())
        if twin is None or twin.dtype != tensor.dtype:
            return None
        return twin if twin.block.numel() == block_length(tensor) else None
