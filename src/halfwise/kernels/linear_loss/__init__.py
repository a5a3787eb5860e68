"""An output layer, its loss and their gradients, with the logits of only a few rows in memory.

The logits are `scale * (input @ weight.T + bias)`, or `cap * tanh` of that if `cap` is not zero.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_tensors
from halfwise.kernels._blocks import blocks
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels._memory import empty
from halfwise.kernels._tensors import readable, working_type
from halfwise.kernels.cross_entropy import (
    cross_entropy_backward,
    cross_entropy_backward_into,
    cross_entropy_forward,
)
from halfwise.kernels.product import wide_product

Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def chunk_rows(classes: int, is_cpu: bool) -> int:
    """Return how many rows' logits are held at once. With fewer, the products would slow down."""
    logits, least = (1 << 24, 256) if is_cpu else (5 << 23, 512)
    return max(least, logits // classes // 64 * 64)


def _unwritten(input: Tensor, weight: Tensor, wants: list[bool], *_: Any) -> Results:
    shapes = input.shape[:1], input.shape, weight.shape, weight.shape[:1]
    wanted = (shape if want else (0,) for shape, want in zip(shapes, wants, strict=True))
    dtype = working_type(input.dtype)
    results: Any = tuple(_new(input, shape, dtype) for shape in (input.shape[:1], *wanted))
    return results


@graph_op(_unwritten)
def linear_loss(
    input: Tensor,
    weight: Tensor,
    wants: list[bool],
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    scale: float,
    cap: float,
    grad_losses: Tensor | None,
    grad_entropy: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return each row's loss and entropy, then the gradients of the input, weight and bias.

    `wants` says which of the last four to compute. All are float32, or float64 from float64.
    """
    with torch.no_grad(), torch_dispatch.without_autocast():
        results = losses, entropy, grad_input, grad_weight, grad_bias = _unwritten(
            input, weight, wants
        )
        for result in losses, entropy, grad_input, grad_bias:
            result.zero_()
        chunks = list(_chunks(target, ignore_index, chunk_rows(len(weight), input.is_cpu)))
        if not chunks:
            grad_weight.zero_()
            return results
        has_gradient, most = any(wants[1:]), len(target[chunks[0]])
        all_logits = _rows(input, most, len(weight), losses.dtype)
        all_slopes = _rows(input, most * has_gradient, len(weight), input.dtype)
        factor: Any = scale * (cap or 1.0)
        if has_gradient and input.dtype == torch.float16:
            assert grad_losses is not None
            lift = _lift(grad_losses, grad_entropy, class_weight)
            factor, grad_losses = factor / lift, grad_losses * lift
            grad_entropy = None if grad_entropy is None else grad_entropy * lift

        for at in chunks:
            rows, labels = input[at], target[at]
            logits, slopes = all_logits[: len(rows)], all_slopes[: len(rows)]
            wide_product(rows, weight.t(), logits)
            found, spread = [], []
            grads = [None if grad is None else grad[at] for grad in (grad_losses, grad_entropy)]
            for block in blocks(logits):  # Each stays in the cache through all of its passes.
                loss, its_entropy = _of_block(
                    _finished(logits[block], bias, scale, cap),
                    (labels[block], class_weight, ignore_index, smoothing),
                    cap,
                    wants[0],
                    slopes[block] if has_gradient else None,
                    *(None if grad is None else grad[block] for grad in grads),
                )
                found.append(loss)
                spread.append(its_entropy)
                if wants[3]:
                    grad_bias += slopes[block].sum(0, dtype=grad_bias.dtype)
            losses[at] = torch.cat(found)
            if wants[0]:
                entropy[at] = torch.cat(spread)
            if wants[1]:
                part = grad_input.new_empty(rows.shape)
                grad_input[at] = wide_product(slopes, weight, part, may_round=True)
            if wants[2]:
                wide_product(slopes.t(), rows, grad_weight, at is not chunks[0], may_round=True)
        if isinstance(factor, Tensor) or factor != 1:
            for grad in results[2:]:
                grad.mul_(factor)
        return results


def _finished(logits: Tensor, bias: Tensor | None, scale: float, cap: float) -> Tensor:
    if bias is not None:
        logits += bias
    if scale != 1:
        logits *= scale
    return logits.tanh_().mul_(cap) if cap else logits


def _of_block(
    logits: Tensor,
    problem: tuple[Tensor, Tensor | None, int, float],
    cap: float,
    wants_entropy: bool,
    slopes: Tensor | None,
    grad_losses: Tensor | None,
    grad_entropy: Tensor | None,
) -> tuple[Tensor, Any]:
    """Return some rows' losses and entropies, and write their logits' gradient to `slopes`."""
    losses, stats = cross_entropy_forward(logits, *problem)
    entropy = None
    if wants_entropy or grad_entropy is not None:
        # A word that the bias rules out has a chance of zero, which must not meet an infinity.
        logs = (logits - stats[:, :1]).sub_(stats[:, 1:2].log()).clamp_(min=-1e4)
        chances = logs.exp()
        entropy = -torch.linalg.vecdot(chances, logs)
    if slopes is None or grad_losses is None:
        return losses, entropy
    if not cap and grad_entropy is None:
        cross_entropy_backward_into(slopes, grad_losses, logits, stats, *problem)
        return losses, entropy
    grad = cross_entropy_backward(grad_losses, logits, stats, *problem)
    if grad_entropy is not None and entropy is not None:
        grad -= logs.add_(entropy[:, None]).mul_(chances).mul_(grad_entropy[:, None])
    if cap:
        grad *= logits.div_(cap).square_().neg_().add_(1)
    slopes.copy_(grad)
    return losses, entropy


def _lift(grad_losses: Tensor, grad_entropy: Tensor | None, class_weight: Tensor | None) -> Tensor:
    """Return the factor that takes the logits' gradient to the top of float16's range."""
    bound = grad_losses.abs().amax() * (1 if class_weight is None else class_weight.abs().amax())
    if grad_entropy is not None:  # Entropy's slope is below the logarithm of the classes.
        bound = bound + 32 * grad_entropy.abs().amax()
    return 2.0**15 / bound.clamp(min=1e-30)


def _chunks(target: Tensor, ignore_index: int, most: int) -> Iterator[slice | Tensor]:
    """Yield the rows that count, in nearly equal parts, of which the first is the largest."""
    count, live = len(target), None
    # On a GPU this waits once, which costs less than the ignored rows would.
    can_wait = target.is_cuda and torch_tensors.is_ordinary(target)
    if readable(target) or (can_wait and not torch.cuda.is_current_stream_capturing()):
        counted = (target != ignore_index).nonzero()[:, 0]
        count, live = len(counted), counted if len(counted) < count else None
    step = math.ceil(count / math.ceil(count / most) / 16) * 16 if count else 1
    for start in range(0, count, step):
        yield slice(start, start + step) if live is None else live[start : start + step]


def _rows(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Return a matrix whose rows are aligned, and do not evict each other from the cache."""
    return _new(like, (rows, (-(-columns // 32) | 1) * 32), dtype)[:, :columns]


def _new(like: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    return empty(shape, dtype) if readable(like) else like.new_empty(shape, dtype=dtype)
