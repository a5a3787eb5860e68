"""The private parts of PyTorch's storages: who shares one, and whether it has been written."""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from halfwise._compat._lookup import private

_storage_use_count = private("torch._C._storage_Use_Count")
_swap_tensor_impl = private("torch._C._swap_tensor_impl")


def tensors_on(storage: UntypedStorage) -> int:
    """Return how many tensors use this storage. A NumPy array counts, since it holds one."""
    return _storage_use_count(storage._cdata) - 1  # The Python object is a user too.


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange two tensors' values, types, gradients and hooks. Their identities stay."""
    _swap_tensor_impl(first, second)


def seal(tensor: Tensor) -> None:
    """Make `is_sealed` true until anything asks for write access to the tensor's memory.

    This marks the storage as copy-on-write. With the clone gone, a write copies nothing.
    """
    storage = tensor.untyped_storage()
    if "resize_" not in vars(storage):
        vars(storage)["resize_"] = _Resize(storage)
    _lazy_clone(tensor.detach())


# Without these no weight counts as sealed, so its copy is written again for each pass.
is_sealed = private("torch._C._is_cow_tensor", lambda tensor: False)
_lazy_clone = private("torch._lazy_clone", lambda tensor: tensor)


def cast_from(sealed: Tensor, copy: Tensor) -> Tensor:
    """Return a cast of a sealed tensor, which shares the data of `copy` and runs no Python.

    The clone is only there for its node, whose gradient autograd casts back to the tensor's type.
    """
    result = _lazy_clone(sealed)
    result.data = copy
    return result


def unseal(storage: UntypedStorage) -> None:
    """Undo `seal`."""
    if vars(storage).pop("resize_", None):
        storage.data_ptr()


class _Resize:
    """Unseals first: in PyTorch 2.11 to 2.14, a resized copy-on-write storage cannot be written."""

    def __init__(self, storage: UntypedStorage) -> None:
        self._storage = weakref.ref(storage)

    def __call__(self, size: int) -> Any:
        storage = self._storage()
        assert storage is not None
        unseal(storage)
        return storage.resize_(size)
