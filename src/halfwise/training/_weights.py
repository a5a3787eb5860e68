"""Master weights: the exact float32 values behind half ones."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from halfwise import _torch, kernels
from halfwise._errors import type_name, warn
from halfwise.ops._floats import HALVES
from halfwise.runtime._mode import outside_policy

# From this size up, a bfloat16 weight's master is the weight itself plus its 16 missing bits.
_COMPACT_SIZE = 1 << 18

_ATTRIBUTE = "_halfwise_masters"
_BY_WEIGHT: "weakref.WeakValueDictionary[int, Master]" = weakref.WeakValueDictionary()


class Master:
    """The exact float32 value of a half weight.

    The weight has the last word: where someone has edited it, the value follows it.
    """

    def __init__(self, weight: Tensor, value: Tensor, is_spare: bool = True) -> None:
        self.weight = weight
        self._dtype = weight.dtype
        is_large = weight.is_cpu and weight.numel() >= _COMPACT_SIZE
        self._is_compact = (
            is_large and weight.dtype == torch.bfloat16 and _torch.is_ordinary(weight)
        )
        self.write(value if is_spare or self._is_compact else value.clone())
        if not weight.requires_grad and not weight.is_meta:
            self._data: Tensor = self._data.cpu()  # A frozen one is needed only for export.
        _BY_WEIGHT[id(weight)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _BY_WEIGHT[id(self.weight)] = self

    def data(self) -> Tensor:
        """Return the stored form, on the weight's device and in its layout, for the kernels."""
        weight = self.weight
        if self._data.shape != weight.shape or (self._data.is_meta and not weight.is_meta):
            self.write(weight.detach().float())
        elif (self._data.device, self._data.stride()) != (weight.device, weight.stride()):
            self._data = torch.empty_like(weight, dtype=self._data.dtype).copy_(self._data)
        return self._data

    def read(self) -> Tensor:
        """Return the value, as a new tensor."""
        return kernels.read_master(self.weight.detach(), self.data())

    @torch.no_grad()
    def write(self, value: Tensor) -> None:
        """Set the value and the weight. `value` is float32, and may be kept."""
        if self._is_compact:
            rounded, self._data = kernels.split_master(value)
        else:
            rounded, self._data = value, value
        self.weight.copy_(rounded)

    def lend(self) -> Tensor:
        """Return the value for an optimizer to update and `write` back."""
        value = self.read()
        if not self._is_compact:
            self._data = value  # One copy is enough.
        return value

    def is_current(self) -> bool:
        """Tell whether the weight still has its type; `model.float()` ends a master's use."""
        return self.weight.dtype == self._dtype


def master_of(weight: Tensor) -> Master | None:
    """Return a weight's master, if it has one."""
    master = _BY_WEIGHT.get(id(weight))
    return master if master is not None and master.is_current() else None


def drop_master(weight: Tensor) -> None:
    """Forget a weight's master."""
    _BY_WEIGHT.pop(id(weight), None)


def exact_value(weight: Tensor) -> Tensor:
    """Return a weight in float32, from its master if it has one."""
    master = master_of(weight)
    return weight.detach().float() if master is None else master.read()


def float32_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return `model.state_dict()` with every half tensor in float32, exact where it has a master.

    The result loads into the model as it was before `prepare`.
    """
    state = model.state_dict(keep_vars=True)
    exact: dict[int, Tensor] = {}  # Tied weights stay one tensor.
    with outside_policy():
        for key, value in state.items():
            if isinstance(value, Tensor):
                if id(value) not in exact:
                    is_half = value.dtype in HALVES
                    exact[id(value)] = exact_value(value) if is_half else value.detach()
                state[key] = exact[id(value)]
    return state


def overflows(value: Tensor, half: torch.dtype) -> bool:
    """Tell whether a finite element would become infinite."""
    if value.is_meta or not value.numel() or not _torch.is_ordinary(value):
        return False
    if torch.stack(value.aminmax()).to(half).isfinite().all():
        return False
    return bool((value.to(half).isinf() & value.isfinite()).any())


def range_of(half: torch.dtype) -> str:
    return f"{type_name(half)} holds no value beyond {torch.finfo(half).max:g}"


def keep_masters(module: nn.Module, masters: list[Master]) -> None:
    """Keep masters on their module, so that they are copied and pickled with it."""
    if masters and not hasattr(module, _ATTRIBUTE):
        module.register_load_state_dict_pre_hook(_load_masters)
    if masters or hasattr(module, _ATTRIBUTE):
        vars(module)[_ATTRIBUTE] = masters


def _load_masters(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Let a float32 checkpoint set the masters, and a half one keep those that it agrees with."""
    if metadata.get("assign_to_params_buffers"):
        return
    for name, weight in module.named_parameters(recurse=False):
        master, loaded = master_of(weight), state.get(prefix + name)
        if master is None or not isinstance(loaded, Tensor) or loaded.shape != weight.shape:
            continue
        with torch.no_grad(), outside_policy():
            value = torch.empty_like(weight, dtype=torch.float32).copy_(loaded)
            if loaded.dtype == weight.dtype:
                value = torch.where(value == weight, master.read(), value)
            elif overflows(value, weight.dtype):
                warn(
                    f"{prefix}{name} becomes infinite on loading: {range_of(weight.dtype)}. "
                    "Load the checkpoint before prepare, which keeps such a weight in float32."
                )
            master.write(value)
        state[prefix + name] = weight.detach()  # `state` is the loader's own copy of the dict.
