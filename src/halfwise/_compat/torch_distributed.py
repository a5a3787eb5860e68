"""The private and version-dependent parts of `torch.distributed` that halfwise touches."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_PLAIN = (Tensor, nn.Parameter)
_REPLICATE = "torch.distributed._composable.replicate"
_GATHER_TYPE = "_halfwise_gather_type"


def is_running() -> bool:
    """Tell whether this process has a process group."""
    return dist.is_available() and dist.is_initialized()


def serves_cpu(group: Any) -> bool:
    """Tell whether a process group can send CPU tensors."""
    return "cpu:" in dist.get_backend_config(group)


def start_all_gather(output: Tensor, share: Tensor, group: Any) -> Any:
    """Start to gather each rank's share into one tensor."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(output, share, group=group, async_op=True)


def _is_instance(value: object, module: str, name: str) -> bool:
    # These modules are slow to import, and until one is imported its classes have no instances.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


# DistributedDataParallel


def running_ddp() -> DistributedDataParallel | None:
    """Return the wrapper whose forward pass is running."""
    return DistributedDataParallel._active_ddp_module


def composed_ddp(module: nn.Module) -> DistributedDataParallel | None:
    """Return the wrapper that the composable `replicate` hides in a module once it has run."""
    if not _is_instance(module, _REPLICATE, "DDP"):
        return None
    return getattr(sys.modules[_REPLICATE].replicate.state(module), "_ddp", None)


def is_joining(ddp: Any) -> bool:
    """Tell whether the wrapper is set up for ranks that run out of batches early."""
    return ddp._join_config.enable


def replicated_weights(ddp: Any) -> list[Tensor]:
    """Return the parameters that the wrapper keeps the same on all ranks, frozen ones too."""
    return ddp._module_parameters


def comm_hook(ddp: Any) -> tuple[Any, Any]:
    """Return the wrapper's communication hook and its state, or two `None`s."""
    return ddp._comm_hooks[0] if ddp._comm_hooks else (None, None)


def has_own_reduction(ddp: Any) -> bool:
    """Tell whether the wrapper has an option that reduces gradients outside its usual buckets."""
    return bool(ddp._use_python_reducer or ddp.mixed_precision or ddp._delay_all_reduce_params)


def restart(ddp: Any, hook: Any, state: Any, is_running: bool) -> None:
    """Set the wrapper up as if it had just been made, and then given this hook, if any."""
    build = getattr(ddp, "_build_parameters_for_reducer", None) or ddp._build_params_for_reducer
    weights, are_sparse = build()
    names = ddp._build_debug_param_to_name_mapping(weights)
    ddp.reducer._remove_autograd_hooks()
    ddp._ddp_init_helper(weights, are_sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
        ddp._static_graph_delay_allreduce_enqueued = False
    ddp._comm_hooks = []
    if hook is not None:
        ddp.register_comm_hook(state, hook)
    if is_running and ddp.require_backward_grad_sync:
        ddp.reducer.prepare_for_forward()


def is_power_sgd(state: object) -> bool:
    home = "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook"
    return _is_instance(state, home, "PowerSGDState")


# FSDP


def is_sharded(tensor: Tensor) -> bool:
    """Tell whether this is a `DTensor`."""
    if type(tensor) in _PLAIN:
        return False
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local(tensor: Any) -> Any:
    """Return this rank's part of a `DTensor`, and anything else as it is."""
    return tensor._local_tensor if tensor is not None and is_sharded(tensor) else tensor


def is_fsdp(module: nn.Module) -> bool:
    """Tell whether `fully_shard` was called on this module."""
    return _is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_old_fsdp(module: nn.Module) -> bool:
    return _is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def fsdp_reduce_dtype(module: Any) -> torch.dtype | None:
    """Return the type that `fully_shard` casts gradients to before it sends them, if any."""
    policy = module._get_fsdp_state()._mp_policy
    return None if policy.reduce_dtype == policy.param_dtype else policy.reduce_dtype


def fsdp_param_dtype(module: Any) -> torch.dtype | None:
    """Return the type that `fully_shard` was told to gather weights in, if any."""
    return module._get_fsdp_state()._mp_policy.param_dtype


def drop_precision_policy(module: Any, policy: Any) -> None:
    """Make a sharded module that has not run cast nothing, if it was given this policy."""
    state = module._get_fsdp_state()
    if state._mp_policy == policy:
        state._mp_policy = type(policy)()
        for holder in (*_groups(module), *_entries(module)):
            holder.mp_policy = state._mp_policy


def keep_bfloat16_wire(module: Any) -> None:
    """Honour `reduce_dtype=bfloat16`. FSDP drops it if it expects gradients of that type anyway."""
    if module._get_fsdp_state()._mp_policy.reduce_dtype == torch.bfloat16:
        for group in _groups(module):
            group._reduce_dtype = torch.bfloat16


def gathered_weights(module: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each whole parameter that a forward pass has used, with the shard behind it."""
    for entry in _entries(module):
        if hasattr(entry, "_unsharded_param"):
            yield entry._unsharded_param, entry.sharded_param


def has_run(module: Any) -> bool:
    """Tell whether FSDP has settled the types of this module's weights."""
    return any(hasattr(entry, "orig_dtype") for entry in _entries(module))


def gather_types(module: Any) -> dict[Tensor, torch.dtype | None]:
    """Return each of this module's shards, with the type that `set_gather_types` gave it."""
    return {entry.sharded_param: vars(entry).get(_GATHER_TYPE) for entry in _entries(module)}


def set_gather_types(module: Any, types: Mapping[Tensor, torch.dtype]) -> None:
    """Choose a type for each weight, where FSDP's own policy has one for the whole module."""
    for entry in _entries(module):
        vars(entry)[_GATHER_TYPE] = types.get(entry.sharded_param)
        entry.init_dtype_attrs = functools.partial(_init_types, entry)


def _init_types(entry: Any, policy: Any) -> None:
    type(entry).init_dtype_attrs(entry, policy)
    if (dtype := vars(entry)[_GATHER_TYPE]) is not None:
        entry.param_dtype = None if dtype == entry.orig_dtype else dtype


def saved_partial_sums(module: Any) -> Callable[[], None]:
    """Return a function that puts back the sums of micro-batches that FSDP has yet to send."""
    places = [(group, "_partial_reduce_output") for group in _groups(module)]
    places += [(entry, "unsharded_accumulated_grad") for entry in _entries(module)]

    def copied(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.clone()

    saved = [copied(getattr(*place)) for place in places]

    def restore() -> None:
        for (owner, name), tensor in zip(places, saved, strict=True):
            setattr(owner, name, copied(tensor))

    return restore


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return [group for group in ([state._fsdp_param_group] if groups is None else groups) if group]


def _entries(module: Any) -> list[Any]:
    return [entry for group in _groups(module) for entry in group.fsdp_params]
