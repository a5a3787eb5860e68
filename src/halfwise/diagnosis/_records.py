"""What the audit remembers about a block of memory, for as long as that lives."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from halfwise.diagnosis._findings import CANCELLATION, SATURATION
from halfwise.diagnosis._sites import Site
from halfwise.policy import Policy


@dataclass(eq=False)
class Suspect:
    """Damage at one run of one op. It becomes a finding if it reaches a result."""

    kind: str
    site: Site
    dtype: torch.dtype
    variant: str = ""  # which of its kind's messages and fixes apply
    value: float | None = None
    detail: str = ""
    is_mask: bool = False  # it only made some values minus infinity
    is_minor: bool = False  # in a forecast: mixed precision would avoid it
    is_in_place: bool = False  # the op writes to a tensor that it is given
    order: int = 0
    call: int = 0  # the number of the op's call, which may write many tensors
    step: int = 1
    policy: Policy | None = None  # the one in force, which a fix builds on
    key: object = None  # identifies its finding, once it is confirmed
    spoils_loss: bool = False
    carriers: set[tuple[str, str]] = field(default_factory=set)  # ops that would overflow next
    layers: dict[str, float] = field(default_factory=dict)
    faintest: float = float("inf")  # the least typical size of the gradients that it damaged
    roots: tuple[Site, ...] = ()  # where the rounding that it magnified began
    scale: float | None = None  # the loss scale that it did not allow for


@dataclass(eq=False)
class Damage:
    """What is wrong in a block of memory. `shadow` holds the values that it should have.

    In a forecast, where the run is float32, it holds the half values instead. Without a shadow,
    we know only that the NaNs and infinities come from the suspects.
    """

    suspects: list[Suspect]
    shadow: Tensor | None = None
    is_masked: bool = False  # it is right, but for minus infinities
    is_loose_end: bool = False  # it is a result, unless an op goes on to read it

    @property
    def is_magnified(self) -> bool:
        """Tell whether it is only rounding that an op made large. Any half run has some of that."""
        return all(suspect.kind in (CANCELLATION, SATURATION) for suspect in self.suspects)


@dataclass(eq=False)
class Record:
    dtype: torch.dtype
    damage: Damage | None = None
    flushed: Site | None = None  # where some of its zeros were not zero
    saturated: tuple[Site, torch.dtype] | None = None  # where values near 1 became exactly 1
    # Where it was held in half, and whether its inputs were already half there.
    coarse: tuple[Site, torch.dtype, bool] | None = None
    sums: tuple[Site, int, Tensor | None] | None = None  # a running sum: its site, steps and error
    is_wide: bool = False  # in a forecast: mixed precision would keep it in float32


class Records:
    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()

    def find(self, tensor: Tensor) -> Record | None:
        record = self._by_storage.get(tensor.untyped_storage())
        return record if record is not None and record.dtype == tensor.dtype else None

    def of(self, tensor: Tensor) -> Record:
        if (record := self.find(tensor)) is None:
            self._by_storage[tensor.untyped_storage()] = record = Record(tensor.dtype)
        return record

    def damage(self, tensor: Tensor) -> Damage | None:
        record = self.find(tensor)
        return record.damage if record else None

    def all_damage(self) -> Iterator[Damage]:
        return (record.damage for record in list(self._by_storage.values()) if record.damage)

    def shadow(self, tensor: Tensor) -> Tensor:
        """Return a tensor's other values, or itself if it has none."""
        damage = self.damage(tensor)
        if damage is None or damage.shadow is None or damage.shadow.numel() != block_length(tensor):
            return tensor
        return view_like(damage.shadow, tensor)

    def with_values(self, tensor: Tensor, values: Tensor) -> Tensor:
        """Return the shadow of a tensor's whole block, with these values in the tensor's place."""
        damage = self.damage(tensor)
        block = damage.shadow if damage else None
        if block is None or block.numel() != block_length(tensor):
            whole = tensor.as_strided((block_length(tensor),), (1,), 0)
            block = whole.to(torch.promote_types(values.dtype, torch.float32), copy=True)
        view_like(block, tensor).copy_(values)
        return block

    def clear(self) -> None:
        self._by_storage.clear()


def fills_block(tensor: Tensor) -> bool:
    return tensor.numel() >= block_length(tensor)


def block_length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def view_like(block: Tensor, tensor: Tensor) -> Tensor:
    return block.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
