"""What is known of an expression in a model's source."""

import ast
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn


class Product(NamedTuple):
    module: nn.Module
    node: ast.AST | None


class Value(NamedTuple):
    products: frozenset[Product] = frozenset()  # the last ones that it may come from
    things: tuple[Any, ...] = ()  # the modules, functions and collections of them that it may be

    def __or__(self, other: "Value") -> "Value":
        things = {id(thing): thing for thing in (*self.things, *other.things)}
        return Value(self.products | other.products, (*things.values(),))


NOTHING = Value()


# A call's arguments, by place or by keyword.
Arguments = dict[int | str, Value]


def union(values: Iterable[Value]) -> Value:
    return functools.reduce(Value.__or__, values, NOTHING)


def bound(
    parameters: ast.arguments, given: Value, each: Arguments | None, owner: nn.Module | None
) -> dict[str, Value]:
    """Return the names that a call starts with."""
    names = {node.arg: given for node in ast.walk(parameters) if isinstance(node, ast.arg)}
    ordered = [node.arg for node in (*parameters.posonlyargs, *parameters.args)]
    if owner is not None and ordered:
        names[ordered.pop(0)] = Value(things=(owner,))
    for place, name in enumerate(ordered if each is not None else ()):
        found = each.get(place) or each.get(name, NOTHING)  # type: ignore[union-attr]
        names[name] = Value(given.products, found.things)
    return names
