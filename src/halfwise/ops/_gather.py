"""Ops that read slices by index. Their gradient is a sum, which the stock half kernels stall on."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from halfwise._compat import torch_tensors
from halfwise.kernels.take import take_backward
from halfwise.kernels.take.index import resolve_index
from halfwise.ops._floats import wants_gradient
from halfwise.ops._huge_pages import handed_gradient, is_large, offer_to_add
from halfwise.ops._op import Floats, Op, implements, provides
from halfwise.policy import Args, Kwargs

_LARGE_TABLE = 1 << 18


def as_index(index: Any, device: torch.device, name: str = "index") -> Tensor:
    """Return integer indices, from integers or from floats that are whole numbers."""
    index = torch.as_tensor(index, device=device).detach()
    if index.dtype == torch.bool or index.is_complex():
        raise TypeError(f"{name} must hold integers, not {index.dtype}.")
    if index.is_floating_point():
        is_whole = (index == index.round()) & (index.float().abs() < 2.0**63)
        if not index.is_meta and not is_whole.all():
            raise ValueError(f"{name} must hold whole numbers, not {index[~is_whole][0].item()}.")
    return index if index.dtype == torch.int32 else index.long()


def take(input: Tensor, index: Tensor, dim: int, mode: str) -> Tensor:
    """Return the slices of `input` along `dim` that `index` names; `dim` is not negative."""
    if has_torch_function((input, index)):
        return handle_torch_function(take, (input, index), input, index, dim, mode)
    return _select_stock(input, resolve_index(index, input.shape[dim], mode), dim)


@implements(take)
def take_half(input: Tensor, index: Tensor, dim: int, mode: str) -> Tensor:
    """`take`, with a gradient that sums in float32."""
    return select(input, resolve_index(index, input.shape[dim], mode), dim)


@implements(F.embedding)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """`F.embedding` of a half table, or `NotImplemented`."""
    if sparse:  # Its repeated rows are summed later, by the optimizer.
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return F.embedding(input, weight, *options)
    if scale_grad_by_freq or not (
        torch_tensors.is_ordinary(input, weight)
        or (max_norm is None and torch_tensors.is_compiled(input, weight))
    ):
        return NotImplemented
    result = _Embedding.apply(weight, input, padding_idx, max_norm, norm_type)
    if result.grad_fn and weight.dtype == torch.float32 and is_large(weight):
        offer_to_add(result.grad_fn)
    return result


def select(input: Tensor, index: Tensor, dim: int) -> Tensor:
    """`index_select` with an index of any shape, and a gradient that sums in float32."""
    if torch_tensors.is_ordinary(input, index) or torch_tensors.is_compiled(input, index):
        return _Select.apply(input, index, dim)
    return _select_stock(input.float(), index, dim).to(input.dtype)


def _select_stock(input: Tensor, index: Tensor, dim: int) -> Tensor:
    """`index_select` with an index of any shape."""
    shape = (*input.shape[:dim], *index.shape, *input.shape[dim + 1 :])
    return input.index_select(dim, index.reshape(-1)).view(shape)


class _Select(torch.autograd.Function):
    """Select slices by indices that are in range. Its derivative is `_Sum`, and the reverse."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, index: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape, ctx.dim, ctx.padding_idx = input.shape, dim, None
        # A view made in here could not be changed in place by the caller.
        return _select_stock(input, index, dim).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index,) = ctx.saved_tensors
        shape, dim = ctx.shape, ctx.dim
        grad = grad.reshape(*shape[:dim], index.numel(), *shape[dim + 1 :])
        total = _sum(grad, index.reshape(-1), shape[dim], dim, ctx.padding_idx)
        return total, *[None] * (len(ctx.needs_input_grad) - 1)


class _Embedding(_Select):
    """`_Select` with the stock forward, for its checks and its renormalising."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        weight: Tensor,
        index: Tensor,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
    ) -> Tensor:
        output = F.embedding(index, weight, padding_idx, max_norm, norm_type)
        ctx.save_for_backward(index)
        ctx.shape, ctx.dim = weight.shape, 0
        ctx.handed = None, None
        ctx.padding_idx = padding_idx and padding_idx % len(weight)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if (total := handed_gradient(ctx)) is None:
            return _Select.backward(ctx, grad)
        (index,) = ctx.saved_tensors
        rows, sums = index.reshape(-1).long(), grad.reshape(-1, ctx.shape[1])
        if not torch_tensors.is_compiled(grad):  # A graph cannot tell how many rows differ.
            rows, places = rows.unique(return_inverse=True)
            sums = _sum(sums, places, len(rows), 0, None)
        total.index_add_(0, rows, _without_padding(sums, rows, 0, ctx.padding_idx))
        return total, None, None, None, None


def _sum(slices: Tensor, index: Tensor, size: int, dim: int, padding_idx: int | None) -> Tensor:
    if torch_tensors.is_ordinary(slices) or torch_tensors.is_compiled(slices):
        return _Sum.apply(slices, index, size, dim, padding_idx)
    shape = (*slices.shape[:dim], size, *slices.shape[dim + 1 :])
    wide = _without_padding(slices, index, dim, padding_idx).float()
    return wide.new_zeros(shape).index_add(dim, index, wide).to(slices.dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, slices: Tensor, index: Tensor, size: int, dim: int, padding_idx: int | None
    ) -> Tensor:
        ctx.save_for_backward(index)
        ctx.dim, ctx.padding_idx = dim, padding_idx
        return take_backward(slices, index, size, dim, padding_idx=padding_idx)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index,) = ctx.saved_tensors
        slices = select(grad, index, ctx.dim)
        return _without_padding(slices, index, ctx.dim, ctx.padding_idx), None, None, None, None


def _without_padding(slices: Tensor, index: Tensor, dim: int, padding_idx: int | None) -> Tensor:
    if padding_idx is None:
        return slices
    return slices.masked_fill((index == padding_idx).view(-1, *[1] * (slices.dim() - dim - 1)), 0)


def for_large_tables(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return a lookup's kernel for float32: it writes a large table's gradient faster."""

    def lookup(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        gains = weight.is_cpu and torch_tensors.likely_size(weight) >= _LARGE_TABLE
        gains = gains and wants_gradient([weight])
        return kernel(input, weight, *args, **kwargs) if gains else NotImplemented

    return lookup


provides("wide_kernel", F.embedding)(for_large_tables(embedding))


@provides("written", "embedding embedding_bag")
def _renormalised(op: Op, args: Args, kwargs: Kwargs) -> list[Any]:
    has_limit = op.argument(args, kwargs, "max_norm") is not None
    return [op.argument(args, kwargs, "weight")] if has_limit else []


@provides("kept_wide", "embedding")
def _kept_wide(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Floats:
    return floats if kwargs.get("max_norm") is not None else []


@provides("is_sparse", "embedding embedding_bag")
def _is_sparse(op: Op, args: Args, kwargs: Kwargs) -> bool:
    return bool(op.argument(args, kwargs, "sparse"))
