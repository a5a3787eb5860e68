"""Reading a text file, however it was saved."""

import codecs
import os
import re

from halfwise.cli._terminal import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNMARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f]")
_SAMPLE = 1 << 16


def read_text(path: str, encoding: str | None, most_megabytes: int) -> str:
    """Return a file's text. A byte-order mark beats `encoding`."""
    data = _read_bytes(path, most_megabytes)
    if data.startswith(b"%PDF-"):  # Much of one can pass for text.
        raise _not_text(path)
    marked = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    chosen = marked or encoding or _unmarked_encoding(data)
    try:
        text = data.decode(chosen)
    except LookupError:
        raise InputError(
            f"{encoding!r} is not a text encoding. Try a name like cp1252 or shift_jis."
        ) from None
    except UnicodeError as error:
        if marked or encoding or not _is_binary(data[:_SAMPLE].decode("latin-1")):
            where = f" at byte {error.start:,}" if isinstance(error, UnicodeDecodeError) else ""
            fix = "" if marked else ", or name its encoding, as in --encoding cp1252"
            name = chosen.removesuffix("-sig").upper()
            raise InputError(f"{path} is not valid {name}{where}. Save it as UTF-8{fix}.") from None
        raise _not_text(path) from None
    if _is_binary(text):
        raise _not_text(path)
    return text


def _read_bytes(path: str, most_megabytes: int) -> bytes:
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder. Name a text file.")
    limit = most_megabytes * 10**6
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)  # A pipe has no size to ask for.
    except OSError as error:
        raise InputError(f"Cannot read {path or 'an empty name'}: {error.strerror}.") from None
    if len(data) > limit:
        raise InputError(f"{path} is over the limit of {most_megabytes} MB. Use a part of it.")
    return data


def _unmarked_encoding(data: bytes) -> str:
    """UTF-16 and -32 have zero bytes, and show spaces only when read in the right byte order."""
    sample = data[:_SAMPLE]
    if b"\0" not in sample:
        return "utf-8"
    spaces = {}
    for name in _UNMARKED:
        try:
            text = codecs.getincrementaldecoder(name)().decode(sample)
        except UnicodeError:
            continue
        count = text.count(" ") + text.count("\n")
        # A stray zero byte in 8-bit text can pass for one wide space, but not for many.
        if count > 1 + len(text) // 1000 and not _is_binary(text):
            spaces[name] = count
    return max(spaces, key=spaces.__getitem__, default="utf-8")


def _is_binary(text: str) -> bool:
    """A few control characters, such as a final Ctrl-Z or a log's colours, do not count."""
    sample = text[:_SAMPLE]
    return len(_CONTROLS.findall(sample)) > 1 + len(sample) // 25


def _not_text(path: str) -> InputError:
    return InputError(f"{path} is a binary file, not text. Unpack it or save it as plain text.")
