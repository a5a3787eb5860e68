"""The `ops` and `modules` fields: checking them, and finding the rule for an op."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from halfwise._core import suggest
from halfwise.policy._arguments import argument_names
from halfwise.policy._choices import MODULE_RULES, RULES, choose
from halfwise.policy._conditions import When
from halfwise.policy._names import canonical, catalogue
from halfwise.policy._onnx_names import onnx_name
from halfwise.policy._table import Kind, default_entry

OpRule = str | tuple[When, ...] | Callable[..., str | None]

_CONDITION_KEYS = ("argument", "values", "rule")
_PRODUCTS = (Kind.PRODUCT, Kind.COMPOSITE)


def checked_ops(ops: object) -> dict[str, OpRule]:
    """Return `ops` with canonical names and rules, or raise."""
    checked: dict[str, OpRule] = {}
    for spelling, value in _items("ops", ops):
        name, rule = op_key(spelling), _op_rule(spelling, value)
        if "::" not in name:  # Another library's op may not be registered yet.
            matched = _matched_ops(spelling, name)
            if rule == "wide" and not any(default_entry(op).kind in _PRODUCTS for op in matched):
                raise ValueError(f'The rule "wide" is for products. Give {spelling!r} "float32".')
            if isinstance(rule, tuple):
                _check_arguments(spelling, matched, rule)
        if checked.setdefault(name, rule) != rule:
            raise ValueError(f"ops gives {name!r} two rules, under two spellings. Keep one.")
    return checked


def checked_modules(modules: object) -> dict[str, str]:
    """Return `modules` with canonical rules, or raise."""
    checked: dict[str, str] = {}
    for pattern, value in _items("modules", modules):
        rule = choose(f"rule for module {pattern!r}", value, MODULE_RULES)
        if checked.setdefault(pattern.strip(), rule) != rule:
            raise ValueError(f"modules gives {pattern.strip()!r} two rules. Keep one.")
    return checked


def op_key(spelling: str) -> str:
    """Return the one name under which a policy keeps an op, however it is spelled."""
    name = canonical(spelling)
    if (in_onnx := onnx_name(spelling)) and name not in _ruled_ops():
        return in_onnx
    return spelling.strip() if "::" in name else name


def keyed(
    items: Iterable[tuple[str, Any]], name_of: Callable[[str], str], place: str = ""
) -> dict[str, Any]:
    """Return the values by the names that their keys spell. Raise if two spell the same."""
    found: dict[str, tuple[str, Any]] = {}
    for key, value in items:
        if (name := name_of(key)) in found:
            first = found[name][0]
            spellings = "" if first == key == name else f", as {first!r} and {key!r}"
            raise ValueError(f"The key {name!r} is given twice{place}{spellings}. Keep one.")
        found[name] = key, value
    return {name: value for name, (_, value) in found.items()}


def op_rules(ops: Mapping[str, OpRule], op: str) -> list[OpRule]:
    """Return the entries of `ops` that match an op, the most specific first."""
    return [ops[pattern] for pattern in op_patterns(ops, [op])]


def op_patterns(ops: Iterable[str], names: Sequence[str]) -> list[str]:
    """Return the patterns that match any of an op's names, the most specific first."""
    # A bare `*` is about PyTorch's ops: another library's may need its types as they are.
    found = [p for p in ops if any(fnmatchcase(n, p) and ("::" in p) == ("::" in n) for n in names)]
    return sorted(found, key=specificity, reverse=True)


def enclosing(path: str) -> list[str]:
    """Return the paths from the root module down to this one."""
    parts = path.split(".") if path else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def specificity(pattern: str) -> tuple[bool, int, str]:
    """Rank patterns by their text alone, so that equal policies act alike in any order."""
    wildcards = sum(map(pattern.count, "*?["))
    return not wildcards, len(pattern) - wildcards, pattern


def _items(field: str, value: object) -> list[tuple[str, Any]]:
    if value is None:
        return []
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{field} must map names to rules, like {{'name': 'float32'}}: {value!r}")
    return list(value.items())


@functools.cache
def _ruled_ops() -> list[str]:
    return [op for op in catalogue() if default_entry(op).kind is not Kind.UNTOUCHED]


def _matched_ops(spelling: str, name: str) -> list[str]:
    if matched := [op for op in _ruled_ops() if fnmatchcase(op, name)]:
        return matched
    if name in catalogue():
        raise ValueError(
            f"Op {spelling!r} computes nothing, so it takes no rule. "
            "Give the rule to the op that reads its result."
        )
    raise ValueError(f"Unknown op {spelling!r}.{suggest(name, _ruled_ops())}")


def _check_arguments(spelling: str, ops: list[str], conditions: tuple[When, ...]) -> None:
    names = set().union(*map(argument_names, ops))
    for condition in conditions:
        if names and condition.argument not in names:
            raise ValueError(
                f"Op {spelling!r} has no argument {condition.argument!r}."
                f"{suggest(condition.argument, names)}"
            )


def _op_rule(op: str, value: object) -> OpRule:
    if callable(value):
        return value
    if isinstance(value, When | Mapping):
        return (_condition(op, value),)
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], str) and len(value) == len(_CONDITION_KEYS):
            return (When(*value),)
        return tuple(_condition(op, item) for item in value)
    return choose(f"rule for op {op!r}", value, RULES)


def _condition(op: str, value: object) -> When:
    if isinstance(value, When):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(f"A condition for {op!r} needs argument, values and rule, not {value!r}.")
    fields = keyed(
        value.items(),
        lambda key: choose(f"key for op {op!r}", key, _CONDITION_KEYS),
        f" in the condition for {op!r}",
    )
    if missing := [key for key in _CONDITION_KEYS if key not in fields]:
        raise ValueError(f"The condition for {op!r} lacks {' and '.join(missing)}.")
    return When(**fields)
