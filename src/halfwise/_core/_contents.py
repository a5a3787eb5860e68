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
    return [leaf for leaf in _leaves(value, set(), True) if isinstance(leaf, Tensor)]


def arrays(output: Any) -> list[Any]:
    """Return a copy of each tensor, array and number in an output, for `distance`."""
    found: list[Any] = []
    for leaf in _leaves(output, set(), True):
        is_nested = isinstance(leaf, Tensor) and leaf.is_nested
        found += map(as_array, leaf.unbind() if is_nested else [leaf])
    return found


def _leaves(value: Any, above: set[int], with_numbers: bool) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif isinstance(value, numbers.Number):
        if with_numbers:
            yield value
    elif not isinstance(value, _OPAQUE) and id(value) not in above:
        if isinstance(value, Mapping):
            items = list(value.values())
        elif isinstance(value, list | tuple):
            items = list(value)
        else:
            slots = (getattr(value, name, None) for name in getattr(value, "__slots__", ()))
            items = [*getattr(value, "__dict__", {}).values(), *slots]
            # An object's numbers are its settings, unless it is a record of results.
            with_numbers &= hasattr(value, "__dataclass_fields__")
        for item in items:
            yield from _leaves(item, above | {id(value)}, with_numbers)
