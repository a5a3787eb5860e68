"""Finding and replacing the tensors inside whatever a module or an op takes or returns.

PyTorch's pytree would not do for that: it sees only registered dataclasses and mappings, and it
rebuilds every container, even one in which nothing changes.
"""

import copy
import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from halfwise._compat import torch_compile, torch_export


def map_tensors(change: Callable[[Any], Any], value: Any, kinds: Any = Tensor) -> Any:
    """Apply `change` inside tuples, lists, dicts and dataclasses, copying only what changes.

    It is applied to each instance of `kinds`, which may name other classes besides `Tensor`.
    """
    return change(value) if isinstance(value, kinds) else _mapped(change, value, kinds)[0]


def _mapped(change: Callable[[Any], Any], value: Any, kinds: Any) -> tuple[Any, bool]:
    """Also tell whether anything changed. Dynamo traces this, and cannot ask `is` of containers."""
    if isinstance(value, kinds):
        new = change(value)
        return new, new is not value
    if value is None or isinstance(value, (int, float, str)):
        return value, False
    changed: dict[Any, Any] = {}
    if isinstance(value, (list, tuple)):
        if changed := _changed(change, enumerate(value), kinds):
            items = [changed.get(position, item) for position, item in enumerate(value)]
            value = _sequence_like(value, items)
    elif isinstance(value, MutableMapping):
        if changed := _changed(change, value.items(), kinds):
            value = _copied(value)
            for key, item in changed.items():
                value[key] = item
    elif isinstance(value, SimpleNamespace):
        if changed := _changed(change, vars(value).items(), kinds):
            value = SimpleNamespace(**{**vars(value), **changed})
    elif _is_dataclass(value) and (changed := _changed(change, _fields(value), kinds)):
        value = _copied(value)
        for name, item in changed.items():
            object.__setattr__(value, name, item)  # It may be frozen.
    return value, len(changed) > 0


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
    changed = {}
    for key, old in items:
        new, is_changed = _mapped(change, old, kinds)
        if is_changed:
            changed[key] = new
    return changed


def _sequence_like(value: Any, items: list[Any]) -> Any:
    kind = type(value)
    if not hasattr(value, "_make"):
        return kind(items)
    return kind(*items) if is_dynamo_compiling() else kind._make(items)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]


def _copied(value: Any) -> Any:
    """Return a shallow copy. Dynamo cannot trace `copy.copy` of most containers."""
    if not is_dynamo_compiling():
        return copy.copy(value)
    kind: Any = type(value)
    if kind is dict:
        return dict(value.items())
    if kind is OrderedDict:  # PyTorch 2.14 cannot trace a call of `kind` itself.
        return OrderedDict(value.items())
    if kind is defaultdict:
        return defaultdict(value.default_factory, dict(value.items()))
    if not torch_compile.TRACES_ATTRIBUTES:
        return value  # It cannot be copied whole, so it is changed in place.
    new = kind.__new__(kind)
    for name, item in _fields(value) if _is_dataclass(value) else ():
        object.__setattr__(new, name, item)
    for name, item in value.__dict__.items() if hasattr(value, "__dict__") else ():
        object.__setattr__(new, name, item)
    if isinstance(value, UserDict):
        new.data = {}
    for key, item in value.items() if isinstance(value, MutableMapping) else ():
        new[key] = item
    return new
