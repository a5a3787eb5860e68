"""Reading examples from an `.npz` or a `.safetensors` file."""

import collections
import io
import json
import math
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from halfwise._core import first_line, printable
from halfwise.conversion._examples import Example, checked_file

MAX_BYTES = 4 << 30
MAX_ARRAYS = 100_000
MAX_INDEX_BYTES = 16 << 20
# A mask of zeros compresses as well as a zip bomb does, so the ratio counts only above this size.
FREE_EXPANSION, MAX_RATIO = 256 << 20, 20

_MAX_NPY_HEADER = 10_000  # NumPy's own limit, which it checks only after reading the header
_TOO_MANY = (
    f"a file may hold at most {MAX_ARRAYS:,} arrays, "
    f"whose names and shapes may take {MAX_INDEX_BYTES >> 20} MiB."
)


def read_example_file(path: Path) -> list[Example]:
    """Return the examples in a file: one, or several with names like `0/x` and `1/x`."""
    suffix = checked_file(path, "examples", (".npz", ".safetensors"))
    try:
        _check_size(path.stat().st_size)
        arrays = _npz(path) if suffix == ".npz" else _safetensors(path)
    except Exception as error:  # Each parser has errors of its own for damaged data.
        cause = printable(first_line(error))
        raise ValueError(f"{path} cannot be read as {suffix}: {cause}") from None
    if not arrays:
        raise ValueError(f"{path} holds no arrays.")
    numbered = [re.fullmatch(r"(\d{1,9})/(.+)", name, re.S) for name in arrays]
    if not all(numbered):
        return [_positional(arrays)]
    groups: dict[int, dict[str, Any]] = {}
    for match in filter(None, numbered):
        number, name = int(match[1]), match[2]
        if name in groups.setdefault(number, {}):
            first = next(m[0] for m in numbered if m and (int(m[1]), m[2]) == (number, name))
            raise ValueError(f"{path} names one input twice, as {first!r} and {match[0]!r}.")
        groups[number][name] = arrays[match[0]]
    return [groups[number] for number in sorted(groups)]


def _positional(arrays: dict[str, Any]) -> Example:
    """Arrays that `numpy.savez` was given by position are named `arr_0`, `arr_1` and so on."""
    names = [f"arr_{index}" for index in range(len(arrays))]
    return tuple(arrays[name] for name in names) if set(names) == set(arrays) else arrays


class _Archive(io.BufferedReader):
    """`zipfile` reads an index in one piece, and builds all its entries before we can count."""

    is_opening = True

    def read(self, size: int | None = -1) -> bytes:
        if self.is_opening and size and size > MAX_INDEX_BYTES:
            raise ValueError(_TOO_MANY)
        return super().read(size)


def _npz(path: Path) -> dict[str, Any]:
    with _Archive(io.FileIO(path)) as file, zipfile.ZipFile(file) as archive:
        file.is_opening = False
        entries = archive.infolist()
        names = [entry.filename.removesuffix(".npy") for entry in entries]
        _check_names(names)
        size = sum(entry.file_size for entry in entries)
        _check_size(size)
        if size > FREE_EXPANSION + MAX_RATIO * path.stat().st_size:
            raise ValueError(
                f"it expands to {size >> 20:,} MiB, and the limit is {FREE_EXPANSION >> 20} MiB "
                f"plus {MAX_RATIO} times the file's size. Save it uncompressed, with numpy.savez."
            )
        return {name: _array(archive, entry) for name, entry in zip(names, entries, strict=True)}


def _array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Any:
    # `zipfile` puts no bound on what one read of the other methods expands to.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{entry.filename!r} has a compression that NumPy does not write.")
    npy = np.lib.format
    with archive.open(entry) as file:
        head = io.BytesIO(file.read(_MAX_NPY_HEADER + 12))
        is_first = npy.read_magic(head) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read_header(head)
        if dtype.hasobject:
            raise ValueError(f"{entry.filename!r} holds pickled objects, which could run code.")
        # NumPy allocates what the header asks for. Elements of no size would allow any number.
        held = entry.file_size - head.tell()
        if math.prod(shape) * max(dtype.itemsize, 1) != held:
            raise ValueError(
                f"{entry.filename!r} has {held:,} bytes, which does not fit its shape, {shape}."
            )
        file.seek(0)
        array = npy.read_array(file, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _safetensors(path: Path) -> dict[str, Any]:
    from safetensors.torch import load

    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > path.stat().st_size - 8:
            raise ValueError("its header is longer than the file.")
        index = file.read(min(length, MAX_INDEX_BYTES))
    # An array has one object and two lists. Counting brackets spares us building too many.
    if length > MAX_INDEX_BYTES or index.count(b"{") + index.count(b"[") > 4 * MAX_ARRAYS:
        raise ValueError(_TOO_MANY)
    # The library would keep the last of two arrays that have one name.
    pairs = json.loads(index, object_pairs_hook=tuple)
    if not isinstance(pairs, tuple):
        raise ValueError("its header is not a JSON object.")
    _check_names(name for name, _ in pairs if name != "__metadata__")
    return dict(load(path.read_bytes()))


def _check_names(names: Iterable[str]) -> None:
    counts = collections.Counter(names)
    if counts.total() > MAX_ARRAYS:
        raise ValueError(_TOO_MANY)
    for name, count in counts.items():
        if count > 1:
            raise ValueError(f"the name {name!r} is given twice.")


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"examples may take at most {MAX_BYTES >> 30} GiB.")
