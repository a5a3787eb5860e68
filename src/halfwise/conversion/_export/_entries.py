"""Reading the entries of a `.pt2` file, and the JSON in them, within limits."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

MIB = 1 << 20
_MOST_ENTRIES = 100_000
_MOST_JSON, _DEEPEST_JSON = 256 * MIB, 200
# What a file of any size may expand to, and how much more for each of its bytes.
_ALLOWANCE, _ALLOWANCE_PER_BYTE = 64 * MIB, 16
# About how many bytes it takes to measure and parse what each of these marks stands for.
_JSON_COSTS = {b",": 32, b"[": 48, b"{": 48, b"]": 8, b"}": 8, b'"': 8}
_CHUNK, _LARGEST_DIRECTORY = MIB, 16 * MIB
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{}"'))


def quoted(text: str) -> str:
    """Return a piece of the file, fit for one line of a message."""
    return repr(text if len(text) <= 80 else f"{text[:80]}...")


class Allowance:
    """The memory that a file's contents may still take. PyTorch itself compresses nothing."""

    def __init__(self, file_size: int) -> None:
        self._whole = self._left = _ALLOWANCE + _ALLOWANCE_PER_BYTE * file_size

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ValueError(
                f"it expands to over {self._whole // MIB:,} MiB, the limit for a file of its size."
            )


class _ShortReads:
    """A file that refuses a long read. `zipfile` takes its directory in one, to parse all of it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell, self.seekable = file, file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        if size > _LARGEST_DIRECTORY:
            raise ValueError(f"its list of entries is over {_LARGEST_DIRECTORY // MIB} MiB.")
        return self._file.read(size)


class Entries:
    """A zip archive whose entries are named without their one root folder."""

    def __init__(self, file: IO[bytes], allowance: Allowance) -> None:
        self.allowance = allowance
        try:
            self._zip = zipfile.ZipFile(_ShortReads(file))
            # In a file that was cut short, `zipfile` can find the end of the archive inside it.
            if all(entry.header_offset for entry in self._zip.infolist()):
                raise zipfile.BadZipFile
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
            raise ValueError("it is truncated, or not a .pt2 file.") from None
        listed = [entry for entry in self._zip.infolist() if not entry.filename.endswith("/")]
        if len(listed) > _MOST_ENTRIES:
            raise ValueError(f"it has over {_MOST_ENTRIES:,} entries.")
        self._entries: dict[str, zipfile.ZipInfo] = {}
        for entry in listed:
            root, _, name = entry.filename.partition("/")
            if not name or not listed[0].filename.startswith(f"{root}/"):
                raise ValueError("it holds no program in torch.export.save's present format.")
            if self._entries.setdefault(name, entry) is not entry:
                raise ValueError(f"it holds {quoted(name)} twice.")
            if not entry.CRC:  # Writing checksums can be switched off.
                del entry.CRC

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def size(self, name: str) -> int:
        if name not in self._entries:
            raise ValueError(f"it is damaged: {quoted(name)} is missing.")
        return self._entries[name].file_size

    def read(self, name: str) -> bytes:
        self.allowance.spend(self.size(name))
        data = io.BytesIO()
        data.writelines(self._chunks(name))
        return data.getvalue()

    def array(self, name: str, zeros_are_free: bool = False) -> np.ndarray:
        """Return an entry's bytes. Long runs of zeros take no memory until they are changed."""
        self.allowance.spend(0 if zeros_are_free else self.size(name))
        result, start = np.zeros(self.size(name), np.uint8), 0
        for chunk in self._chunks(name):
            if (part := np.frombuffer(chunk, np.uint8)).max():
                self.allowance.spend(len(part) if zeros_are_free else 0)
                result[start : start + len(part)] = part
            start += len(part)
        return result

    def json(self, name: str) -> Any:
        if self.size(name) > _MOST_JSON:
            raise ValueError(f"its {quoted(name)} is over {_MOST_JSON // MIB} MiB.")
        return parsed(self.read(name), self.allowance)

    def _chunks(self, name: str) -> Iterator[bytes]:
        entry, size = self._entries[name], 0
        # The other methods expand a whole block at once, and PyTorch reads neither.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"its {quoted(name)} is compressed in a way that PyTorch cannot read.")
        try:
            with self._zip.open(entry) as data:
                while chunk := data.read(_CHUNK):
                    size += len(chunk)
                    yield chunk
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
            size = -1
        if size != entry.file_size:
            raise ValueError(f"it is damaged: {quoted(name)} fails its checksum.")


def parsed(data: bytes, allowance: Allowance) -> Any:
    """Return the value of some JSON, whose cost and depth are measured before it is parsed."""
    allowance.spend(sum(size * data.count(mark) for mark, size in _JSON_COSTS.items()))
    text = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    marks = np.frombuffer(text, np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(is_quote | np.logical_xor.accumulate(is_quote))]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    if steps.cumsum(dtype=np.int16).max(initial=0) > _DEEPEST_JSON:
        raise ValueError(f"its JSON is nested over {_DEEPEST_JSON} deep.")
    try:
        return json.loads(data.decode(), object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"it is damaged: its JSON does not parse: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"its JSON gives the key {quoted(key)} twice.")
        result[key] = value
    return result
