"""An audit as strict JSON with a format version, and back.

The keys are the fields of `Summary` and of what it holds, so renaming one changes the format.
"""

import dataclasses
import json
import math
import os
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from halfwise._errors import printable
from halfwise.diagnosis._findings import Summary
from halfwise.diagnosis._portable import portable
from halfwise.diagnosis._wording import Sources, shortened
from halfwise.policy import Policy
from halfwise.policy._file import refuse_newer

VERSION = 1
MAX_BYTES = 64 << 20
# JSON has no such numbers, so they are written as these strings.
_NOT_FINITE = ("inf", "-inf", "nan")
_EXPECTED = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}


def render(summary: Summary, sources: Sources) -> str:
    """Return the file's text."""
    summary, sources = portable(summary, sources)
    table = {"version": VERSION, **_plain(summary), "source_lines": dict(sources.lines)}
    return json.dumps(table, indent=1, allow_nan=False) + "\n"


def read(path: str | os.PathLike[str]) -> tuple[Summary, Sources]:
    """Return what a file holds. Keys that this version does not know are ignored."""
    table = _parsed(path)
    if not isinstance(table, dict) or not {"version", "findings"} <= table.keys():
        raise ValueError('This is not an audit report: one has a "version" and "findings".')
    version = table["version"]
    if type(version) is not int or version < 1:
        raise _wrong("version", f"a whole number such as {VERSION}", version)
    refuse_newer(version, VERSION)
    lines = _typed(table.get("source_lines", {}), Mapping[str, str], "source_lines")
    return _typed(table, Summary, ""), Sources(lines)


def _plain(value: Any) -> Any:
    if isinstance(value, Policy):
        # A rule that is a function cannot be written, and the rest would be another policy.
        return None if any(map(callable, value.ops.values())) else _plain(value._fields())
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _parsed(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"A report may hold at most {MAX_BYTES:,} bytes.")
    if not data.strip():
        raise ValueError("The file is empty.")
    if data.lstrip().startswith(b"<"):
        raise ValueError("This looks like HTML, and only a report saved as .json can be loaded.")
    try:
        return json.loads(data)  # Given bytes, it finds the encoding and skips a byte order mark.
    except UnicodeDecodeError as error:
        raise ValueError(f"Byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    except RecursionError:
        raise ValueError("This is not an audit report: it nests too deeply.") from None
    except ValueError as error:
        raise ValueError(f"Not valid JSON: {error}.") from None


def _typed(value: Any, kind: Any, where: str) -> Any:
    """Return `value` as the annotation `kind` describes it, or say what is wrong and where."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _typed(value, arguments[0], where)
    if kind in _EXPECTED:
        return _scalar(value, kind, where)
    if origin is Sequence:
        if not isinstance(value, list):
            raise _wrong(where, "a list", value)
        return tuple(_typed(item, arguments[0], f"{where}[{i}]") for i, item in enumerate(value))
    if not isinstance(value, dict):
        raise _wrong(where, "an object", value)
    if origin is Mapping:
        return {k: _typed(item, arguments[1], f"{where}[{k!r}]") for k, item in value.items()}
    if kind is Policy:
        try:
            return Policy(**value)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{where}: {printable(error)}") from None
    return _record(value, kind, where)


def _record(table: dict[str, Any], kind: Any, where: str) -> Any:
    found = {}
    for field in dataclasses.fields(kind):
        name = f"{where}.{field.name}".lstrip(".")
        if field.name in table:
            found[field.name] = _typed(table[field.name], field.type, name)
        elif field.default is field.default_factory:  # Both are MISSING.
            raise ValueError(f"{name} is missing.")
    return kind(**found)


def _scalar(value: Any, kind: type, where: str) -> Any:
    if kind is float and (type(value) is int or value in _NOT_FINITE):
        return float(str(value))  # By way of text, a huge integer is inf and not an error.
    if type(value) is not kind:
        raise _wrong(where, _EXPECTED[kind], value)
    return value


def _wrong(where: str, expected: str, value: Any) -> ValueError:
    if isinstance(value, list | dict):
        found = "a list" if isinstance(value, list) else "an object"
    else:
        found = shortened(json.dumps(value), 40)
    return ValueError(f"{where} must be {expected}, not {found}.")
