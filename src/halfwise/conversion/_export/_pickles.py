"""Reading what `torch.save` put in a `.pt2` file: its sample input, or an old file's weights.

PyTorch's `weights_only` unpickler runs no code, but lets a few bytes ask for any amount of memory
or time. This one builds only tensors, numbers, text and containers.
"""

import collections
import dataclasses
import io
import pickletools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat import torch_archive
from halfwise.conversion._export._entries import Entries, quoted
from halfwise.conversion._export._stored import OWN_LOAD, Storages

_MOST_STEPS, _MOST_VALUES, _DEEPEST = 500_000, 100_000, 50
_LITERALS = {"BININT", "BININT1", "BININT2", "BINFLOAT", "BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_PLAIN = int, float, str, type(None)
_TENSORS = "torch._utils _rebuild_tensor_v2", "torch._utils _rebuild_tensor_v3"
_PARAMETERS = "torch._utils _rebuild_parameter", "torch._utils _rebuild_parameter_with_state"


class _Unknown(Exception):
    """The pickle asks for something that this reader does not build."""


@dataclasses.dataclass(frozen=True)
class _Global:
    """The name of a class or function, which is never imported."""

    name: str


def load(outer: Entries, name: str, are_blanks: bool = False) -> Any:
    """Return the object in an entry, or None if the entry is absent or empty."""
    if name not in outer or not outer.size(name):
        return None
    try:
        data = outer.read(name)
        if not data.startswith(b"PK"):
            raise _Unknown
        entries = Entries(io.BytesIO(data), outer.allowance)
        result = _Reader(Storages(entries, are_blanks)).run(entries.read("data.pkl"))
        _check_tree(result)
    except (_Unknown, LookupError, TypeError, AttributeError):
        raise ValueError(
            f"{quoted(name)} in it is damaged, or holds more than tensors. {OWN_LOAD}"
        ) from None
    return result


def _instructions(data: bytes) -> Iterator[Any]:
    try:
        yield from pickletools.genops(data)
    except ValueError:
        raise _Unknown from None


class _Reader:
    def __init__(self, storages: Storages) -> None:
        self._storages, self._containers = storages, torch_archive.containers()
        self._stack: list[Any] = []
        self._below: list[list[Any]] = []
        self._memo: dict[Any, Any] = {}
        self._copied = 0

    def run(self, data: bytes) -> Any:
        for count, (code, argument, _) in enumerate(_instructions(data)):
            if count + self._copied > _MOST_STEPS:
                raise ValueError(f"a pickle in it takes over {_MOST_STEPS:,} steps.")
            if code.name not in ("PROTO", "STOP"):
                self._step(code.name, argument)
        return self._stack.pop()

    def _step(self, code: str, argument: Any) -> None:
        if code == "MARK":
            self._below.append(self._stack)
            self._stack = []
        elif code in ("BINPUT", "LONG_BINPUT"):
            self._memo[argument] = self._stack[-1]
        elif code in ("APPEND", "APPENDS"):
            items = self._taken(1 if code == "APPEND" else None)
            list.extend(self._stack[-1], items)
        elif code in ("SETITEM", "SETITEMS"):
            items, target = self._taken(2 if code == "SETITEM" else None), self._stack[-1]
            if not isinstance(target, dict) or not all(isinstance(k, _PLAIN) for k in items[::2]):
                raise _Unknown
            target.update(zip(items[::2], items[1::2], strict=True))
        elif code == "BUILD":
            state, target = self._stack.pop(), self._stack[-1]
            if type(target) not in self._containers.values():
                raise _Unknown
            # The only state of an OrderedDict is a state dict's versions, which nothing reads.
            for field in dataclasses.fields(target) if dataclasses.is_dataclass(target) else ():
                object.__setattr__(target, field.name, dict.__getitem__(state, field.name))
        else:
            value = self._value(code, argument)
            self._stack.append(value)

    def _taken(self, count: int | None) -> list[Any]:
        """Take some values off the stack, or all since the last mark."""
        if count is not None:
            return [self._stack.pop() for _ in range(count)][::-1]
        items, self._stack = self._stack, self._below.pop()
        return items

    def _value(self, code: str, argument: Any) -> Any:
        # Longer numbers can be chosen to have one hash, which makes filling a dict quadratic.
        if code in _LITERALS or (code == "LONG1" and argument.bit_length() <= 64):
            return argument
        if code in ("EMPTY_LIST", "EMPTY_DICT"):
            return [] if code == "EMPTY_LIST" else {}
        if code in ("BINGET", "LONG_BINGET"):
            return self._memo[argument]
        if code.startswith("TUPLE"):
            return tuple(self._taken(int(code[5:]) if code[5:] else None))
        if code == "GLOBAL":
            return _Global(argument)
        if code == "BINPERSID":  # It stays a description until a tensor is made of it.
            return self._stack.pop()
        if code in ("REDUCE", "NEWOBJ"):
            return self._made(*self._taken(2))
        return _CONSTANTS[code]

    def _made(self, maker: _Global, arguments: Any) -> Any:
        name, kind = maker.name, self._containers.get(maker.name, object)
        self._copied += tuple.__len__(arguments)
        if name in _TENSORS:
            return self._tensor(*arguments)
        if name in _PARAMETERS and isinstance(arguments[0], Tensor):
            return nn.Parameter(arguments[0].detach(), arguments[1] is True)
        if name == "torch._tensor _rebuild_from_type_v2" and arguments[1].name == "torch Tensor":
            return self._tensor(*arguments[2][:7])  # The rest is attributes, such as dynamic marks.
        if name == "collections OrderedDict" and not arguments:
            return collections.OrderedDict()
        if name == "torch Size":
            self._copied += len(arguments[0])
            return torch.Size(map(int.__index__, arguments[0]))
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return kind._make(arguments)  # type: ignore[attr-defined]
        if dataclasses.is_dataclass(kind) and not arguments:
            return object.__new__(kind)
        if name == "__builtin__ set":  # Only a tensor's attributes may hold one.
            return maker
        raise _Unknown

    def _tensor(self, storage: Any, start: int, sizes: Any, steps: Any, *rest: Any) -> Tensor:
        _, kind, key, device, _ = storage
        if kind.name == "torch.storage UntypedStorage":
            dtype = vars(torch)[rest[2].name.removeprefix("torch ")]
        else:
            dtype = torch_archive.stored_type(kind.name.removeprefix("torch "))
        if not isinstance(dtype, torch.dtype) or {type(key), type(device)} != {str}:
            raise _Unknown
        return self._storages.view(f"data/{key}", dtype, sizes, steps, start).to(device)


def _check_tree(root: Any) -> None:
    """A pickle can share its parts, so a short one can stand for a huge tree or an endless one."""
    level, count = [root], 0
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for value in level:
            below += _children(value)
            if count + len(below) > _MOST_VALUES:
                raise ValueError(f"a pickle in it holds over {_MOST_VALUES:,} values.")
        level, count = below, count + len(below)
    if level:
        raise ValueError(f"a pickle in it is nested over {_DEEPEST} deep.")


def _children(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [None] * (len(value) // 100)  # A long text counts as many values.
    if isinstance(value, (Tensor, *_PLAIN)):
        return []
    if isinstance(value, dict | list | tuple):
        return [*value, *value.values()] if isinstance(value, dict) else list(value)
    if isinstance(value, _Global):
        raise _Unknown
    return [getattr(value, field.name) for field in dataclasses.fields(value)]
