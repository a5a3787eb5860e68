"""Training under FSDP2, which may gather its float32 shards in half."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from halfwise._compat import torch_distributed
from halfwise._compat.torch_distributed import is_fsdp, is_sharded
from halfwise._core import PrecisionError, type_name
from halfwise.ops import HALVES
from halfwise.policy import Policy

_NOT_STOCHASTIC = (
    'A sharded model cannot use weights="stochastic": FSDP would round its gradients and '
    'normalisation layers to bfloat16. Call fully_shard first, then prepare with weights="master".'
)


def check_before_prepare(modules: list[nn.Module], policy: Policy) -> None:
    """Refuse the kinds of sharding under which training would go wrong."""
    _refuse_old_fsdp(modules)
    roots = [module for module in modules if is_fsdp(module)]
    for root in roots:
        cast(Any, root).reshard()  # After a forward pass, whole weights stand in for the shards.
    half, chosen = half_weights(policy), _gather_types(roots)
    if not set(chosen.values()) <= ({half, torch.float32} if half else {None}):
        check_unused(roots)
    shards = [w for module in modules for w in module.parameters(recurse=False) if is_sharded(w)]
    if half is None or not shards:
        return
    if policy.weights == "stochastic":
        raise PrecisionError(_NOT_STOCHASTIC)
    for dtype in map(torch_distributed.fsdp_param_dtype, roots):
        if dtype not in (None, half):
            raise PrecisionError(
                f"FSDP's param_dtype is {type_name(dtype)}, but the policy's weights are "
                f"{type_name(half)}. Leave param_dtype out, or make them the same."
            )


def check_before_forward(modules: list[nn.Module], policy: Policy) -> None:
    """Refuse what may have been done to a model since it was prepared."""
    _refuse_old_fsdp(modules)
    weights = (weight for module in modules for weight in module.parameters(recurse=False))
    if policy.weights == "stochastic" and (
        any(map(is_fsdp, modules)) or any(map(is_sharded, weights))
    ):
        raise PrecisionError(_NOT_STOCHASTIC)


def store_shards(modules: Iterable[nn.Module], types: Mapping[Tensor, torch.dtype]) -> None:
    """Have FSDP gather these shards in these types, and any others as it sees fit."""
    for module in filter(is_fsdp, modules):
        before = torch_distributed.gather_types(module)
        if any(types.get(shard) != dtype for shard, dtype in before.items()):
            check_unused([module])
            torch_distributed.set_gather_types(module, types)


def check_unused(modules: Iterable[nn.Module]) -> None:
    """Refuse to change the types of sharded weights once FSDP has made its buffers for them."""
    if any(is_fsdp(module) and torch_distributed.has_run(module) for module in modules):
        raise PrecisionError(
            "This sharded model has already run, so FSDP has fixed the types of its weights. "
            "Prepare it before its first forward pass, and keep to one dtype and weights mode."
        )


def _gather_types(roots: list[nn.Module]) -> dict[Tensor, torch.dtype | None]:
    return dict(item for root in roots for item in torch_distributed.gather_types(root).items())


def half_weights(policy: Policy) -> torch.dtype | None:
    """Return the half type that the policy keeps weights or their copies in, if it does."""
    return policy.dtype if policy.weights != "float32" and policy.dtype in HALVES else None


def _refuse_old_fsdp(modules: list[nn.Module]) -> None:
    if any(map(torch_distributed.is_old_fsdp, modules)):
        raise PrecisionError(
            "FullyShardedDataParallel is not supported. Use torch.distributed.fsdp.fully_shard."
        )
