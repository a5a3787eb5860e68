"""The policy file: TOML with a format version, for people to edit."""

import codecs
import dataclasses
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tomli_w

from halfwise._files import replacing
from halfwise.policy._choices import choose

VERSION = 1
MAX_BYTES = 1 << 20
MAX_DEPTH = 100


def write(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    """Write a policy's fields to `path`, atomically."""
    ops = {op: _written_rule(op, rule) for op, rule in fields["ops"].items()}
    text = tomli_w.dumps({"version": VERSION, **fields, "ops": ops})
    with replacing(path, "policy") as file:
        file.write(text.encode())


def read(path: str | os.PathLike[str], known: Collection[str]) -> dict[str, Any]:
    """Return the policy fields in a file."""
    table = _parsed(path)
    version = next((value for key, value in table.items() if key.lower() == "version"), VERSION)
    if type(version) is not int or version < 1:
        raise ValueError(f"version must be a whole number such as {VERSION}, not {version!r}.")
    refuse_newer(version, VERSION)
    fields: dict[str, Any] = {}
    for key, value in table.items():
        field = choose("key", key, ("version", *known))
        if field in fields:
            raise ValueError(f"The key {field!r} is given twice. Keep one.")
        is_table = field in ("ops", "modules") and isinstance(value, dict)
        fields[field] = dict(_flattened(value, field == "ops")) if is_table else value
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
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"Byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    too_deep = ValueError(f"Keys and tables may nest at most {MAX_DEPTH} deep.")
    # The parser takes quadratic time over a dotted key.
    if any(line.partition("=")[0].partition("#")[0].count(".") > MAX_DEPTH for line in lines):
        raise too_deep
    try:
        return tomllib.loads("\n".join(lines))
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"Not valid TOML: {error}. Words and patterns need straight quotes, "
            'as in "blocks.*" = "float32".'
        ) from None


def _flattened(
    table: dict[str, Any], conditions: bool, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Undo the nesting that TOML gives an unquoted dotted key, such as `encoder.head`."""
    if depth > MAX_DEPTH:
        raise ValueError(f"Keys and tables may nest at most {MAX_DEPTH} deep.")
    for key, value in table.items():
        is_nested = isinstance(value, dict) and value
        if is_nested and not (
            conditions and {"argument", "values", "rule"} & {*map(str.lower, value)}
        ):
            for rest, rule in _flattened(value, conditions, depth + 1):
                yield f"{key}.{rest}", rule
        else:
            yield key, value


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
