"""The calls whose CUDA kernels read half and sum in float32, so that they need no float32 copy.

The op table names the ops. Each function here says which calls qualify, from PyTorch's source.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_distributed, torch_tensors
from halfwise.ops._floats import as_numbers, wants_gradient
from halfwise.ops._op import Floats, Op, provides
from halfwise.ops._rerun import needs_rerun, rerun_gradients
from halfwise.policy import Args, Kwargs

# Up to this many indices, Embedding.cu adds rows into the half gradient. Beyond, it sorts them.
_MOST_UNSORTED = 3072
# From here on our own kernel is worth its launches: it does not slow down on a popular row.
_LEAST_FOR_OUR_SORT = 1 << 18
_FLOAT32: dict[str, Any] = {"dtype": torch.float32}
# These take a vector's norm over any number of dimensions.
_ANY_RANK = (torch.linalg.vector_norm, torch.norm, Tensor.norm)


@provides("suits_cuda", "embedding")
def _is_sorted(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> bool:
    """`max_norm` rounds its factor to half, and a shard has fewer indices than it says."""
    index = next(
        t for t in (*args, *kwargs.values()) if isinstance(t, Tensor) and t is not floats[0]
    )
    is_plain = op.argument(args, kwargs, "max_norm") is None and not torch_distributed.is_sharded(
        index
    )
    return is_plain and _MOST_UNSORTED < index.numel() < _LEAST_FOR_OUR_SORT


@provides("suits_cuda", F.embedding_bag)
def _is_plain_bag(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> bool:
    """The dense gradient of sums and means is the sorted kernel's. The others round on the way."""
    if op.argument(args, kwargs, "max_norm") is not None:
        return False
    factors = op.argument(args, kwargs, "per_sample_weights")
    is_sorted = op.argument(args, kwargs, "mode") != "max" and not op.argument(
        args, kwargs, "sparse"
    )
    is_sorted = is_sorted and (factors is None or not factors.requires_grad)
    return is_sorted or not wants_gradient(floats)


@provides("suits_cuda", F.interpolate)
def _is_nearest(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> bool:
    """The other modes' gradients are atomic additions in half."""
    return op.argument(args, kwargs, "mode") in ("nearest", "nearest-exact")


@provides("rule_for", F.interpolate)
def _nearest_follows(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> str | None:
    """It only repeats values, so a float32 result would hold no more digits."""
    return "follow" if floats[0].is_cuda and _is_nearest(op, args, kwargs, floats) else None


@provides("suits_cuda", F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)
def _is_global(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> bool:
    """ATen takes a mean for a result of one pixel. The pooling kernels themselves sum in half."""
    size = args[1] if len(args) > 1 else kwargs.get("output_size")
    return all(
        type(n) is int and n == 1 for n in (size if isinstance(size, list | tuple) else [size])
    )


@provides("cuda_reduction", "sum")
def _in_float32(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return op.func(*args, **kwargs | _FLOAT32)


@provides("cuda_reduction", torch.mean, Tensor.mean)
def _mean(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """The stock gradient is divided at its full size, in float32. That of a sum is only a view."""
    if not (wants_gradient([args[0]]) and args[0].numel()):
        return _in_float32(op, args, kwargs)
    total = torch.sum(*args, **kwargs | _FLOAT32)
    return total / (args[0].numel() // total.numel())


@provides("cuda_reduction", *_ANY_RANK, torch.linalg.norm)
def _vector_norm(op: Op, args: Args, kwargs: Kwargs) -> Any:
    input, find = args[0], functools.partial(op.argument, args, kwargs)
    order = find("p" if op.func in (torch.norm, Tensor.norm) else "ord")
    dim, keepdim = find("dim"), bool(find("keepdim"))
    rank = len(as_numbers(dim))
    if order is None or (order == "fro" and op.func in (torch.norm, Tensor.norm)):
        order = 2 if rank <= 2 else None
    elif op.func not in _ANY_RANK and (rank or input.ndim) != 1:
        return NotImplemented  # It is a matrix norm.
    if type(order) not in (int, float):
        return NotImplemented
    if not wants_gradient([input]):
        return torch.linalg.vector_norm(input, order, dim, keepdim, dtype=torch.float32)
    is_served = input.ndim and torch_tensors.is_ordinary(input)
    return _Norm.apply(input, order, dim, keepdim) if is_served else NotImplemented


class _Norm(torch.autograd.Function):
    """The stock derivative of a half input's float32 norm takes some of its steps in half."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, order: float, dim: Any, keepdim: bool) -> Tensor:
        result = torch.linalg.vector_norm(input, order, dim, keepdim, dtype=torch.float32)
        ctx.options = order, dim, keepdim
        ctx.save_for_backward(input, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, result), (order, dim, _) = ctx.saved_tensors, ctx.options
        if order != 2 or needs_rerun(grad):

            def norm(wide: Tensor) -> Tensor:
                return torch.linalg.vector_norm(wide, *ctx.options)

            return tuple(rerun_gradients(norm, [input], ctx.needs_input_grad, [grad]))
        dims = {each % input.ndim for each in as_numbers(dim)} or range(input.ndim)
        shape = [1 if each in dims else size for each, size in enumerate(input.shape)]
        factor = (grad / result).masked_fill_(result == 0, 0).reshape(shape)
        return torch.mul(input, factor, out=torch.empty_like(input)), None, None, None
