"""`embedding_bag` on the CPU, without a float32 copy of the table or of its gradient."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_tensors
from halfwise.kernels.take import reference as formula, route_rows
from halfwise.ops._gather import for_large_tables
from halfwise.ops._op import implements, provides

_INDICES = (torch.int32, torch.int64)
# With no gradient to write, a table of so few values for each index is faster widened.
_SMALL_TABLE = 16


@implements(F.embedding_bag)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """`F.embedding_bag` for sums and means, or `NotImplemented`."""
    tensors = [t for t in (input, weight, offsets, per_sample_weights) if t is not None]
    is_eager = torch_tensors.is_ordinary(*tensors) and all(map(kernels.readable, tensors))
    # A graph cannot look at offsets, or leave out padding.
    is_regular = offsets is None and padding_idx is None and all(t.is_cpu for t in tensors)
    if not (
        (is_eager or (is_regular and torch_tensors.is_compiled(*tensors) and input.numel()))
        and input.dtype in _INDICES
        and weight.dim() == 2
        and max_norm is None
        and not (scale_grad_by_freq or sparse)
        and mode in ("sum", "mean")
        and (padding_idx is None or _is_row(padding_idx, len(weight)))
        and (_is_trained(weight) or weight.numel() > _SMALL_TABLE * input.numel())
    ):
        return NotImplemented
    factors = per_sample_weights
    if factors is not None:
        if mode != "sum" or factors.requires_grad or factors.shape != input.shape:
            return NotImplemented
        if not factors.is_floating_point():
            return NotImplemented
        factors = factors.reshape(-1).float()
    if not is_eager:
        return _equal_bags(input, weight, factors, mode) if input.dim() == 2 else NotImplemented
    sizes, rows = _bag_sizes(input, offsets, include_last_offset), input.reshape(-1)
    low, high = rows.aminmax()
    if sizes is None or low < 0 or high >= len(weight):
        return NotImplemented  # The stock op words the error.
    bags = torch.repeat_interleave(sizes)
    if padding_idx is not None:
        is_kept = rows != padding_idx % len(weight)
        rows, bags = rows[is_kept], bags[is_kept]
        factors = None if factors is None else factors[is_kept]
        sizes = bags.bincount(minlength=len(sizes))
    if mode == "mean":
        factors = sizes.float().reciprocal().index_select(0, bags)
    return _Route.apply(weight, rows, bags, factors, len(sizes))


def _equal_bags(input: Tensor, weight: Tensor, factors: Tensor | None, mode: str) -> Tensor:
    """Sum a bag for each row of `input`, without reading it. The kernel refuses a bad index."""
    (count, length), rows = input.shape, input.reshape(-1).long()
    bags = torch.arange(count, device=input.device).repeat_interleave(length)
    if mode == "mean":
        factors = torch.full_like(rows, length, dtype=torch.float32).reciprocal()
    return _Route.apply(weight, rows.masked_fill(rows < 0, weight.shape[0]), bags, factors, count)


def _is_row(index: Any, rows: int) -> bool:
    return isinstance(index, int | np.integer) and -rows <= int(index) < rows


def _is_trained(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


def _bag_sizes(input: Tensor, offsets: Tensor | None, includes_last: bool) -> Tensor | None:
    if offsets is None:
        is_batch = input.dim() == 2
        return input.new_full(input.shape[:1], input.shape[1]).long() if is_batch else None
    if (input.dim(), offsets.dim()) != (1, 1) or offsets.dtype not in _INDICES:
        return None
    edges = offsets.long()
    edges = edges if includes_last else torch.cat([edges, edges.new_full((1,), len(input))])
    sizes = edges.diff()
    return sizes if edges[0] == 0 and edges[-1] == len(input) and sizes.min() >= 0 else None


class _Route(torch.autograd.Function):
    """Adds rows of a table into other rows. Its derivative takes the same routes backwards."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, sources: Tensor, targets: Tensor, factors: Tensor | None, size: int
    ) -> Tensor:
        ctx.size = table.shape[0]
        ctx.save_for_backward(sources, targets, factors)
        return route_rows(table, sources, targets, factors, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sources, targets, factors = ctx.saved_tensors
        is_served = torch_tensors.is_ordinary(grad) or torch_tensors.is_compiled(grad)
        route = _Route.apply if is_served else formula.route_rows
        return route(grad, targets, sources, factors, ctx.size), None, None, None, None


provides("wide_kernel", F.embedding_bag)(for_large_tables(embedding_bag))
