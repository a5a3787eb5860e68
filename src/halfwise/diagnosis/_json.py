"""An audit as strict JSON with a format version, and back.

The keys are the fields of `Summary` and of what it holds, so renaming one changes the format.
"""

import copy
import dataclasses
import functools
import json
import math
import os
from collections.abc import Mapping, Sequence
from types import GenericAlias, NoneType
from typing import Annotated, Any, get_args, get_origin

import pydantic

from halfwise._core import printable
from halfwise.diagnosis._findings import Summary
from halfwise.diagnosis._portable import portable
from halfwise.diagnosis._wording import Sources, shortened
from halfwise.policy import Policy, refuse_newer

VERSION = 1
MAX_BYTES = 64 << 20
# JSON has no such numbers, so they are written as these strings.
_NOT_FINITE = ("inf", "-inf", "nan")
# What each of pydantic's errors expected, in JSON's words.
_EXPECTED = {"string_type": "a string", "int_type": "a whole number", "float_type": "a number"}
_EXPECTED |= {"bool_type": "true or false", "tuple_type": "a list"}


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
    lines = _validated(table.get("source_lines", {}), Mapping[str, str], "source_lines")
    return _validated(table, Summary, ""), Sources(lines)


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


def _validated(value: Any, kind: Any, where: str) -> Any:
    """Return `value` as the annotation `kind` describes it, or say what is wrong and where."""
    try:
        return _adapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors(include_url=False)[0]
    steps = (f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in fault["loc"])
    where = "".join([where, *steps]).lstrip(".")
    if fault["type"] == "missing":
        raise ValueError(f"{where} is missing.")
    if fault["type"] == "value_error":
        raise ValueError(f"{where}: {printable(fault['ctx']['error'])}")
    raise _wrong(where, _EXPECTED.get(fault["type"], "an object"), fault["input"])


@functools.cache
def _adapter(kind: Any) -> Any:
    return pydantic.TypeAdapter(_with_rules(kind))


def _with_rules(kind: Any) -> Any:
    """Add the format's rules to an annotation. `Summary` must load without pydantic."""
    rules: dict[Any, Any] = {int: pydantic.StrictInt, bool: pydantic.StrictBool, str: str}
    rules[float] = Annotated[pydantic.StrictFloat, pydantic.BeforeValidator(_number)]
    rules[Policy] = Annotated[dict[str, Any], pydantic.AfterValidator(_policy)]
    if kind in rules:
        return rules[kind]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = [(f.name, _with_rules(f.type), copy.copy(f)) for f in dataclasses.fields(kind)]
        as_original = pydantic.AfterValidator(lambda record: kind(**vars(record)))
        return Annotated[dataclasses.make_dataclass(kind.__name__, fields), as_original]
    item = _with_rules([part for part in get_args(kind) if part is not NoneType][-1])
    if get_origin(kind) is Sequence:
        return Annotated[GenericAlias(tuple, (item, ...)), pydantic.FailFast()]
    return GenericAlias(dict, (str, item)) if get_origin(kind) is Mapping else item | None


def _number(value: Any) -> Any:
    # By way of text, a huge integer is inf and not an error.
    return float(str(value)) if type(value) is int or value in _NOT_FINITE else value


def _policy(fields: dict[str, Any]) -> Policy:
    try:
        return Policy(**fields)
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None


def _wrong(where: str, expected: str, value: Any) -> ValueError:
    if isinstance(value, list | dict):
        found = "a list" if isinstance(value, list) else "an object"
    else:
        found = shortened(json.dumps(value), 40)
    return ValueError(f"{where} must be {expected}, not {found}.")
