"""How a model's weights are stored: float32, half with float32 masters, or bfloat16 alone."""

import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfwise import _torch, kernels
from halfwise._errors import type_name, warn
from halfwise._torch_distributed import is_sharded
from halfwise.ops._floats import HALVES
from halfwise.policy import Policy
from halfwise.runtime._mode import outside_policy
from halfwise.training._shards import check_unused, store_shards

_NORM_TYPES = (_torch.NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NORM_NAME = re.compile(r"norm(?!al(?!i[sz]))", re.IGNORECASE)  # LlamaRMSNorm, but not Normal

# From this size up, a bfloat16 weight's master is the weight itself plus its 16 missing bits.
_COMPACT_SIZE = 1 << 18

_ATTRIBUTE = "_halfwise_masters"
_RETYPED = "_halfwise_retyped"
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


def was_retyped(weight: Tensor) -> bool:
    """Tell whether `prepare` has ever changed this weight's type."""
    return _RETYPED in vars(weight)


def store_weights(rules: Mapping[nn.Module, str | None], policy: Policy) -> None:
    """Give the parameters and buffers of these modules the types that the policy asks for."""
    half = policy.dtype if policy.weights != "float32" and policy.dtype in HALVES else None
    wide = {
        id(weight)
        for module, rule in rules.items()
        for weight in module.parameters(recurse=False)
        if rule == "float32"
        or _is_norm(module, weight)
        # No rule reaches inside TorchScript to reconcile half weights with float32 inputs.
        or (isinstance(module, torch.jit.ScriptModule) and weight.dtype == torch.float32)
    }
    if half:
        wide |= _too_large(next(iter(rules)), rules, wide, half)
    if policy.dtype in HALVES:
        _widen_shards(rules, wide)
    shards = [w for m in rules for w in m.parameters(recurse=False) if is_sharded(w)]
    store_shards(rules, {w: _gathered_as(w, wide, half) for w in shards} if half else {})
    for module in rules:
        masters = []
        for weight in module.parameters(recurse=False):
            if not _is_storable(weight) or is_sharded(weight):
                continue
            if half and id(weight) not in wide:
                masters += _narrow(weight, half, keep_master=policy.weights == "master")
            elif master_of(weight) or (policy.dtype in HALVES and _must_widen(weight, wide)):
                _retype(weight, exact_value(weight))
            elif half:
                _leave_checkpoint(weight)
        _keep_masters(module, masters)
        for buffer in module.buffers(recurse=False):
            if buffer.dtype in HALVES and policy.dtype in HALVES:
                buffer.data = buffer.data.float()
            elif half:
                _leave_checkpoint(buffer)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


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


def _is_norm(module: nn.Module, weight: Tensor) -> bool:
    if isinstance(module, _NORM_TYPES):
        return True
    is_vector = _is_storable(weight) and sum(size != 1 for size in weight.shape) <= 1
    return is_vector and bool(_NORM_NAME.search(type(module).__name__))


def _too_large(
    model: nn.Module, modules: Iterable[nn.Module], wide: set[int], half: torch.dtype
) -> set[int]:
    """Return the ids of the weights, outside `wide`, that `half` cannot hold. Warn of them."""
    own = {id(weight) for module in modules for weight in module.parameters(recurse=False)} - wide
    found = {
        id(weight): name
        for name, weight in model.named_parameters()
        if id(weight) in own
        and _is_storable(weight)
        and not is_sharded(weight)  # Each rank would come to its own answer.
        and _overflows(exact_value(weight), half)
    }
    if found:
        warn(
            f"{', '.join(found.values())} will stay float32: {_range_of(half)}. A matrix product "
            "still casts its weight, so keep such a module out of half with "
            'Policy(modules={"its.path": "float32"}).'
        )
    return set(found)


def _overflows(value: Tensor, half: torch.dtype) -> bool:
    """Tell whether a finite element would become infinite."""
    if value.is_meta or not value.numel() or not _torch.is_ordinary(value):
        return False
    if torch.stack(value.aminmax()).to(half).isfinite().all():
        return False
    return bool((value.to(half).isinf() & value.isfinite()).any())


def _range_of(half: torch.dtype) -> str:
    return f"{type_name(half)} holds no value beyond {torch.finfo(half).max:g}"


def _is_storable(weight: Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.dtype in (torch.float32, *HALVES)


def _must_widen(weight: Tensor, wide: set[int]) -> bool:
    # A frozen half weight loses nothing by staying half, and a large base model needs the room.
    return weight.dtype in HALVES and (weight.requires_grad or id(weight) in wide)


def _widen_shards(modules: Iterable[nn.Module], wide: set[int]) -> None:
    for module in modules:
        for weight in module.parameters(recurse=False):
            if is_sharded(weight) and _must_widen(weight, wide):
                check_unused(modules)
                # Setting `.data` would change the `DTensor`'s type, but not its contents'.
                widened = nn.Parameter(weight.detach().float(), weight.requires_grad)
                torch.utils.swap_tensors(weight, widened)


def _gathered_as(shard: Tensor, wide: set[int], half: torch.dtype) -> torch.dtype:
    return half if _is_storable(shard) and id(shard) not in wide else shard.dtype


def _leave_checkpoint(tensor: Tensor) -> None:
    """Copy a tensor out of a mapped file, or it would keep all the float32 weights in memory."""
    if tensor.is_cpu and _torch.is_ordinary(tensor) and not tensor.untyped_storage().resizable():
        tensor.data = tensor.data.clone()


def _narrow(weight: Tensor, half: torch.dtype, keep_master: bool) -> list[Master]:
    master = master_of(weight)
    if weight.dtype == half:
        if not keep_master:
            _BY_WEIGHT.pop(id(weight), None)
        return [master] if master and keep_master else []
    value = exact_value(weight)
    _retype(weight, value.to(half))
    return [Master(weight, value, is_spare=False)] if keep_master else []


def _retype(weight: Tensor, data: Tensor) -> None:
    """Change a parameter's type in place, so that optimizers and ties still hold it."""
    _BY_WEIGHT.pop(id(weight), None)
    grad, weight.grad = weight.grad, None
    weight.data = data
    vars(weight)[_RETYPED] = True
    weight.grad_dtype = None if data.dtype in HALVES else data.dtype
    weight.grad = None if grad is None else grad.float()


def _keep_masters(module: nn.Module, masters: list[Master]) -> None:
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
            elif _overflows(value, weight.dtype):
                warn(
                    f"{prefix}{name} becomes infinite on loading: {_range_of(weight.dtype)}. "
                    "Load the checkpoint before prepare, which keeps such a weight in float32."
                )
            master.write(value)
        state[prefix + name] = weight.detach()  # `state` is the loader's own copy of the dict.
