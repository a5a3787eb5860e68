"""The communication hook for `DistributedDataParallel`."""

from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from halfwise._compat import torch_autograd
from halfwise.distributed._reduce import Reduction
from halfwise.policy import choose_dtype
from halfwise.runtime import outside_policy

_Job = tuple[Reduction, Future[Tensor]]


@final
class Reducer:
    """The state of `reduce_hook`.

    Args:
        dtype: the type in which gradients are sent; their own by default.
        group: the process group that the model was wrapped with, if not the default one.

    Example:
        >>> ddp.register_comm_hook(Reducer("float16"), reduce_hook)
    """

    __module__ = "halfwise.distributed"

    def __init__(
        self, dtype: torch.dtype | str | None = None, *, group: "dist.ProcessGroup | None" = None
    ) -> None:
        self.dtype = None if dtype is None else choose_dtype(dtype)
        self.group = group
        self._exchanging: _Job | None = None
        self._gathering: _Job | None = None

    def __repr__(self) -> str:
        return f"Reducer({self.dtype})"

    def _advance(self) -> None:
        """Move the buckets in flight on by one stage.

        Only backward's own thread does this. A callback on a transport thread would start the
        all-gathers in an order that differs from rank to rank.
        """
        exchanging, gathering = self._exchanging, self._gathering
        self._exchanging = self._gathering = None
        if exchanging:
            exchanging[0].add()
        if gathering:
            gathering[1].set_result(gathering[0].finish())
        self._gathering = exchanging

    def _drain(self) -> None:
        with outside_policy(), torch.no_grad():
            self._advance()
            self._advance()


# DDP allows `bucket` one annotation, which a PyTorch built without distributed does not have.
def reduce_hook(state: Reducer, bucket) -> Future[Tensor]:  # type: ignore[no-untyped-def]
    """Average a bucket of gradients as `all_reduce` does, while backward goes on."""
    if not isinstance(state, Reducer):
        raise TypeError(
            f"reduce_hook needs a Reducer as its state, not {type(state).__name__}: "
            'ddp.register_comm_hook(Reducer("float16"), reduce_hook).'
        )
    buffer = bucket.buffer()
    devices: Any = None if buffer.is_cpu else [buffer.device]
    future: Future[Tensor] = Future(devices=devices)
    ranks = dist.get_world_size(state.group)
    with outside_policy(), torch.no_grad():
        state._advance()
        if ranks == 1 or not buffer.numel():
            future.set_result(buffer)
        elif buffer.is_sparse:  # It cannot be cut into equal shares, so it is sent whole.
            dist.all_reduce(buffer, group=state.group)
            future.set_result(buffer.div_(ranks))
        else:
            state._exchanging = Reduction(buffer, state.dtype, True, state.group), future
    # With a static graph, the first pass sends its buckets after the last node, and waits at once.
    is_last = bucket.is_last() or torch_autograd.running_node() is None
    # DDP can be told to leave out unused buckets, and the last may be one of them.
    if is_last or not torch_autograd.after_backward(state._drain):
        state._drain()
    return future
