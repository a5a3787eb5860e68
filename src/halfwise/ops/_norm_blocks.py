"""A large norm's second derivative, one block at a time.

Whole, its float32 temporaries each come fresh from the system, and their page faults cost more
than the arithmetic. Blocks share no statistics, and their temporaries stay in the cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.kernels.normalise import ChannelNorm, RowNorm
from halfwise.ops._huge_pages import is_large
from halfwise.ops._norm_formulas import Formulas, Grads

_BLOCK_ELEMENTS = 1 << 19


def second_derivative(
    plan: RowNorm | ChannelNorm, saved: Sequence[Any], directions: Grads, wanted: Sequence[bool]
) -> Grads:
    """Return what `Formulas(plan, *saved).second` does."""
    grad, input, weight, mean, rstd = saved
    by_channel = isinstance(plan, ChannelNorm) and not plan.groups
    if (
        torch.is_grad_enabled()
        or not is_large(input)
        or not torch_tensors.is_ordinary(*(t for t in directions if t is not None))
        or (by_channel and not input.is_contiguous())
    ):
        return Formulas(plan, *saved).second(directions, wanted)

    shape, dim = input.shape, int(by_channel)
    along_x, along_w, along_b = directions
    if isinstance(plan, RowNorm):
        grad, input, along_x = (_viewed(t, -1, *plan.shape) for t in (grad, input, along_x))
    count = input.shape[dim]
    mean, rstd = (_viewed(t, count, -1) for t in (mean, rstd))
    step = max(1, _BLOCK_ELEMENTS * count // input.numel())
    by_g, by_x, by_w = None, None, []
    for start in range(0, count, step):
        part = slice(start, start + step)
        block = (slice(None), part) if by_channel else part
        w, p, q = (_cut(t, part) if by_channel else t for t in (weight, along_w, along_b))
        formulas = Formulas(plan, grad[block], input[block], w, _cut(mean, part), rstd[part])
        g, x, w = formulas.second((_cut(along_x, block), p, q), wanted)
        by_g, by_x = _stored(by_g, grad, block, g), _stored(by_x, input, block, x)
        by_w += [] if w is None else [w]
    total = None if not by_w else torch.cat(by_w) if by_channel else torch.stack(by_w).sum(0)
    return _viewed(by_g, *shape), _viewed(by_x, *shape), total


def _viewed(tensor: Tensor | None, *shape: int) -> Any:
    return None if tensor is None else tensor.reshape(shape)


def _cut(tensor: Tensor | None, where: Any) -> Any:
    return None if tensor is None else tensor[where]


def _stored(whole: Tensor | None, like: Tensor, where: Any, block: Tensor | None) -> Tensor | None:
    if block is not None:
        whole = torch.empty_like(like) if whole is None else whole
        whole[where] = block
    return whole
