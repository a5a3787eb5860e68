"""The policy file: TOML with a format version, for people to edit."""

import dataclasses
import io
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tomli_w

from halfwise._core import replacing
from halfwise.policy._choices import choose
from halfwise.policy._rules import keyed, op_key

VERSION = 1
MAX_BYTES = 1 << 20
MAX_DEPTH = 100
MAX_TABLE_NAME = 1000
TOO_DEEP = f"Keys and tables may nest at most {MAX_DEPTH} deep."

_PART = r"""[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+"""
_KEY = rf"({_PART}(?:\.{_PART})*+)"
_LONG_KEY = re.compile(rf"(?:\.{_PART}){{{MAX_DEPTH + 1}}}")


def write(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    """Write a policy's fields to `path`, atomically."""
    ops = {op: _written_rule(op, rule) for op, rule in fields["ops"].items()}
    text = tomli_w.dumps({"version": VERSION, **fields, "ops": ops})
    with replacing(path, "policy") as file:
        file.write(text.encode())


def read(path: str | os.PathLike[str], known: Collection[str]) -> dict[str, Any]:
    """Return the policy fields in a file."""
    table = _parsed(path)
    # The version comes first, since a newer file may have keys that are unknown here.
    version = next((v for key, v in table.items() if key.strip().lower() == "version"), VERSION)
    if type(version) is not int or version < 1:
        raise ValueError(f"version must be a whole number such as {VERSION}, not {version!r}.")
    refuse_newer(version, VERSION)
    fields = keyed(table.items(), lambda key: choose("key", key, ("version", *known)))
    for field, name_of in ("ops", op_key), ("modules", str.strip):
        if isinstance(fields.get(field), dict):
            items = _flattened(fields[field], field == "ops")
            fields[field] = keyed(items, name_of, f" in [{field}]")
    fields.pop("version", None)
    if not fields:
        raise ValueError('The file holds no policy. The shortest one is: dtype = "bfloat16"')
    return fields


def refuse_newer(version: int, newest: int) -> None:
    """Raise if a file's format is later than the one that this halfwise writes."""
    if version > newest:
        raise ValueError(
            f"The file has format version {version}, and this halfwise reads up to {newest}. "
            "Upgrade halfwise."
        )


def _parsed(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"A policy file may hold at most {MAX_BYTES:,} bytes.")
    try:
        # Like JSON, TOML starts with an ASCII character, whose zero bytes show the encoding.
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"Byte {error.start} is not {error.encoding.upper()}. Save the file as UTF-8."
        ) from None
    if _LONG_KEY.search(text):  # The parser takes quadratic time over a dotted key.
        raise ValueError(TOO_DEEP)
    try:
        return tomllib.loads(text + "\n")  # With this, a fault in the last line has a number.
    except tomllib.TOMLDecodeError as error:
        raise ValueError(_complaint(str(error), text)) from None


def _complaint(message: str, text: str) -> str:
    """Reword the parser's message, which for a repeated key gives only where its value ends."""
    if end := re.match(r"Cannot overwrite a value \(at line (\d+)", message):
        for number, line in reversed([*enumerate(text.split("\n")[: int(end[1])], 1)]):
            if key := re.match(rf"{_KEY}=|[ \t]*+\[++{_KEY}\]++[ \t]*+(?:#|$)", line):
                name = (key[1] or key[2]).strip()
                return (
                    f"Line {number}: the key {name!r} is given twice, or overlaps an earlier one. "
                    "Keep one, and put quotes around a path that has dots."
                )
    if message.startswith(("Cannot", "Duplicate")):
        return f"A key is given twice: {message}. Keep one."
    return (
        f"Not valid TOML: {message}. Words and patterns need straight quotes, "
        'as in "blocks.*" = "float32".'
    )


def _flattened(
    table: dict[str, Any], conditions: bool, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Undo the nesting that TOML gives an unquoted dotted key, such as `encoder.head`."""
    if prefix.count(".") > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if len(prefix) > MAX_TABLE_NAME + 1:  # Each key in the table repeats it.
        raise ValueError(f"A table's name may have at most {MAX_TABLE_NAME:,} characters.")
    for key, value in table.items():
        inner = {name.strip().lower() for name in value} if isinstance(value, dict) else set()
        if inner and not (conditions and inner & {"argument", "values", "rule"}):
            yield from _flattened(value, conditions, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _written_rule(op: str, rule: Any) -> Any:
    if callable(rule):
        raise ValueError(
            f"The rule for {op!r} is a function, which a file cannot hold. "
            "Write it as halfwise.policy.When(argument, values, rule)."
        )
    if isinstance(rule, str):
        return rule
    conditions = [dataclasses.asdict(condition) for condition in rule]
    return conditions[0] if len(conditions) == 1 else conditions
