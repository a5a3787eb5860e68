"""Finding out whether a model trains on several ranks, and on which."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfwise import _torch_distributed
from halfwise._errors import PrecisionError
from halfwise.ops._floats import HALVES
from halfwise.policy import Policy
from halfwise.runtime._mode import outside_policy
from halfwise.runtime._modules import forward_of
from halfwise.training._buckets import widen_buckets

_BY_MODEL: "weakref.WeakKeyDictionary[nn.Module, Ranks]" = weakref.WeakKeyDictionary()


class Ranks:
    """Watches a model's forward passes, since it may be wrapped or sharded after `prepare`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._wrappers: list[weakref.ref[DistributedDataParallel]] = []
        self._is_stale = False

    def before_forward(self) -> None:
        if not _torch_distributed.is_running() or (model := self._model()) is None:
            return
        if self._is_stale:
            self._wrappers, self._is_stale = [], False
        modules = list(model.modules())
        if forward := forward_of(model):
            check_sharding(modules, forward.rules.policy)
        running = _torch_distributed.running_ddp()
        if running is not None and set(modules).isdisjoint(running.modules()):
            running = None  # It calls this model, but does not hold it.
        for ddp in dict.fromkeys([running, *modules]):
            if isinstance(ddp, DistributedDataParallel):
                _check_wrapper(ddp)
                with outside_policy():
                    widen_buckets(ddp, is_running=ddp is running)
                if weakref.ref(ddp) not in self._wrappers:
                    self._wrappers.append(weakref.ref(ddp))

    def before_no_grad(self) -> None:
        pass

    def after_step(self) -> None:
        """Let the next batch say anew where it runs: it may use the bare model, on one rank."""
        self._is_stale = True

    def groups(self) -> list[Any]:
        """Return the process groups of the wrappers that the last batch went through."""
        return [ddp.process_group for ref in self._wrappers if (ddp := ref()) is not None]

    def gathered_weights(self, is_scaled: bool) -> dict[Tensor, Tensor]:
        """Return the leaves that FSDP puts in the graph, each with the shard that it stands for."""
        if not _torch_distributed.is_running() or (model := self._model()) is None:
            return {}
        sharded = [module for module in model.modules() if _torch_distributed.is_fsdp(module)]
        if is_scaled and torch.float16 in map(_torch_distributed.fsdp_reduce_dtype, sharded):
            raise PrecisionError(
                "FSDP's reduce_dtype is float16, in which true gradients underflow. "
                "Use torch.float32 or torch.bfloat16."
            )
        return dict(pair for m in sharded for pair in _torch_distributed.gathered_weights(m))


def watch_ranks(model: nn.Module) -> Ranks:
    """Return a prepared model's `Ranks`, which from now on sees its forward passes."""
    ranks = _BY_MODEL.setdefault(model, Ranks(model))
    for module in model.modules():
        if forward := forward_of(module):
            forward.rules.watchers.add(ranks)
    return ranks


def check_sharding(modules: list[nn.Module], policy: Policy) -> None:
    """Refuse the kinds of sharding under which training would go wrong."""
    if any(map(_torch_distributed.is_old_fsdp, modules)):
        raise PrecisionError(
            "FullyShardedDataParallel is not supported. Use torch.distributed.fsdp.fully_shard."
        )
    if policy.weights == "float32" or policy.dtype not in HALVES:
        return
    weights = (weight for module in modules for weight in module.parameters(recurse=False))
    if any(map(_torch_distributed.is_fsdp, modules)) or any(
        map(_torch_distributed.is_sharded, weights)
    ):
        raise PrecisionError(
            f'A sharded model cannot use weights="{policy.weights}". Use weights="float32": the '
            "shards are then the masters, and fully_shard gathers half weights if it is given "
            f"mp_policy=MixedPrecisionPolicy({policy.dtype}, reduce_dtype=torch.float32)."
        )


def _check_wrapper(ddp: DistributedDataParallel) -> None:
    if _torch_distributed.is_joining(ddp):
        raise PrecisionError(
            "A prepared model cannot train under Join: every rank takes part in judging each "
            "step. Give the ranks equally many batches, as DistributedSampler does."
        )
    for state in _torch_distributed.hook_states(ddp):
        # By name, because `halfwise.distributed` is not a layer under this one.
        if type(state).__module__ == "halfwise.distributed" and (
            dist.get_world_size(state.group) != ddp.process_group.size()
        ):
            raise PrecisionError(
                "This Reducer would average over other ranks than its model's. "
                "Use Reducer(dtype, group=ddp.process_group)."
            )
