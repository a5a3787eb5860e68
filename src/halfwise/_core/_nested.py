"""Finding and replacing the tensors inside whatever a module or an op takes or returns.

PyTorch's pytree would not do for that: it sees only registered dataclasses and mappings, and it
rebuilds every container, even one in which nothing changes.
"""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from halfwise._compat import torch_export


def map_tensors(change: Callable[[Any], Any], value: Any, kinds: Any = Tensor) -> Any:
    """Apply `change` inside tuples, lists, dicts and dataclasses, copying only what changes.

    It is applied to each instance of `kinds`, which may name other classes besides `Tensor`.
    """
    if isinstance(value, kinds):
        return change(value)
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, list | tuple):
        if not (changed := _changed(change, enumerate(value), kinds)):
            return value
        items = [changed.get(position, item) for position, item in enumerate(value)]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        if changed := _changed(change, value.items(), kinds):
            value = copy.copy(value)
            for key, item in changed.items():
                value[key] = item
        return value
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace(**map_tensors(change, vars(value), kinds))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
        if changed := _changed(change, fields, kinds):
            value = copy.copy(value)
            for name, item in changed.items():
                object.__setattr__(value, name, item)  # It may be frozen.
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors inside tuples, lists, dicts and dataclasses, in order."""
    if isinstance(value, Tensor):
        return [value]
    if type(value) in (tuple, list):  # Quickly, for an op's arguments.
        return [t for item in value if not isinstance(item, int | float) for t in tensors_in(item)]
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def flattened(value: Any) -> list[Any]:
    """Return all that is inside tuples, lists and dicts, tensor or not, in order."""
    return torch_export.flatten(value)[0]


def _changed(change: Callable[[Any], Any], items: Any, kinds: Any) -> dict[Any, Any]:
    return {key: new for key, old in items if (new := map_tensors(change, old, kinds)) is not old}
