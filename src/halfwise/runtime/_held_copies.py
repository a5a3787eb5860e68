"""The half copies that inference holds from pass to pass, until its block ends.

Between two passes a server's other threads may load weights, which the mode does not see. Most
writes change a weight's version. For those through `.data`, the CPU has a write barrier. Where that
cannot be set, as on a mapped file, a sample of the values shows a weight that was loaded anew.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from halfwise._compat import torch_storage, torch_tensors

_SAMPLES = 16


class _Shelf:
    """The copies of one storage, and what shows that it is as it was when they were made."""

    __slots__ = ("copies", "has_sealed", "is_sealed", "kept", "sample", "size", "version")

    def __init__(self, weight: Tensor, kept: object, has_sealed: bool) -> None:
        self.copies: dict[Any, tuple[Tensor, int]] = {}
        self.size, self.version = 0, torch_tensors.version(weight)
        self.kept, self.has_sealed = kept, has_sealed
        self.is_sealed = torch_storage.is_sealed(weight)
        self.sample = _sample(weight).clone() if weight.is_cpu and not self.is_sealed else None

    def is_current(self, weight: Tensor, storage: UntypedStorage, kept: object) -> bool:
        # Each new kept copy seals its weight again, which would hide a write.
        if torch_tensors.version(weight) != self.version or kept is not self.kept:
            return False
        if self.is_sealed:
            return bool(torch_storage.is_sealed(weight))
        return _is_private(weight, storage) and (
            self.sample is None or torch.equal(_sample(weight), self.sample)
        )


class HeldCopies:
    """`kept_as` names the attribute in which a storage keeps a copy for `"master"` weights."""

    def __init__(self, kept_as: str) -> None:
        self._kept_as = kept_as
        # `None` stands for a storage whose address has been given out.
        self._shelves: weakref.WeakKeyDictionary[UntypedStorage, _Shelf | None]
        self._shelves = weakref.WeakKeyDictionary()

    def find(self, weight: Tensor, form: Any) -> Tensor | None:
        """Return the copy of a parameter, or of a view of one, if it is still good."""
        shelf = self._current_shelf(weight, weight.untyped_storage())
        found = shelf and shelf.copies.get(form)
        return found[0] if found and torch_tensors.version(found[0]) == found[1] else None

    def hold(self, weight: Tensor, form: Any, cast: Callable[[], Tensor | None]) -> Tensor | None:
        """Cast a weight and hold the result. Return `None` if it could be written unseen."""
        storage = weight.untyped_storage()
        if self._shelves.get(storage, True) is None or not _is_private(weight, storage):
            return None
        shelf = self._current_shelf(weight, storage)
        with torch.inference_mode(False), torch.no_grad():  # The copy needs a version.
            # A kept copy has its own seal. Sealing is not thread-safe.
            seals = (
                weight.is_cpu
                and storage.resizable()
                and self._kept_as not in vars(storage)
                and threading.current_thread() is threading.main_thread()
            )
            if seals and not torch_storage.is_sealed(weight):
                torch_storage.seal(weight)
            # This comes first, so that a write during the cast shows.
            before = _Shelf(weight, vars(storage).get(self._kept_as), seals)
            if (copy := cast()) is None:
                self._shelves[storage] = before
                return None
            kept = vars(storage).get(self._kept_as)
            if kept is not before.kept:
                shelf = _Shelf(weight, kept, seals)
            # Ever new slices of one weight cannot make this grow without end.
            elif shelf is None or shelf.size > storage.nbytes():
                shelf = before
        shelf.copies[form] = copy, torch_tensors.version(copy)
        shelf.size += copy.nbytes
        shelf.has_sealed |= seals
        self._shelves[storage] = shelf
        return copy

    def forget(self, storage: UntypedStorage, for_good: bool) -> None:
        """Drop a storage's copies. With `for_good`, hold no others in this block."""
        if (shelf := self._shelves.get(storage)) is not None:
            del self._shelves[storage]
            if shelf.has_sealed:
                torch_storage.unseal(storage)
        if for_good:
            self._shelves[storage] = None

    def clear(self) -> None:
        for storage in [*self._shelves] if self._shelves else ():
            self.forget(storage, for_good=False)

    def _current_shelf(self, weight: Tensor, storage: UntypedStorage) -> _Shelf | None:
        shelf, kept = self._shelves.get(storage), vars(storage).get(self._kept_as)
        return shelf if shelf and shelf.is_current(weight, storage, kept) else None


def _is_private(weight: Tensor, storage: UntypedStorage) -> bool:
    """Tell whether no other tensor or process can write to a weight."""
    known = 1 + (torch_tensors.viewed(weight) is not weight)
    return torch_storage.tensors_on(storage) <= known and not (
        weight.is_cpu and storage.is_shared()
    )


def _sample(weight: Tensor) -> Tensor:
    """Return values from all along a weight's storage."""
    size = weight.untyped_storage().nbytes() // weight.itemsize
    count = min(size, _SAMPLES)
    return weight.detach().as_strided((count,), ((size - 1) // max(count - 1, 1),), 0)
