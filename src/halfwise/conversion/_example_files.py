"""Reading examples from an `.npz` or a `.safetensors` file."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from halfwise._errors import first_line
from halfwise.conversion._examples import Example, checked_file

MAX_BYTES = 4 << 30
MAX_ARRAYS = 100_000


def read(path: Path) -> list[Example]:
    """Return the examples in a file: one, or several with names like `0/x` and `1/x`."""
    suffix = checked_file(path, "examples", (".npz", ".safetensors"))
    try:
        arrays = _npz(path) if suffix == ".npz" else _safetensors(path)
    except Exception as error:  # Each parser has errors of its own for damaged data.
        raise ValueError(f"{path} cannot be read as {suffix}: {first_line(error)}") from None
    if not arrays:
        raise ValueError(f"{path} holds no arrays.")
    numbered = [re.fullmatch(r"(\d{1,9})/(.+)", name, re.S) for name in arrays]
    if not all(numbered):
        return [_positional(arrays)]
    groups: dict[int, dict[str, Any]] = {}
    for match, array in zip(filter(None, numbered), arrays.values(), strict=True):
        groups.setdefault(int(match[1]), {})[match[2]] = array
    return [groups[number] for number in sorted(groups)]


def _positional(arrays: dict[str, Any]) -> Example:
    """`numpy.savez` gives these names to arrays that have none."""
    names = [f"arr_{index}" for index in range(len(arrays))]
    return tuple(arrays[name] for name in names) if set(names) == set(arrays) else arrays


def _npz(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        _check_size(sum(entry.file_size for entry in entries), len(entries))
        arrays = {}
        for entry in entries:
            with archive.open(entry) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
            native = array.astype(array.dtype.newbyteorder("="), copy=False)
            arrays[entry.filename.removesuffix(".npy")] = native
    return arrays


def _safetensors(path: Path) -> dict[str, Any]:
    from safetensors.torch import load

    _check_size(path.stat().st_size, 0)
    return dict(load(path.read_bytes()))


def _check_size(size: int, count: int) -> None:
    if size > MAX_BYTES or count > MAX_ARRAYS:
        raise ValueError(f"examples may take {MAX_BYTES >> 30} GiB, in {MAX_ARRAYS:,} arrays.")
