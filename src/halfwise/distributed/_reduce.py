"""An all-reduce that rounds no partial sum: all-to-all, a local sum, then all-gather."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_distributed
from halfwise._core import type_name
from halfwise.distributed._wire import Wire, empty
from halfwise.policy import choose, choose_dtype
from halfwise.runtime import outside_policy

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Reduction:
    """One tensor on its way. Making it starts the exchange; call `add`, then `finish`.

    Each rank adds up one share and sends the others its bits, so all ranks end up the same.
    """

    def __init__(self, tensor: Tensor, dtype: torch.dtype | None, is_mean: bool, group: Any):
        self.tensor, self._is_mean, self._group = tensor, is_mean, group
        self._wire = Wire(tensor.dtype, dtype or tensor.dtype)
        self._ranks = ranks = dist.get_world_size(group)
        flat = tensor.detach().reshape(-1).contiguous()
        if spare := -len(flat) % ranks:
            flat = F.pad(flat, (0, spare))
        self._rows = flat.view(ranks, -1)
        self._sent = self._wire.encode(self._rows)
        self._received = empty(flat, self._sent.shape, self._sent.dtype)
        self._work: Any = dist.all_to_all_single(
            self._received, self._sent, group=group, async_op=True
        )

    def add(self) -> None:
        """Wait for this rank's share from every rank, add them, and start to send the sum."""
        self._work.wait()
        # The rows have been sent and are due to be overwritten, so one can hold the sum.
        total = self._wire.add(self._received, self._ranks if self._is_mean else 1, self._rows[:1])
        self._sent = self._wire.encode(total)
        self._work = torch_distributed.start_all_gather(self._received, self._sent, self._group)

    def finish(self) -> Tensor:
        """Wait for the sums, and write them to the tensor."""
        self._work.wait()
        self._wire.decode(self._received, self._rows)
        if self._rows.data_ptr() != self.tensor.data_ptr():  # It was padded or made contiguous.
            values = self._rows.view(-1)[: self.tensor.numel()]
            self.tensor.detach().copy_(values.view(self.tensor.shape))
        return self.tensor


def all_reduce(
    tensor: Tensor,
    *,
    dtype: torch.dtype | str | None = None,
    op: str = "sum",
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Add a tensor up over the ranks in float32, in place, and return it.

    Every rank gets the same bits. A half tensor is rounded once, however many ranks there are.
    Autograd does not see the change.

    Args:
        tensor: dense and floating, of the same shape and type on every rank.
        dtype: the type to send; the tensor's own by default. A float16 wire is scaled to fit.
        op: `"sum"` or `"mean"`.
        group: the ranks that take part; all by default. On any other rank this does nothing.

    Raises:
        RuntimeError: there is no process group.
    """
    is_mean = choose("op", op, ("sum", "mean")) == "mean"
    if not isinstance(tensor, Tensor):
        raise TypeError(f"all_reduce needs a tensor, not {type(tensor).__name__}.")
    if (
        tensor.dtype not in _FLOATS
        or tensor.layout != torch.strided
        or torch_distributed.is_sharded(tensor)
    ):
        raise TypeError(
            f"all_reduce needs a plain, dense float tensor, not a {type(tensor).__name__} of "
            f"{type_name(tensor.dtype)} in {tensor.layout}. Use torch.distributed.all_reduce."
        )
    wire = None if dtype is None or dtype == tensor.dtype else choose_dtype(dtype)
    if not torch_distributed.is_running():
        raise RuntimeError("There is no process group. Call hw.distributed.init() first.")
    if tensor.numel() and dist.get_world_size(group) > 1:
        with outside_policy(), torch.no_grad():
            reduction = Reduction(tensor, wire, is_mean, group)
            reduction.add()
            reduction.finish()
    return tensor
