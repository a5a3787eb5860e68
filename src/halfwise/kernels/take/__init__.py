"""Sums of slices by index: the gradient of `take` and `embedding`, `index_add`, and bags."""

import math
from typing import Any

import torch
from torch import Tensor

from halfwise._core import type_name
from halfwise.kernels import _triton
from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels._memory import empty
from halfwise.kernels._observe import observed
from halfwise.kernels._tensors import TYPE_CODES, address_or_null, addressable, working_type
from halfwise.kernels.take import reference
from halfwise.kernels.take.index import MODES, check_index


def _fake_sums(grad: Tensor, _: Tensor, size: int, dim: int, **options: Any) -> Tensor:
    shape = [*grad.shape]
    shape[dim] = size
    return grad.new_empty(shape)


@graph_op(_fake_sums, takes_any_strides=True)
def take_backward(
    grad: Tensor,
    index: Tensor,
    size: int,
    dim: int,
    *,
    mode: str = "raise",
    padding_idx: int | None = None,
) -> Tensor:
    """Sum the slices of `grad` along `dim` by index, in float32, and round once.

    The result has `size` slices. Slice `padding_idx` is zero.
    """
    check_index(index, size, mode)
    if not grad.is_floating_point():
        raise TypeError(f"grad must be floating point, not {type_name(grad.dtype)}")
    if not -grad.ndim <= dim < grad.ndim:
        raise IndexError(f"dim {dim} is out of range for a gradient of shape {tuple(grad.shape)}")
    dim %= grad.ndim
    count = grad.shape[dim]
    if index.shape != (count,):
        raise ValueError(f"index must have shape ({count},), not {tuple(index.shape)}")
    if padding_idx is not None:
        if not -size <= padding_idx < size:
            raise IndexError(f"padding_idx {padding_idx} is out of range for size {size}")
        padding_idx %= size

    grad = grad.detach()
    problem = grad, index, size, dim, mode, padding_idx
    gpu = grad.dtype in TYPE_CODES and _triton.kernels_for(__name__, grad, index)
    if gpu and (result := gpu.take_backward(*problem)) is not None:
        return result
    result = _native(*problem)
    return reference.take_backward(*problem) if result is None else result


@observed
def add_slices(base: Tensor, source: Tensor, index: Tensor, dim: int, alpha: float) -> Tensor:
    """Return `base` plus `alpha` times the sums of `source` by index, rounded once."""
    check_index(index, base.shape[dim], "raise")
    dim %= base.ndim
    shape = (*base.shape[:dim], index.numel(), *base.shape[dim + 1 :])
    if source.shape != shape or index.ndim != 1:
        raise ValueError(f"source must have shape {shape}, with a flat index, not {source.shape}")
    base, source = base.detach(), source.detach()
    problem = index, base.shape[dim], dim, "raise", None
    if source.dtype == base.dtype:
        result = _native(source, *problem, base.contiguous(), alpha)
        if result is not None:
            return result
    sums = take_backward(source.to(working_type(base.dtype)), *problem[:3])
    return sums.mul_(alpha).add_(base).to(base.dtype)


@graph_op(lambda table, *rest: table.new_empty((rest[-1], table.shape[1])), takes_any_strides=True)
def route_rows(
    table: Tensor, sources: Tensor, targets: Tensor, factors: Tensor | None, size: int
) -> Tensor:
    """Return `size` rows, to which each `table[sources[i]] * factors[i]` is added at `targets[i]`.

    The sums are in float32, and rounded once.
    """
    if not table.is_floating_point():
        raise TypeError(f"table must be floating point, not {type_name(table.dtype)}")
    lists = (sources, targets) if factors is None else (sources, targets, factors)
    if table.dim() != 2 or any(each.shape != (sources.numel(),) for each in lists):
        raise ValueError("table must be a matrix, and the other tensors flat and of one length")
    check_index(sources, len(table), "raise")
    check_index(targets, size, "raise")
    problem = table.detach(), targets, size, 0, "raise", None
    result = _native(*problem, sources=sources, factors=factors)
    if result is None:
        return reference.route_rows(table.detach(), sources, targets, factors, size)
    return result


def _native(
    grad: Tensor,
    index: Tensor,
    size: int,
    dim: int,
    mode: str,
    padding_idx: int | None,
    base: Tensor | None = None,
    alpha: float = 1.0,
    sources: Tensor | None = None,
    factors: Tensor | None = None,
) -> Tensor | None:
    inputs = [tensor for tensor in (grad, index, base, sources, factors) if tensor is not None]
    if grad.dtype not in TYPE_CODES or not (kernels := kernels_for(*inputs)):
        return None
    before, count, after = grad.shape[:dim], grad.shape[dim], grad.shape[dim + 1 :]
    outer, inner = math.prod(before), math.prod(after)
    out = empty((*before, size, *after), grad.dtype)
    if not addressable(out):  # Under a fake tensor mode it is not.
        return None
    slices = grad.reshape(outer, count, inner)
    if inner > 1 and slices.stride(2) != 1:
        slices = slices.contiguous()
    index = index.long().contiguous()
    sources = None if sources is None else sources.long().contiguous()
    factors = None if factors is None else factors.float().contiguous()
    problem = (
        *(TYPE_CODES[grad.dtype], slices.data_ptr(), *slices.stride()[:2]),
        *(index.data_ptr(), len(index), MODES.index(mode)),
        -1 if padding_idx is None else padding_idx,
        *(out.data_ptr(), outer, size, inner),
        *(address_or_null(base), alpha),
        *(address_or_null(sources), count, address_or_null(factors)),
    )
    kernels.take_backward(problem, torch.get_num_threads())
    return out
