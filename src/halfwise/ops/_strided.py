"""`as_strided`, whose gradient is a sum wherever the view shows one element in several places."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.ops._floats import HALVES, half_type, wants_gradient
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Op, provides
from halfwise.policy import Args, Kwargs

Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # The shape, the strides and the offset.


@provides("handler", "as_strided as_strided_copy")
def _as_strided_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        source = args[0] if args else kwargs.get("input")
        is_half = isinstance(source, Tensor) and source.dtype in HALVES and source.numel()
        if not (is_half and wants_gradient([source]) and half_type(source)):  # type: ignore[arg-type, list-item]
            return op.func(*args, **kwargs)
        assert source is not None
        before, options = _layout(source), {k: v for k, v in kwargs.items() if k != "input"}
        after = _layout(source.detach().as_strided(*args[1:], **options))
        if not _may_overlap(after):
            return op.func(*args, **kwargs)
        if torch_tensors.is_ordinary(source):
            # The result stays PyTorch's own view, so its base may still be changed in place.
            result = op.func(*args, **kwargs)
            result.grad_fn.register_hook(functools.partial(_gradient, before, after))
            return result
        # Traced code runs no hooks. It reads a copy instead, if that has all that the view shows.
        start = after[2] - before[2]
        if op.in_place or start < 0 or _end(after) > _end(before) or not _is_dense(before):
            return op.func(*args, **kwargs)
        flat = source.permute(_order(before)).reshape(-1).float()
        return flat[start:].as_strided(*after[:2]).to(source.dtype)

    return otherwise if general.settings.accumulate == "native" else handler


def _gradient(before: Layout, after: Layout, _: Any, grads: tuple[Tensor | None]) -> Any:
    """Take the stock derivative again, on a float32 tensor that is laid out as the input was."""
    (grad,), create_graph = grads, torch.is_grad_enabled()
    if grad is None:
        return None
    memory = torch.empty(max(_end(before), _end(after)), dtype=torch.float32, device=grad.device)
    with torch.enable_grad():
        twin = memory.as_strided(*before).detach().requires_grad_()
        view = twin.as_strided(*after)
    (total,) = torch.autograd.grad(view, twin, grad.float(), create_graph=create_graph)
    return (total.to(grad.dtype),)


def _layout(tensor: Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]


def _end(layout: Layout) -> int:
    shape, strides, offset = layout
    return offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def _order(layout: Layout) -> list[int]:
    """Return the dimensions, from the longest stride to the shortest."""
    return sorted(range(len(layout[0])), key=layout[1].__getitem__, reverse=True)


def _may_overlap(layout: Layout) -> bool:
    reach = 0
    for dim in reversed(_order(layout)):
        size, step = layout[0][dim], layout[1][dim]
        if size > 1 and step <= reach:
            return 0 not in layout[0]
        reach += (size - 1) * step
    return False


def _is_dense(layout: Layout) -> bool:
    return not _may_overlap(layout) and _end(layout) - layout[2] == math.prod(layout[0])
