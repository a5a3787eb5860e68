"""Giving each weight its type: float32, half with a float32 master, or bfloat16 alone."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from halfwise import _torch
from halfwise._errors import warn
from halfwise._torch_distributed import is_sharded
from halfwise.ops._floats import HALVES
from halfwise.policy import Policy
from halfwise.training._shards import check_unused, half_weights, store_shards
from halfwise.training._weights import (
    Master,
    drop_master,
    exact_value,
    keep_masters,
    master_of,
    overflows,
    range_of,
)

_NORM_TYPES = (_torch.NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NORM_NAME = re.compile(r"norm(?!al(?!i[sz]))", re.IGNORECASE)  # LlamaRMSNorm, but not Normal
_RETYPED = "_halfwise_retyped"


def was_retyped(weight: Tensor) -> bool:
    """Tell whether `prepare` has ever changed this weight's type."""
    return _RETYPED in vars(weight)


def store_weights(rules: Mapping[nn.Module, str | None], policy: Policy) -> None:
    """Give the parameters and buffers of these modules the types that the policy asks for."""
    half = half_weights(policy)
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
        keep_masters(module, masters)
        for buffer in module.buffers(recurse=False):
            if buffer.dtype in HALVES and policy.dtype in HALVES:
                buffer.data = buffer.data.float()
            elif half:
                _leave_checkpoint(buffer)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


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
        and overflows(exact_value(weight), half)
    }
    if found:
        warn(
            f"{', '.join(found.values())} will stay float32: {range_of(half)}. A matrix product "
            "still casts its weight, so keep such a module out of half with "
            'Policy(modules={"its.path": "float32"}).'
        )
    return set(found)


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
            drop_master(weight)
        return [master] if master and keep_master else []
    value = exact_value(weight)
    _retype(weight, value.to(half))
    return [Master(weight, value, is_spare=False)] if keep_master else []


def _retype(weight: Tensor, data: Tensor) -> None:
    """Change a parameter's type in place, so that optimizers and ties still hold it."""
    drop_master(weight)
    grad, weight.grad = weight.grad, None
    weight.data = data
    vars(weight)[_RETYPED] = True
    weight.grad_dtype = None if data.dtype in HALVES else data.dtype
    weight.grad = None if grad is None else grad.float()
