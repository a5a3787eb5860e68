"""What a parameter knows of its training. Backward finds optimizers by it, with no registry."""

import dataclasses
import operator
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

_KEY = "_halfwise_note"


@dataclasses.dataclass(frozen=True)
class Note:
    owners: tuple["weakref.ref[Any]", ...] = ()
    module: "weakref.ref[nn.Module] | None" = None
    # A change of type cuts a weight off from a DDP wrapper that was made before it.
    was_retyped: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the optimizer writes new notes. Even `weights_only=True` loads this class.
        return OrderedDict, ()


_BLANK = Note()


def note_of(weight: Tensor) -> Note:
    note = vars(weight).get(_KEY)
    return note if type(note) is Note else _BLANK


def amend(weight: Tensor, **changes: Any) -> None:
    # Quantised parameters are rebuilt by passing their attributes to their constructor.
    if weight.requires_grad or type(weight) is nn.Parameter:
        vars(weight)[_KEY] = dataclasses.replace(note_of(weight), **changes)


def drop_note(weight: Tensor) -> None:
    vars(weight).pop(_KEY, None)


def owners_of(weight: Tensor) -> list[Any]:
    """Return the steppers of the prepared optimizers that hold this weight."""
    return [*filter(None, map(operator.call, note_of(weight).owners))]


def module_of(weight: Tensor) -> nn.Module | None:
    """Return the module that held this weight when its model was prepared."""
    reference = note_of(weight).module
    return reference() if reference else None


def claim(weights: Iterable[Tensor], owner: object) -> None:
    """Add an owner to each weight that does not have it yet."""
    reference = weakref.ref(owner)
    for weight in weights:
        if reference not in getattr(vars(weight).get(_KEY), "owners", ()):
            amend(weight, owners=(*map(weakref.ref, owners_of(weight)), reference))


def held_by_one(weights: Iterable[Tensor], owner: object) -> list[Tensor]:
    """Return the weights that have this owner and no other."""
    only = (weakref.ref(owner),)
    return [w for w in weights if getattr(vars(w).get(_KEY), "owners", None) == only]
