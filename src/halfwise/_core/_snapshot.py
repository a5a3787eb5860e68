"""Saving the state of modules, tensors and generators, to put it back after a trial run."""

import collections
import contextlib
import functools
import operator
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfwise._compat import torch_autograd, torch_dispatch, torch_tensors
from halfwise._core._reachable import CONTAINERS, Found, Search

# A larger tensor that is no parameter or buffer is taken for a data set, and is not copied.
MAX_DATA_BYTES = 256 << 20

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Undo = Callable[[], object]


class Snapshot(contextlib.AbstractContextManager[Any]):
    """Saved state. It starts empty, and saves each thing only the first time that it is added.

    Leaving a `with` block restores it. `replaced` has the ids of modules and containers whose
    tensors have stand-ins, and need no copy. What an `earlier` snapshot has is left to that one.
    """

    def __init__(self, replaced: Collection[int] = (), earlier: "Snapshot | None" = None) -> None:
        self._replaced = replaced
        self._search: Search = Search(replaced, earlier._search if earlier else None)
        self._tensors: set[int] = set(earlier._tensors if earlier else ())
        self._undos: list[Undo] = []
        self.modules: dict[int, nn.Module] = {}
        self.devices: set[torch.device] = set()

    def __exit__(self, *_: object) -> None:
        self.restore()

    def add(self, roots: Iterable[Found]) -> None:
        """Save every tensor and generator that the roots lead to, and all state of the modules.

        A list or a counter outside modules and optimizers is left alone: it may be the user's log.
        """
        with torch_dispatch.without_modes():
            for found, is_new in self._search.walk(roots):
                if found.place and issubclass(type(found.value), Tensor | nn.Module):
                    self._undos.append(functools.partial(_rebind, found.value, *found.place))
                if is_new:
                    self._undos += self._undos_for(found.value, found.is_state)

    def add_attributes(self, modules: Iterable[nn.Module]) -> None:
        """Save which objects the modules and their containers hold, and copy no tensor."""
        for module in modules:
            if id(module) not in self.modules:
                self.modules[id(module)] = module
                for held in containers_of([module]):
                    self._undos.append(functools.partial(_refill, held, _contents(held)))

    def add_values(self, tensor: Tensor) -> None:
        """Save the values of a dense tensor."""
        self._undos += _for_dense(tensor, True)

    def restore(self) -> None:
        """Undo every change. What has not changed is not written, so this can be repeated."""
        with torch_dispatch.without_modes():
            for undo in self._undos:
                undo()

    def _undos_for(self, value: Any, is_state: bool) -> Iterator[Undo]:
        kind = type(value)
        if issubclass(kind, Tensor):
            yield from self._for_tensor(value, issubclass(kind, nn.Parameter))
        elif issubclass(kind, nn.Module):
            yield from self._for_module(value)
        elif issubclass(kind, torch.Generator | np.random.RandomState):
            yield functools.partial(value.set_state, value.get_state())
        elif issubclass(kind, np.random.Generator):
            bits = value.bit_generator
            yield functools.partial(setattr, bits, "state", bits.state)
        elif kind is random.Random:
            yield functools.partial(value.setstate, value.getstate())
        elif is_state and issubclass(kind, CONTAINERS):
            yield functools.partial(_refill, value, _contents(value))
        elif is_state and kind is np.ndarray and _is_writable_state(value):
            yield functools.partial(_refill_array, value, value.copy())

    def _for_module(self, module: nn.Module) -> Iterator[Undo]:
        yield _attribute(module, "__class__")  # A lazy module changes class when it first runs.
        if id(module) in self._replaced:
            return
        self.modules[id(module)] = module
        held = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for _, tensor in held:
            yield from self._for_tensor(tensor, True)
        if isinstance(module, torch.jit.ScriptModule):  # It keeps these in C++.
            for name in *dict(held), *{"training"}.intersection(dir(module)):
                yield _attribute(module, name)

    def _for_tensor(self, tensor: Tensor, is_weight: bool) -> Iterator[Undo]:
        if id(tensor) in self._tensors:
            return
        self._tensors.add(id(tensor))
        self.devices.add(tensor.device)
        kind = type(tensor)
        yield _attribute(tensor, "__class__")
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if is_dense and kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
            yield from _for_dense(tensor, is_weight)
        else:
            yield _for_opaque(tensor)
        for hooks_of in torch_autograd.gradient_hooks, torch_autograd.accumulation_hooks:
            hooks = _contents(hooks_of(tensor) or {})
            yield functools.partial(_refill_hooks, tensor, hooks_of, hooks)
        if tensor.is_leaf:
            yield _attribute(tensor, "requires_grad")
        if tensor.is_leaf or tensor.retains_grad:
            if tensor.grad is not None:
                yield from self._for_tensor(tensor.grad, is_weight)
            yield _attribute(tensor, "grad")


def containers_of(modules: Iterable[nn.Module]) -> list[Any]:
    """Return the containers of the modules' attributes, tensors and hooks, and of most caches."""
    found: list[Any] = [vars(module) for module in modules]
    found += [value for held in found for value in held.values() if isinstance(value, CONTAINERS)]
    return list({id(holder): holder for holder in found}.values())


def _for_dense(tensor: Tensor, is_weight: bool) -> Iterator[Undo]:
    # A write through `.data` keeps the tensor's version, so a graph that saved it stays valid.
    memory = tensor.data
    if memory.is_meta:
        return

    def rebind() -> None:
        if _form(tensor.data) != _form(memory):
            tensor.data = memory

    yield rebind
    # An expanded tensor cannot be written, and may be far larger than its memory.
    values = memory[tuple(slice(None if step else 1) for step in memory.stride())]
    # The values are compared as bits, since NaN is unequal to itself and packed types have no `==`.
    if not (values.is_complex() or values.is_neg()):
        values = values.view(_BITS[values.itemsize])
    if is_weight or values.nbytes <= MAX_DATA_BYTES:
        yield functools.partial(_refill_tensor, values, values.clone())


def _for_opaque(tensor: Tensor) -> Undo:
    """A sparse, quantised or wrapped tensor may not be comparable, but it counts its writes."""
    saved, version = tensor.detach().clone(), torch_tensors.version(tensor)

    def undo() -> None:
        nonlocal version
        if torch_tensors.version(tensor) != version:
            with torch.no_grad():
                tensor.copy_(saved)
            version = torch_tensors.version(tensor)

    return undo


def _is_writable_state(array: Any) -> bool:
    return array.flags.writeable and array.dtype.kind in "biufc" and array.nbytes <= MAX_DATA_BYTES


def _form(tensor: Tensor) -> tuple[Any, ...]:
    storage = tensor.untyped_storage()
    return storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _attribute(owner: Any, name: str) -> Undo:
    read, put = functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
    return functools.partial(_rebind, read(), read, put)


def _rebind(value: Any, read: Callable[[], Any], put: Callable[[Any], None]) -> None:
    with contextlib.suppress(LookupError):  # The code has taken it out of a container of its own.
        if read() is not value:
            put(value)


def _contents(holder: Any) -> list[Any]:
    return [*holder.keys(), *holder.values()] if isinstance(holder, dict) else list(holder)


def _refill(holder: Any, contents: list[Any]) -> None:
    now = _contents(holder)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    # A subclass may forbid these methods, or give them another meaning.
    base: Any = next(b for b in (collections.OrderedDict, *CONTAINERS) if isinstance(holder, b))
    base.clear(holder)
    if isinstance(holder, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            base.__setitem__(holder, key, value)
    else:
        (base.update if base is set else base.extend)(holder, contents)


def _refill_hooks(tensor: Tensor, hooks_of: Callable[[Tensor], Any], contents: list[Any]) -> None:
    if (hooks := hooks_of(tensor)) is not None:
        _refill(hooks, contents)


def _refill_tensor(values: Tensor, saved: Tensor) -> None:
    if not torch.equal(values, saved):
        with torch.inference_mode():  # It may be a tensor that only this mode can write.
            values.copy_(saved)


def _refill_array(values: Any, saved: Any) -> None:
    if not np.array_equal(values, saved):
        values[...] = saved
