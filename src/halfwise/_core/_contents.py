"""Every tensor and number in a model's arguments or results, even inside objects such as caches."""

import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from halfwise._core._distance import as_array

_OPAQUE = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, str, bytes)


def tensors_within(value: Any) -> list[Tensor]:
    """Return a value's tensors. Unlike `tensors_in`, it looks inside objects such as caches."""
    return [leaf for _, leaf in _leaves(value, "", set(), True) if isinstance(leaf, Tensor)]


def arrays(output: Any) -> list[Any]:
    """Return a copy of each tensor, array and number in an output, for `distance`."""
    return [array for _, array in named_arrays(output)]


def named_arrays(output: Any) -> list[tuple[str, Any]]:
    """Return the same, each after the keys and attributes that lead to it."""
    found: list[tuple[str, Any]] = []
    for name, leaf in _leaves(output, "", set(), True):
        is_nested = isinstance(leaf, Tensor) and leaf.is_nested
        found += [(name, as_array(part)) for part in (leaf.unbind() if is_nested else [leaf])]
    return found


def _leaves(
    value: Any, path: str, above: set[int], with_numbers: bool
) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray):
        yield path, value
    elif isinstance(value, numbers.Number):
        if with_numbers:
            yield path, value
    elif not isinstance(value, _OPAQUE) and id(value) not in above:
        if isinstance(value, Mapping):
            items = list(value.items())
        elif isinstance(value, list | tuple):
            items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
        else:
            slots = ((name, getattr(value, name, None)) for name in getattr(value, "__slots__", ()))
            items = [*getattr(value, "__dict__", {}).items(), *slots]
            # An object's numbers are its settings, unless it is a record of results.
            with_numbers &= hasattr(value, "__dataclass_fields__")
        for key, item in items:
            yield from _leaves(item, f"{path}.{key}".lstrip("."), above | {id(value)}, with_numbers)
