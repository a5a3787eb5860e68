"""Running the user's code many times: each run starts alike, and leaves nothing changed."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from halfwise.runtime._forward import forward_of
from halfwise.testing._tensors import is_dense, overwrite


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of PyTorch, Python and NumPy, and put them back afterwards."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    seed = (seed + 0x7F4A7C15) % 2**32
    try:
        for generator in generators:
            generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Surroundings:
    """The modules that a function calls and the tensors that it closes over, as they were."""

    def __init__(self) -> None:
        self._modules: dict[nn.Module, list[tuple[Any, Any]]] = {}
        self._tensors: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    @property
    def has_tensors(self) -> bool:
        return any(tensor.dim() for tensor, _ in self._tensors.values())

    def note_modules(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module not in self._modules:
                # Parameters, buffers and hooks live in containers among the attributes.
                held = [v for v in vars(module).values() if isinstance(v, dict | list)]
                self._modules[module] = [(v, v.copy()) for v in (vars(module), *held)]

    def note_tensor(self, tensor: Tensor) -> None:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._tensors and is_dense(tensor):
            self._tensors[key] = tensor, tensor.detach().clone()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Undo what the block does to them. Optimizers do not take it for a training batch."""
        forwards = [forward_of(module) for module in self._modules]
        watchers = {forward.rules: forward.rules.watcher for forward in forwards if forward}
        for rules in watchers:
            rules.watcher = None
        try:
            yield
        finally:
            for rules, watcher in watchers.items():
                rules.watcher = watcher
            for containers in self._modules.values():
                for container, contents in containers:
                    container.clear()
                    (container.update if isinstance(container, dict) else container.extend)(
                        contents
                    )
            for tensor, before in self._tensors.values():
                if tensor.shape == before.shape and not torch.equal(tensor, before):
                    overwrite(tensor, before)
