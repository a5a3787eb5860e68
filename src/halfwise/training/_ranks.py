"""Finding out whether a forward pass runs on several ranks, and fitting DDP to it."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfwise._compat import torch_distributed, torch_modules
from halfwise._compat.torch_distributed import replicated_weights
from halfwise._core import PrecisionError, refuse_capture
from halfwise.distributed import Reducer, reduce_hook
from halfwise.ops import HALVES
from halfwise.runtime import forward_of
from halfwise.training._buffers import Change, Versions, next_in_order
from halfwise.training._graph import Graph, sum_in_float32
from halfwise.training._owners import amend, note_of
from halfwise.training._shards import check_before_forward
from halfwise.training._verdict import Batch


class Ranks:
    """Looks at a model before each pass, since it may be wrapped or sharded after `prepare`."""

    def __init__(self) -> None:
        # The types that each wrapper's weights had at its last pass.
        self.types: weakref.WeakKeyDictionary[DistributedDataParallel, list[torch.dtype]]
        self.types = weakref.WeakKeyDictionary()

    def inspect(self, model: nn.Module, has_float16: bool) -> "SharedPass | None":
        """Return what a pass that begins now shares with other ranks, if anything."""
        if not torch_distributed.is_running():
            return None
        modules = torch_modules.modules_in(model)
        if forward := forward_of(model):
            check_before_forward(modules, forward.rules.policy)
        running = torch_distributed.running_ddp()
        if running is not None and set(modules).isdisjoint(running.modules()):
            running = None  # It calls this model, but does not hold it.
        composed = [*map(torch_distributed.composed_ddp, modules)]
        found = dict.fromkeys([running, *modules, *composed])
        wrappers = [ddp for ddp in found if isinstance(ddp, DistributedDataParallel)]
        for ddp in wrappers:
            _check_wrapper(ddp)
            self._fit(ddp, has_float16, is_running=ddp is running)
        return SharedPass(model, wrappers)

    def _fit(self, ddp: DistributedDataParallel, has_float16: bool, is_running: bool) -> None:
        weights = [weight for weight in replicated_weights(ddp) if weight.requires_grad]
        types, before = [w.dtype for w in replicated_weights(ddp)], self.types.get(ddp)
        is_cut_off = types != before if before else any(note_of(w).was_retyped for w in weights)
        hook, state = given = torch_distributed.comm_hook(ddp)
        name = getattr(hook, "__name__", "") if has_float16 else ""
        if name == "fp16_compress_wrapper_hook":
            raise PrecisionError(
                "fp16_compress_wrapper would turn gradients under 3e-8 into zeros, since DDP sees "
                'true ones. Use bf16_compress_wrapper, or Reducer("float16") and reduce_hook.'
            )
        if name == "fp16_compress_hook":  # It counts on a loss scale. Ours scales what it sends.
            hook, state = reduce_hook, Reducer("float16", group=state or ddp.process_group)
        elif hook is None and any(weight.dtype in HALVES for weight in weights):
            hook, state = reduce_hook, Reducer(group=ddp.process_group)  # It adds in float32.
        if is_cut_off or hook is not given[0]:
            if torch_distributed.has_own_reduction(ddp):
                raise PrecisionError(
                    "With half weights, DistributedDataParallel cannot use mixed_precision or "
                    "delayed all-reduce. Drop that option, or train float32 weights."
                )
            with torch.enable_grad():
                torch_distributed.restart(ddp, hook, state, is_running)
        self.types[ddp] = types


class SharedPass:
    """The wrappers and shards that one forward pass goes through."""

    def __init__(self, model: nn.Module, wrappers: list[DistributedDataParallel]) -> None:
        self._model = weakref.ref(model)
        self._wrappers = {weakref.ref(ddp): ddp.require_backward_grad_sync for ddp in wrappers}
        states = [torch_distributed.comm_hook(ddp)[1] for ddp in wrappers]
        self.changes: list[Change] = [
            *map(_PowerSGD, filter(torch_distributed.is_power_sgd, states))
        ]

    def groups(self) -> list[Any]:
        return [ddp.process_group for reference in self._wrappers if (ddp := reference())]

    def after_forward(self) -> None:
        """Have the whole weights that FSDP has put in the graph stand for their shards."""
        model = self._model()
        for module in filter(torch_distributed.is_fsdp, model.modules() if model else ()):
            torch_distributed.keep_bfloat16_wire(module)
            for whole, shard in torch_distributed.gathered_weights(module):
                if note_of(whole).owners != note_of(shard).owners:
                    amend(whole, owners=note_of(shard).owners)
                # FSDP needs one type of gradient in a module, and the same on every rank.
                if whole.dtype in HALVES and whole.requires_grad and shard.dtype == torch.float32:
                    sum_in_float32(whole)

    def before_backward(self, batch: Batch, graph: Graph) -> Iterator[Tensor]:
        """Join a batch. Yield the weights that may get a gradient from other ranks alone."""
        batch.groups |= dict.fromkeys(self.groups())
        model = self._model()
        if graph.scale is not None and model is not None:
            _refuse_float16_reduction(model)
        for reference, is_averaging in self._wrappers.items():
            if (ddp := reference()) is None or ddp in graph.wrappers:
                continue
            graph.wrappers.add(ddp)
            weights = [weight for weight in replicated_weights(ddp) if weight.requires_grad]
            if ddp.find_unused_parameters or ddp.static_graph:
                yield from weights
            for weight in weights if is_averaging else ():
                if weight.dtype in HALVES:
                    _fit_bucket(weight, batch.is_averaged, graph)
            graph.undo.callback(setattr, batch, "is_averaged", is_averaging)


def _fit_bucket(weight: Tensor, is_averaged: bool, graph: Graph) -> None:
    """Give DDP a gradient of its half bucket's type, and keep long sums in float32."""

    def narrow(weight: Tensor) -> None:
        if weight.grad is not None:
            weight.grad.data = weight.grad.data.to(weight.dtype)  # Whatever `grad_dtype` says.

    def add(earlier: Tensor) -> None:
        weight.grad_dtype = None
        weight.grad = earlier if weight.grad is None else earlier.add_(weight.grad)

    if is_averaged and weight.grad is not None:
        graph.undo.callback(add, weight.grad.to(torch.float32, copy=weight.grad.dtype in HALVES))
        weight.grad = None
    narrow(weight)  # DDP reads an unused weight's gradient without waiting for a new one.
    graph.undo.callback(weight.register_post_accumulate_grad_hook(narrow).remove)


class _PowerSGD:
    """PowerSGD carries its error to the next batch, where an overflow would stay for good."""

    def __init__(self, state: Any) -> None:
        refuse_capture("PowerSGD keeps its state on the host", "Use another communication hook.")
        self.order, self._state = next_in_order(), state
        self._errors = dict(state.error_dict)  # It replaces these, and writes to the factors.
        factors = state.p_memory_dict, state.q_memory_dict
        self._factors = [{key: t.clone() for key, t in each.items()} for each in factors]

    def undo(self, keeps: Tensor | bool, versions: Versions) -> None:
        if not keeps:
            self._state.error_dict = self._errors
            self._state.p_memory_dict, self._state.q_memory_dict = self._factors


def _check_wrapper(ddp: DistributedDataParallel) -> None:
    if torch_distributed.is_joining(ddp):
        raise PrecisionError(
            "A prepared model cannot train under Join: every rank takes part in judging each "
            "step. Give the ranks equally many batches, as DistributedSampler does."
        )
    _, state = torch_distributed.comm_hook(ddp)
    if isinstance(state, Reducer) and not _have_same_ranks(state.group, ddp.process_group):
        raise PrecisionError(
            "This Reducer would average over other ranks than its model's. "
            "Use Reducer(dtype, group=ddp.process_group)."
        )


def _refuse_float16_reduction(model: nn.Module) -> None:
    roots = filter(torch_distributed.is_fsdp, model.modules())
    if torch.float16 in map(torch_distributed.fsdp_reduce_dtype, roots):
        raise PrecisionError(
            "FSDP's reduce_dtype is float16, in which true gradients underflow. "
            "Use torch.float32 or torch.bfloat16."
        )


def _have_same_ranks(first: Any, second: Any) -> bool:
    first = first or dist.group.WORLD
    if first is second:
        return True
    members = dist.get_process_group_ranks
    return dist.get_world_size(first) > 0 and set(members(first)) == set(members(second))
