"""Giving `DistributedDataParallel` float32 buckets for half weights.

Its buckets take their parameters' type, in which true gradients underflow and sums round. So it is
given float32 stand-ins instead, which share each weight's `.grad` during a backward pass.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from halfwise import _torch, _torch_distributed
from halfwise._errors import PrecisionError
from halfwise.ops._floats import HALVES
from halfwise.training._gradients import sum_in_float32
from halfwise.training._storage import was_retyped
from halfwise.training._weights import master_of


class Buckets:
    """Stands as the end of one wrapper's forward pass, and passes gradients to its buckets."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = weakref.ref(ddp)
        self._types: list[torch.dtype] | None = None
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._nodes: list[Node] = []
        self._handles: list[Any] = []
        self._is_lent = False
        weakref.finalize(ddp, _remove, self._handles)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buckets, (self._ddp(),)

    def __call__(self, output: Any) -> Any:
        ddp: Any = self._ddp()
        if ddp.static_graph:
            # Its first pass reduces at the very end, later than a reentrant checkpoint's own pass.
            for tensor in _torch_distributed.tensors_of(output):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(self._lend_all)
        return _torch_distributed.end_forward(ddp, output, self._used)

    def refresh(self, is_running: bool) -> None:
        """Build the buckets, if this is the first pass or the weights' types have changed."""
        ddp: Any = self._ddp()
        self._is_lent = False  # A backward pass that failed has left it set.
        weights = _torch_distributed.replicated_weights(ddp)
        types = [weight.dtype for weight in weights]
        if types == self._types:
            return
        if _torch_distributed.has_own_reduction(ddp):
            raise PrecisionError(
                "With half weights, DistributedDataParallel cannot use mixed_precision, delayed "
                'all-reduce or the Python reducer. Drop that option, or use weights="float32".'
            )
        _share_masters(weights, ddp.process_group)
        _torch_distributed.rebuild_buckets(ddp, self._stand_ins_for, is_running)
        self._types = types

    def _stand_ins_for(self, weights: list[Tensor]) -> list[Tensor]:
        _remove(self._handles)
        self._pairs = [(weight, _stand_in(weight)) for weight in weights]
        # A hook on the node also runs for an undefined gradient, as the wrapper's own does.
        with torch.enable_grad():
            self._nodes = [get_gradient_edge(weight).node for weight in weights]
        for index, node in enumerate(self._nodes):
            self._handles.append(node.register_hook(functools.partial(self._on_gradient, index)))
        return [stand_in for _, stand_in in self._pairs]

    def _used(self, outputs: list[Tensor]) -> list[Tensor]:
        """Return tensors that lead to the stand-in of each weight that these outputs lead to."""
        seen = _torch.nodes_behind(outputs)
        pairs = zip(self._nodes, self._pairs, strict=True)
        return [stand_in.view_as(stand_in) for node, (_, stand_in) in pairs if node in seen]

    def _lend_all(self, *_: object) -> None:
        if not self._is_lent:
            # All at once: the wrapper reads the gradients of unused weights now.
            self._is_lent = True
            for pair in self._pairs:
                _lend(*pair)
            # Queued twice, to come after the callback in which the wrapper writes the averages.
            later = _torch_distributed.after_backward
            later(lambda: later(self._take_back))

    def _on_gradient(self, index: int, *_: object) -> None:
        self._lend_all()
        _lend(*self._pairs[index])
        _torch_distributed.mark_ready(self._ddp(), index)

    def _take_back(self) -> None:
        self._is_lent = False
        for weight, stand_in in self._pairs:
            if stand_in.grad is not weight.grad:
                if weight.dtype in HALVES:
                    sum_in_float32(weight)
                weight.grad = stand_in.grad
            stand_in.grad = None


def widen_buckets(ddp: DistributedDataParallel, is_running: bool) -> None:
    """Make a wrapper ready for a pass. One that has only ever had float32 weights is left alone."""
    buckets = _torch_distributed.replaced_end_of_forward(ddp)
    if not isinstance(buckets, Buckets):
        # A change of type cuts a weight off from the hooks of a wrapper that was made before it.
        weights = _torch_distributed.replicated_weights(ddp)
        if not any(w.requires_grad and (w.dtype in HALVES or was_retyped(w)) for w in weights):
            return
        buckets = Buckets(ddp)
        _torch_distributed.replace_end_of_forward(ddp, buckets)
    buckets.refresh(is_running)


def _stand_in(weight: Tensor) -> Tensor:
    """Return a leaf of the weight's shape and its gradient's type, whose values are never used."""
    dtype = torch.float32 if weight.dtype in HALVES else weight.dtype
    if weight.is_contiguous() and weight.numel() > 1:
        return weight.new_zeros((), dtype=dtype).expand(weight.shape).detach().requires_grad_()
    return torch.empty_like(weight, dtype=dtype).requires_grad_()  # Buckets copy its layout.


def _lend(weight: Tensor, stand_in: Tensor) -> None:
    if weight.grad is not None and weight.grad.dtype in HALVES:
        sum_in_float32(weight)
    stand_in.grad = weight.grad


@torch.no_grad()
def _share_masters(weights: list[Tensor], group: Any) -> None:
    """Give all ranks the first one's masters. The wrapper has sent only its half weights."""
    for weight in weights:
        if weight.requires_grad and (master := master_of(weight)) is not None:
            value = master.read()
            sent = value.contiguous()
            dist.broadcast(sent, group=group, group_src=0)
            master.write(value.copy_(sent))


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
