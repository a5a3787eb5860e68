"""Finding the objects that a model or a loss function can reach, without running either."""

import collections
import contextlib
import functools
import gc
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfwise._core._errors import LIBRARIES

# A longer list or dict is a data set or a vocabulary, whose items are not searched.
MAX_ITEMS = 10_000
CONTAINERS = (dict, list, set, collections.deque)

_OWNERS = (nn.Module, torch.optim.Optimizer)
_PLAIN = {type(None), bool, int, float, str, bytes}
_WRAPPERS = (
    *(types.MethodType, types.BuiltinMethodType, functools.partial),
    *(property, staticmethod, classmethod, type(functools.cache(len))),
)
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")


class Found(NamedTuple):
    """An object that the search has reached, or starts from."""

    value: Any
    is_state: bool = False  # a module or an optimizer holds it, with no function between
    place: tuple[Callable[[], Any], Callable[[Any], None]] | None = None  # reads and rebinds it


class Search:
    """Follows closures, containers and attributes.

    Outside modules, it follows only the globals and attributes whose names the user's code
    mentions. A method of a trainer thus leads to its critic, and not to its data.
    """

    def __init__(self, replaced: Collection[int], earlier: "Search | None" = None) -> None:
        """`replaced` has the ids of containers whose tensors are skipped."""
        self._replaced = replaced
        self._seen: collections.ChainMap[tuple[int, bool], Any]
        self._seen = earlier._seen.new_child() if earlier else collections.ChainMap()
        self._names = {"__call__", "__getattr__", "__getitem__", "__wrapped__", "forward"}
        self._waiting: dict[str, list[Found]] = collections.defaultdict(list)

    def walk(self, roots: Iterable[Found]) -> Iterator[tuple[Found, bool]]:
        """Yield all that the roots lead to, and whether each is met for the first time."""
        stack = list(roots)
        while stack:
            found = stack.pop()
            value, kind = found.value, type(found.value)
            if kind in _PLAIN:
                continue
            found = found._replace(is_state=found.is_state or issubclass(kind, _OWNERS))
            is_new = (key := (id(value), found.is_state)) not in self._seen
            yield found, is_new
            if is_new:
                self._seen[key] = value  # Holding it keeps its id from being used again.
                stack += self._within(value, found.is_state)

    def _within(self, value: Any, is_state: bool) -> Iterator[Found]:
        kind = type(value)
        if issubclass(kind, (*CONTAINERS, tuple)):
            yield from self._items(value, is_state)
        if kind is types.FunctionType:
            yield from self._of_function(value)
        elif issubclass(kind, _WRAPPERS):
            yield from map(Found, gc.get_referents(value))
        elif kind is weakref.ref:
            yield Found(value())
        elif issubclass(kind, type):
            for base in filter(_is_users_class, value.__mro__):
                yield from self._named(vars(base), functools.partial(setattr, base))
        elif issubclass(kind, types.ModuleType):
            if _is_users_module(value):
                yield from self._named(vars(value), vars(value).__setitem__)
        elif not issubclass(kind, Tensor):
            yield from self._of_instance(value, is_state)

    def _items(self, holder: Any, is_state: bool) -> Iterator[Found]:
        if len(holder) > MAX_ITEMS:
            return
        is_mutable = isinstance(holder, dict | list)
        for key, item in [*(dict.items(holder) if isinstance(holder, dict) else enumerate(holder))]:
            if not issubclass(type(item), Tensor):
                yield Found(item, is_state)
            elif id(holder) not in self._replaced:
                place = _place(holder, holder.__setitem__, key) if is_mutable else None
                yield Found(item, is_state, None if is_state else place)

    def _of_instance(self, value: Any, is_state: bool) -> Iterator[Found]:
        kind, attributes = type(value), {}
        with contextlib.suppress(AttributeError):  # No `__getattr__` of the user's may run.
            attributes = object.__getattribute__(value, "__dict__")
        is_own = _is_users_class(kind) or kind is types.SimpleNamespace
        if is_state and (is_own or issubclass(kind, _OWNERS)):
            yield Found(attributes, True)
        elif attributes:
            yield from self._named(attributes, attributes.__setitem__)
        if issubclass(kind, nn.Module):  # A scripted module keeps its parts in C++.
            yield from map(Found, value.children())
        if is_own:
            yield Found(kind)
            slots = (slot for base in kind.__mro__[:-1] for slot in vars(base).values())
            for slot in slots:
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        yield Found(slot.__get__(value), is_state)

    def _of_function(self, function: types.FunctionType) -> Iterator[Found]:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                read = functools.partial(getattr, cell, "cell_contents", None)
                rebind = functools.partial(setattr, cell, "cell_contents")
                yield Found(cell.cell_contents, False, (read, rebind))
        yield from map(Found, (function.__defaults__, function.__kwdefaults__, vars(function)))
        if _is_users_file(function.__code__.co_filename):
            space = function.__globals__
            for name in {*_mentions(function.__code__)}:
                self._names.add(name)
                yield from self._waiting.pop(name, ())
                if name in space:
                    yield Found(space[name], False, _place(space, space.__setitem__, name))

    def _named(self, space: Mapping[str, Any], put: Callable[[str, Any], None]) -> Iterator[Found]:
        for name, value in list(space.items()):
            found = Found(value, False, _place(space, put, name))
            if name in self._names:
                yield found
            else:
                self._waiting[name].append(found)


def _is_users_class(kind: type) -> bool:
    """Tell whether a class comes from the user's code, and not from an installed library."""
    name = str(kind.__module__)
    return name.partition(".")[0] not in sys.stdlib_module_names and (
        name not in sys.modules or _is_users_module(sys.modules[name])
    )


def _is_users_module(module: types.ModuleType) -> bool:
    names = vars(module)
    if isinstance(file := names.get("__file__"), str):
        return _is_users_file(file)
    # It is a notebook, a namespace package, or a part of some library's native code.
    return names.get("__name__") == "__main__" or "__path__" in names


@functools.cache
def _is_users_file(file: str) -> bool:
    standard = os.path.dirname(os.__file__) + os.sep
    return not file.startswith((*LIBRARIES, standard, "<frozen")) and not _INSTALLED.search(file)


def _mentions(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _mentions(constant)
        elif isinstance(constant, str):  # It may be for `getattr`.
            yield constant


def _place(holder: Any, put: Any, key: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return lambda: holder[key], functools.partial(put, key)
