"""Running the user's model many times, and leaving it as it was.

The model itself runs, with stand-ins for its tensors. A deep copy would fail on a lock or a
computed weight, and its closures would still reach the original.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat import torch_tensors
from halfwise._core import Found, containers_of
from halfwise.ops import HALVES
from halfwise.policy import Policy
from halfwise.runtime import NARROWED, detach, forward_of
from halfwise.testing import Surroundings


class StandIns:
    """Swaps a model's tensors for copies during a run, and sets aside any policy that it has."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._modules = list(model.modules())
        tensors = [*model.parameters(), *model.buffers()]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError("The model has lazy parameters. Run it once first.")
        if any(tensor.is_meta for tensor in tensors):
            raise ValueError("The model has weights on the meta device. Load them first.")
        if isinstance(model, torch.jit.ScriptModule):
            raise TypeError("A TorchScript module cannot carry a policy. Pass the eager module.")
        self.device = tensors[0].device if tensors else None
        # Parts that were prepared on their own keep their policies under `hw.autocast`.
        self.prepared_parts: dict[nn.Module, Policy] = {
            module: forward.rules.policy
            for module in reversed(self._modules[1:])
            if (forward := forward_of(module)) and not forward.path
        }
        self._stored = {id(getattr(m, n)) for m in self._modules for n in vars(m).get(NARROWED, ())}
        self._weights = {id(weight): weight for weight in model.parameters()}
        # Until a run has shown which weights the model writes to, all are copied.
        self._written = set(self._weights)
        self._stand_ins: dict[int, Tensor] = {}
        self._places = list(_places(self._modules))
        self._replaced = {*map(id, _holders(self._modules)), *map(id, self._modules)}
        self.snapshot = Surroundings(self._replaced)
        self.snapshot.add([Found(model)])
        # This one is for modules that no search found, but that the loss calls during a run.
        self._late_snapshot = Surroundings(self._replaced)

    @contextlib.contextmanager
    def swapped_in(self, widen: bool) -> Iterator[None]:
        """Undo all that the block does to the model. With `widen`, its half tensors are float32."""
        self._late_snapshot = Surroundings(self._replaced, self.snapshot)
        try:
            self.snapshot.hide_from_training()
            for put, tensor in self._places:
                if id(tensor) not in self._stand_ins:
                    self._stand_ins[id(tensor)] = self._stand_in(tensor, widen)
                put(self._stand_ins[id(tensor)])
            for module in self._modules:
                detach(module)
            yield
        finally:
            self.restore()

    def saving_called_modules(self) -> contextlib.AbstractContextManager[Any]:
        """Save each module as this thread calls it, however the code came by it."""
        thread = threading.get_ident()

        def save(module: nn.Module, _: object) -> None:
            if threading.get_ident() == thread:
                known = len(self._late_snapshot.modules)
                self._late_snapshot.add([Found(module)])
                self._late_snapshot.hide_from_training(known)

        return nn.modules.module.register_module_forward_pre_hook(save)

    def restore(self) -> None:
        """Put everything back. If this is interrupted, calling it again completes it."""
        self._stand_ins = {}
        try:
            self._late_snapshot.restore()
        finally:
            self.snapshot.restore()
            for put, tensor in self._places:
                put(tensor)

    def note_writes(self) -> None:
        """Stop copying the weights that a float32 run left unchanged. Call it in `swapped_in`."""
        self._written = {
            key
            for key, weight in self._weights.items()
            if not torch_tensors.is_ordinary(weight)
            or not torch.equal(_value(weight, True), self._stand_ins.get(key, weight))
        }

    def _stand_in(self, tensor: Tensor, widen: bool) -> Tensor:
        if id(tensor) not in self._weights:
            dtype = torch.float32 if widen and tensor.dtype in HALVES else tensor.dtype
            return tensor.detach().to(dtype, copy=True)
        if type(tensor) is not nn.Parameter and not tensor.is_floating_point():
            return tensor  # A quantised weight needs its class, and no policy changes it.
        value = _value(tensor, widen or id(tensor) in self._stored)
        is_shared = id(tensor) not in self._written and not value.is_inference()
        stand_in = nn.Parameter(value if is_shared else value.clone(), tensor.requires_grad)
        vars(stand_in).update(vars(tensor))
        return stand_in


def _value(weight: Tensor, widen: bool) -> Tensor:
    return weight.detach().float() if widen and weight.dtype in HALVES else weight.data


def _holders(modules: list[nn.Module]) -> list[Any]:
    """Return the modules' containers that can take a stand-in. A subclass might refuse one."""
    return [held for held in containers_of(modules) if type(held) in (dict, OrderedDict, list, set)]


def _places(modules: list[nn.Module]) -> Iterator[tuple[Callable[[Tensor], None], Tensor]]:
    """Yield each tensor that the modules hold, after a function that puts another in its place."""
    for holder in _holders(modules):
        if not isinstance(holder, set):
            for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if isinstance(value, Tensor):
                    yield functools.partial(holder.__setitem__, key), value
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule):  # Its tensors are held in C++.
            weights = module.named_parameters(recurse=False)
            for name, value in (*weights, *module.named_buffers(recurse=False)):
                yield functools.partial(setattr, module, name), value
