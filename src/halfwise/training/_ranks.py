"""Finding out whether a model trains on several ranks, and on which."""

import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfwise import _torch_distributed
from halfwise._errors import PrecisionError
from halfwise.ops._floats import HALVES
from halfwise.runtime._mode import outside_policy
from halfwise.runtime._modules import forward_of
from halfwise.training._buckets import widen_buckets
from halfwise.training._shards import check_before_forward

_BY_MODEL: "weakref.WeakKeyDictionary[nn.Module, Ranks]" = weakref.WeakKeyDictionary()


class Ranks:
    """Watches a model's forward passes, since it may be wrapped or sharded after `prepare`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._wrappers: list[weakref.ref[DistributedDataParallel]] = []
        self._composed: list[weakref.ref[nn.Module]] = []
        self._is_stale = False

    def before_forward(self) -> None:
        if not _torch_distributed.is_running() or (model := self._model()) is None:
            return
        if self._is_stale:
            self._wrappers, self._is_stale = [], False
        modules = list(model.modules())
        if forward := forward_of(model):
            check_before_forward(modules, forward.rules.policy)
        self._composed = [weakref.ref(m) for m in modules if _torch_distributed.is_composed(m)]
        if self._composed and any(
            w.requires_grad and w.dtype in HALVES for w in model.parameters()
        ):
            raise PrecisionError(
                "The composable replicate would average half weights' gradients in half. "
                'Use DistributedDataParallel, or weights="float32".'
            )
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
        return [ddp.process_group for ddp in self._alive()]

    def averaged_with(self, used: set[Tensor]) -> list[Tensor]:
        """Return the weights that may get a gradient from other ranks when this one uses these."""
        weights = _torch_distributed.replicated_weights
        return [
            weight
            for ddp in self._alive()
            if (ddp.find_unused_parameters or ddp.static_graph)
            and not used.isdisjoint(weights(ddp))
            for weight in weights(ddp)
            if weight.grad is not None
        ]

    def _alive(self) -> list[DistributedDataParallel]:
        wrappers = [ref() for ref in self._wrappers]
        wrappers += [
            _torch_distributed.composed_ddp(m) for ref in self._composed if (m := ref()) is not None
        ]
        return [ddp for ddp in wrappers if ddp is not None]


def watch_ranks(model: nn.Module) -> Ranks:
    """Return a prepared model's `Ranks`, which from now on sees its forward passes."""
    ranks = _BY_MODEL.setdefault(model, Ranks(model))
    for module in model.modules():
        if forward := forward_of(module):
            forward.rules.watchers.add(ranks)
    return ranks


def _check_wrapper(ddp: DistributedDataParallel) -> None:
    if _torch_distributed.is_joining(ddp):
        raise PrecisionError(
            "A prepared model cannot train under Join: every rank takes part in judging each "
            "step. Give the ranks equally many batches, as DistributedSampler does."
        )
    for state in _torch_distributed.hook_states(ddp):
        # By name, because `halfwise.distributed` is not a layer under this one.
        is_ours = type(state).__module__ == "halfwise.distributed"
        if is_ours and not _have_same_ranks(state.group or dist.group.WORLD, ddp.process_group):
            raise PrecisionError(
                "This Reducer would average over other ranks than its model's. "
                "Use Reducer(dtype, group=ddp.process_group)."
            )


def _have_same_ranks(first: Any, second: Any) -> bool:
    if first is second:
        return True
    members = dist.get_process_group_ranks
    return dist.get_world_size(first) > 0 and set(members(first)) == set(members(second))
