"""Examples: their forms, and matching them to a model's inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from halfwise._core import suggest

Example = tuple[Any, ...] | dict[str, Any]
Feed = dict[str, Any]  # an example that was checked, with a value for each of the graph's inputs


class Input(NamedTuple):
    """What a model takes. A dimension is a size, a name, or `None` for any size."""

    name: str
    dtype: str
    shape: Sequence[int | str | None] | None

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.name}: {self.dtype}"
        sizes = ("any" if size is None else str(size) for size in self.shape)
        return f"{self.name}: {self.dtype} [{', '.join(sizes)}]"


def checked_file(path: Path, what: str, suffixes: Sequence[str]) -> str:
    """Return the suffix of a file that exists and has one of `suffixes`."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such {what} file.")
    if not path.is_file():
        raise ValueError(f"{path} is not an ordinary file. Name the {what} file itself.")
    if (suffix := path.suffix.lower()) not in suffixes:
        raise ValueError(
            f"{path}: the name of the {what} file must end in {' or '.join(suffixes)}."
        )
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    return suffix


def listed(examples: Any) -> list[Example]:
    """Return the examples as a list of tuples and dicts."""
    if examples is None:
        return []
    if isinstance(examples, Mapping):
        examples = [examples]
    is_array = isinstance(examples, torch.Tensor | np.ndarray)
    if is_array or not hasattr(examples, "__iter__"):
        raise TypeError("examples must be a list of tuples or dicts. For one input, write [(x,)].")
    items = list(examples)
    if isinstance(examples, tuple) and any(isinstance(i, torch.Tensor | np.ndarray) for i in items):
        return [examples]  # One call's arguments, as torch.export takes them.
    return [
        dict(i) if isinstance(i, Mapping) else tuple(i) if isinstance(i, list | tuple) else (i,)
        for i in items
    ]


def by_name(example: Example, names: Sequence[str], place: str) -> list[Any]:
    """Return an example's values in the order of the model's inputs."""
    takes = f"The model's inputs are: {', '.join(names) or 'none'}."
    if isinstance(example, tuple):
        if len(example) != len(names):
            raise ValueError(f"{place} has {len(example)} values, not {len(names)}. {takes}")
        return list(example)
    for name in example:
        if name not in names:
            raise ValueError(
                f"{place} has an unknown input {name!r}.{suggest(name, names)} {takes}"
            )
    if missing := [name for name in names if name not in example]:
        raise ValueError(f"{place} lacks the input {missing[0]!r}. {takes}")
    return [example[name] for name in names]


def check(value: Any, wanted: Input, place: str) -> None:
    """Raise unless an array or tensor has the input's type and shape."""
    got = Input(wanted.name, str(value.dtype).removeprefix("torch."), tuple(value.shape))
    fault = "type" if got.dtype != wanted.dtype else None
    if wanted.shape is not None and (
        len(wanted.shape) != value.ndim
        or any(
            isinstance(a, int) and a != b for a, b in zip(wanted.shape, value.shape, strict=True)
        )
    ):
        fault = "shape"
    if fault:
        raise ValueError(
            f"{place} has the wrong {fault}: it gives {got}; the model takes {wanted}."
        )
