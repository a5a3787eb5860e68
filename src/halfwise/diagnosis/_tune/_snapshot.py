"""Putting back the state that a model, a loss and the examples can reach.

That is all that a module or an optimizer holds, and every tensor and random generator. A plain
list or counter outside them is left to the user, who may be keeping a log in it.
"""

import collections
import contextlib
import functools
import operator
import random
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfwise import _torch
from halfwise.diagnosis._tune._reach import CONTAINERS, Found, Search
from halfwise.runtime._forward import ModelRules, forward_of

# A larger tensor that is no parameter or buffer is taken for a data set, and is not copied.
MAX_DATA_BYTES = 256 << 20

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Undo = Callable[[], object]


class Snapshot:
    def __init__(self, lent: Collection[int], earlier: "Snapshot | None" = None) -> None:
        """`lent` has the ids of the containers and modules whose tensors have stand-ins."""
        self._lent = lent
        self._search: Search = Search(lent, earlier._search if earlier else None)
        self._tensors: set[int] = set(earlier._tensors if earlier else ())
        self._undos: list[Undo] = []
        self._prepared: set[ModelRules] = set()
        self.devices: set[torch.device] = set()

    def add(self, roots: Iterable[Found]) -> None:
        """Save what the roots lead to, unless it is saved already."""
        with _torch.without_modes():
            for found, is_new in self._search.walk(roots):
                if found.place and issubclass(type(found.value), Tensor | nn.Module):
                    self._undos.append(functools.partial(_rebind, found.value, *found.place))
                if is_new:
                    self._undos += self._undos_for(found.value, found.is_state)

    def hide_from_training(self) -> None:
        """Until `restore`, keep a prepared module's passes out of its optimizer's open batch."""
        for rules in self._prepared:
            rules.watcher = None

    def restore(self) -> None:
        """Undo every change. What has not changed is not written, so this can be repeated."""
        with _torch.without_modes():
            for undo in self._undos:
                undo()

    @contextlib.contextmanager
    def adding_called_modules(self) -> Iterator[None]:
        """Save each module as this thread calls it, however the code came by it."""
        thread = threading.get_ident()

        def add(module: nn.Module, _: object) -> None:
            if threading.get_ident() == thread:
                self.add([Found(module)])
                self.hide_from_training()

        with nn.modules.module.register_module_forward_pre_hook(add):
            yield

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
        if id(module) in self._lent:
            return
        if (forward := forward_of(module)) and forward.rules not in self._prepared:
            yield _attribute(forward.rules, "watcher")
            self._prepared.add(forward.rules)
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
        for hooks_of in _torch.gradient_hooks, _torch.accumulation_hooks:
            hooks = _contents(hooks_of(tensor) or {})
            yield functools.partial(_refill_hooks, tensor, hooks_of, hooks)
        if tensor.is_leaf:
            yield _attribute(tensor, "requires_grad")
        if tensor.is_leaf or tensor.retains_grad:
            if tensor.grad is not None:
                yield from self._for_tensor(tensor.grad, is_weight)
            yield _attribute(tensor, "grad")


def _for_dense(tensor: Tensor, is_weight: bool) -> Iterator[Undo]:
    # A write through `.data` is not counted, so a graph that has saved the tensor stays valid.
    memory = tensor.data
    if memory.is_meta:
        return

    def rebind() -> None:
        if _form(tensor.data) != _form(memory):
            tensor.data = memory

    yield rebind
    # An expanded tensor cannot be written, and may be far larger than its memory.
    values = memory[tuple(slice(None if step else 1) for step in memory.stride())]
    if not (values.is_complex() or values.is_neg()):  # A NaN or a packed type does not compare.
        values = values.view(_BITS[values.itemsize])
    if is_weight or values.nbytes <= MAX_DATA_BYTES:
        yield functools.partial(_refill_tensor, values, values.clone())


def _for_opaque(tensor: Tensor) -> Undo:
    """A sparse, quantised or wrapped tensor may not be comparable, but it counts its writes."""
    saved, version = tensor.detach().clone(), _torch.version(tensor)

    def undo() -> None:
        nonlocal version
        if _torch.version(tensor) != version:
            with torch.no_grad():
                tensor.copy_(saved)
            version = _torch.version(tensor)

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
