"""Reading a text file, however it was saved."""

import os
import re

from halfwise.cli._terminal import InputError

# Older encodings look too much alike to be guessed, so the user names them.
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f]")
_SAMPLE = 1 << 16


def read_text(path: str, encoding: str | None, most_megabytes: int) -> str:
    """Return a file's text. A byte-order mark beats `encoding`."""
    import charset_normalizer  # Only a text of the user's needs it.

    data = _read_bytes(path, most_megabytes)
    found = charset_normalizer.from_bytes(data, cp_isolation=_UNICODE).best()
    if found is not None and (found.bom or not encoding):
        encoding = found.encoding
    if not encoding:
        raise _not_text(path)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InputError(
            f"{encoding!r} is not a text encoding. Try a name like cp1252 or shift_jis."
        ) from None
    except UnicodeError as error:
        where = f" at byte {error.start:,}" if isinstance(error, UnicodeDecodeError) else ""
        raise InputError(
            f"{path} is not valid {encoding}{where}. Save it as UTF-8, or name its --encoding."
        ) from None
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


def _is_binary(text: str) -> bool:
    """A few control characters, such as a final Ctrl-Z or a log's colours, do not count."""
    sample = text[:_SAMPLE]
    is_pdf = sample.startswith("%PDF-")  # Much of one can pass for text.
    return is_pdf or len(_CONTROLS.findall(sample)) > 1 + len(sample) // 25


def _not_text(path: str) -> InputError:
    return InputError(
        f"{path} is binary, damaged, or not recognised as UTF-8, UTF-16 or UTF-32. "
        "Save it as UTF-8 text, or name its encoding, as in --encoding cp1252."
    )
