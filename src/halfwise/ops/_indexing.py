"""PyTorch's indexing ops on the embedding kernel. Each may return `NotImplemented`."""

import itertools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.kernels.take import add_slices
from halfwise.kernels.take.index import resolve_index
from halfwise.ops._gather import select
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Floats, Op, implements, provides
from halfwise.policy import Args, Kind, Kwargs

_INDEX_TYPES = (torch.int32, torch.int64)
_BASIC = frozenset({int, slice, type(None), type(...)})


@implements(torch.index_select, Tensor.index_select)
def index_select(input: Tensor, dim: Any, index: Tensor) -> Any:
    """`torch.index_select`."""
    if not _is_plain(input, dim, index):
        return NotImplemented
    return select(input, index.reshape(-1), dim % input.dim())


@implements(Tensor.__getitem__)
def getitem(input: Tensor, key: Any) -> Any:
    """`input[key]`, where the integer tensors in `key` stand side by side."""
    parts = [_as_tensor(part) for part in (key if isinstance(key, tuple) else (key,))]
    places = [place for place, part in enumerate(parts) if isinstance(part, Tensor)]
    indices = [parts[place] for place in places]
    if not (
        places
        and places[-1] - places[0] == len(places) - 1
        and all(index.dtype in _INDEX_TYPES and index.dim() and index.numel() for index in indices)
        and all(index.is_cpu or index.device == input.device for index in indices)
        and all(isinstance(part, Tensor) or _is_basic(part) for part in parts)
        and torch_tensors.is_ordinary(input, *indices)
        and input.numel()
    ):
        return NotImplemented
    before, after = parts[: places[0]], parts[places[-1] + 1 :]
    view = input[(*before, *[slice(None)] * len(indices), *after)]
    if any(part is ... for part in before):
        dim = view.dim() - len(indices) - sum(type(part) is not int for part in after)
    else:
        dim = sum(type(part) is not int for part in before)
    sizes = view.shape[dim : dim + len(indices)]
    if not view.numel() or not _can_broadcast(indices):
        return NotImplemented
    flat = resolve_index(indices[0], sizes[0], "raise")
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        if not index.is_cpu:
            return NotImplemented  # A bad index there cannot be seen, and would spill into a row.
        flat = flat.long() * size + resolve_index(index, size, "raise").to(flat.device)
    return select(view.flatten(dim, dim + len(indices) - 1), flat.to(input.device), dim)


@implements(torch.index_add, Tensor.index_add)
def index_add(input: Tensor, dim: Any, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    """`torch.index_add`."""
    if not _can_add(input, dim, index, source, alpha):
        return NotImplemented
    return _Add.apply(input, source, index, dim % input.dim(), alpha)


@implements(Tensor.index_add_)
def index_add_(input: Tensor, dim: Any, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    """`Tensor.index_add_`. A few additions to a large tensor touch only their own slices."""
    if not _can_add(input, dim, index, source, alpha):
        return NotImplemented
    dim %= input.dim()
    if 4 * len(index) > input.shape[dim]:
        return input.copy_(_Add.apply(input, source, index, dim, alpha))
    rows, places = index.long().unique(return_inverse=True)
    totals = _Add.apply(input.index_select(dim, rows), source, places, dim, alpha)
    return input.index_copy_(dim, rows, totals)


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, source: Tensor, index: Tensor, dim: int, alpha: float
    ) -> Tensor:
        ctx.save_for_backward(index)
        ctx.dim, ctx.alpha, ctx.source_type = dim, alpha, source.dtype
        return add_slices(input, source, index, dim, alpha)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slices = None
        if ctx.needs_input_grad[1]:
            (index,) = ctx.saved_tensors
            slices = select(grad, index, ctx.dim).to(ctx.source_type)
            slices = slices if ctx.alpha == 1 else slices * ctx.alpha
        return grad, slices, None, None, None


def _can_add(input: Tensor, dim: Any, index: Tensor, source: Tensor, alpha: Any) -> bool:
    if not (_is_plain(input, dim, index) and torch_tensors.is_ordinary(source)):
        return False
    shape = list(input.shape)
    shape[dim] = index.numel()
    return (
        all(tensor.is_cpu for tensor in (input, index, source))  # Looking would wait for a GPU.
        and isinstance(alpha, int | float)
        and source.is_floating_point()
        and list(source.shape) == shape
        and index.dim() == 1
        and source.numel() > 0
        and bool(index.min() >= 0)  # The kernel would count from the end, but stock refuses.
    )


def _is_plain(input: Tensor, dim: Any, index: Tensor) -> bool:
    return (
        torch_tensors.is_ordinary(input, index)
        and isinstance(dim, int)
        and -input.dim() <= dim < input.dim()
        and index.dtype in _INDEX_TYPES
        and index.dim() <= 1
    )


def _as_tensor(part: Any) -> Any:
    is_numbers = isinstance(part, list) and part and all(type(item) is int for item in part)
    if is_numbers or (isinstance(part, np.ndarray) and part.dtype.kind == "i"):
        return torch.from_numpy(np.array(part, dtype=np.int64))
    return part


def _is_basic(part: Any) -> bool:
    return type(part) in _BASIC


def _can_broadcast(indices: list[Tensor]) -> bool:
    columns = itertools.zip_longest(*(index.shape[::-1] for index in indices), fillvalue=1)
    return all(len({*sizes} - {1}) <= 1 for sizes in columns)


@implements(Tensor.unfold)
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Any:
    """`Tensor.unfold`. It stays a view, so overlapping windows cost no memory."""
    if step >= size:
        return input.unfold(dimension, size, step)
    if not torch_tensors.is_ordinary(input):
        return NotImplemented
    return _Windows.apply(input, dimension, size, step)


class _Windows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *windows: int) -> Tensor:
        ctx.shape, ctx.windows = input.shape, windows
        return input.unfold(*windows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = torch.ops.aten.unfold_backward(grad.float(), ctx.shape, *ctx.windows)
        return total.to(grad.dtype), None, None, None


@provides("handler", "getitem")
def _getitem_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """An index of numbers and slices gives a view, which takes no rule."""

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        for part in args[1] if isinstance(args[1], tuple) else args[1:2]:
            if type(part) not in _BASIC and (
                isinstance(part, list | tuple | range) or getattr(part, "ndim", False)
            ):
                return otherwise(args, kwargs, context)
        return op.func(*args, **kwargs)

    return handler


# A gradient is a sum only if an element may reach the result more than once.


@provides("kind_for", "getitem")
def _getitem_kind(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    def is_unique(part: Any) -> bool:
        if isinstance(part, Tensor):
            return part.dtype == torch.bool or not part.dim()
        return part is None or part is ... or isinstance(part, int | slice)

    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    return Kind.STOCK if all(map(is_unique, parts)) else Kind.SUM


@provides("kind_for", "gather take_along_dim")
def _gather_kind(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    source, dim = args[0] if args else kwargs.get("input"), op.argument(args, kwargs, "dim")
    index = op.argument(args, kwargs, "index" if op.name == "gather" else "indices")
    if isinstance(source, Tensor) and isinstance(index, Tensor) and isinstance(dim, int):
        is_one = -index.dim() <= dim < index.dim() and index.shape[dim] == 1
        if is_one and all(map(operator.le, index.shape, source.shape)):
            return Kind.STOCK
    return Kind.SUM


@provides("kind_for", "pad")
def _pad_kind(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    return Kind.STOCK if op.argument(args, kwargs, "mode") == "constant" else Kind.SUM


@provides("kind_for", "index_put put scatter")
def _put_kind(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    sums = op.argument(args, kwargs, "accumulate") or kwargs.get("reduce")
    return Kind.SUM if sums else Kind.MOVE


@provides("is_sparse", "gather")
def _is_sparse(op: Op, args: Args, kwargs: Kwargs) -> bool:
    return bool(op.argument(args, kwargs, "sparse_grad"))
