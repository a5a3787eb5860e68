"""The tensors in a `.pt2` file, each checked against the bytes that it is a view of."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat import torch_archive
from halfwise.conversion._export._entries import MIB, Entries, quoted

OWN_LOAD = "If you trust it, pass torch.export.load(path) to halfwise.convert."
MOST_DIMENSIONS = 64
_MOST_BLANKS = 4096 * MIB


class Storages:
    """The entries that hold numbers. Each is read once, so tied weights stay tied."""

    def __init__(self, entries: Entries, are_blanks: bool = False) -> None:
        self._entries, self._are_blanks = entries, are_blanks
        self._bytes: dict[str, Tensor] = {}
        self._unclaimed: dict[str, int] = {}
        self._views: dict[Any, Tensor] = {}
        if are_blanks and sum(map(entries.size, entries)) > _MOST_BLANKS:
            raise ValueError(f"its sample input is over {_MOST_BLANKS // MIB:,} MiB.")

    def view(
        self, name: str, dtype: torch.dtype, sizes: Sequence[int], steps: Sequence[int], start: int
    ) -> Tensor:
        numbers = *sizes, *steps, start
        is_shaped = len(sizes) == len(steps) <= MOST_DIMENSIONS
        if not is_shaped or not all(type(n) is int and 0 <= n < 1 << 63 for n in numbers):
            raise ValueError(f"it is damaged: the tensor in {quoted(name)} has no valid shape.")
        if 0 in sizes:
            return torch.empty(sizes, dtype=dtype)
        end = start + 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
        if end * dtype.itemsize > self._entries.size(name):
            raise ValueError(f"a tensor is declared larger than its bytes in {quoted(name)}.")
        if (key := (name, dtype, numbers)) not in self._views:
            self._claim(name, math.prod(sizes) * dtype.itemsize)
            if name not in self._bytes:
                self._bytes[name] = torch.from_numpy(self._entries.array(name, self._are_blanks))
            flat = self._bytes[name][: end * dtype.itemsize].view(dtype)
            self._views[key] = flat.as_strided(sizes, steps, start)
        return self._views[key].detach()

    def _claim(self, name: str, size: int) -> None:
        """Views that overlap, or repeat a number, take their full size once they are converted."""
        left = self._unclaimed.get(name, self._entries.size(name)) - size
        self._unclaimed[name] = max(left, 0)
        self._entries.allowance.spend(max(-left, 0))


def listed(entries: Entries, folder: str, listing: str) -> dict[str, Tensor]:
    """Return the weights or the constants that one of the archive's listings describes."""
    storages, result = Storages(entries), {}
    moved: dict[Any, Tensor] = {}
    payloads: dict[str, Any] = torch_archive.record("PayloadConfig", entries.json(listing)).config
    for name, payload in payloads.items():
        if payload.use_pickle or not payload.path_name.startswith(("weight_", "tensor_")):
            raise ValueError(f"{quoted(name)} in it is pickled, and could run code. {OWN_LOAD}")
        key = f"{folder}/{payload.path_name}", *torch_archive.layout(payload.tensor_meta)
        if key not in moved:
            moved[key] = storages.view(*key[:-1]).to(key[-1])
        tensor = moved[key].detach().requires_grad_(payload.tensor_meta.requires_grad)
        result[name] = nn.Parameter(tensor, tensor.requires_grad) if payload.is_param else tensor
    return result
