"""The gradient of `take`."""

from torch import Tensor

from halfwise.kernels._blocks import blocks
from halfwise.kernels._tensors import widest_float, working_type
from halfwise.kernels.take.index import resolve_index

# index_add_ adds one term at a time. Beyond this many, float32's drift can show in a half result.
_LONGEST_FLOAT32_SUM = 1 << 15


def take_backward(
    grad: Tensor, index: Tensor, size: int, dim: int, mode: str, padding_idx: int | None
) -> Tensor:
    index = resolve_index(index, size, mode).to(grad.device)
    long_sums = index.shape[0] > _LONGEST_FLOAT32_SUM
    dtype = widest_float(grad.device) if long_sums else working_type(grad.dtype)
    sums = grad.new_zeros((*grad.shape[:dim], size, *grad.shape[dim + 1 :]), dtype=dtype)
    for block in blocks(grad, dim):
        sums.index_add_(dim, index[block], grad[(slice(None),) * dim + (block,)].to(dtype))
    if padding_idx is not None:
        sums.select(dim, padding_idx).zero_()
    return sums.to(grad.dtype)


def route_rows(
    table: Tensor, sources: Tensor, targets: Tensor, factors: Tensor | None, size: int
) -> Tensor:
    long_sums = len(sources) > _LONGEST_FLOAT32_SUM
    dtype = widest_float(table.device) if long_sums else working_type(table.dtype)
    rows = table.to(dtype).index_select(0, sources)
    rows = rows if factors is None else rows * factors[:, None]
    return rows.new_zeros((size, table.shape[1])).index_add(0, targets, rows).to(table.dtype)
