"""Cross-entropy, a block of rows at a time."""

import torch
from torch import Tensor

from halfwise.kernels._blocks import blocks
from halfwise.kernels._tensors import readable, working_type


@torch.no_grad()
def forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    rows, classes = logits.shape
    dtype = working_type(logits.dtype)
    ignored, column = _targets(target, classes, ignore_index)
    if classes == 0:
        return logits.new_zeros(rows, dtype=dtype), logits.new_zeros((rows, 3), dtype=dtype)
    weight = _weights(weight, logits)
    losses, stats = [], []
    for block in blocks(logits):
        at = column[block]
        peak = logits[block].amax(1, keepdim=True).to(dtype)
        shifted = logits[block] - peak
        own = shifted.gather(1, at)
        others = shifted.exp().scatter(1, at, 0.0).sum(1, keepdim=True)
        log_total = (others + own.expm1()).log1p()
        loss = (log_total - own) * weight[at]
        if smoothing:
            spread = ((log_total - shifted) * weight).sum(1, keepdim=True)
            loss = (1 - smoothing) * loss + smoothing / classes * spread
        losses.append(loss[:, 0])
        stats.append(torch.cat([peak, others + own.exp(), others], 1))
    return torch.cat(losses).masked_fill(ignored, 0.0), torch.cat(stats)


@torch.no_grad()
def backward(
    grad_losses: Tensor,
    stats: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    classes = logits.shape[1]
    ignored, column = _targets(target, classes, ignore_index)
    if classes == 0:
        return logits.new_empty(logits.shape)
    weight = _weights(weight, logits)
    soft = weight * (smoothing / classes)
    soft_total = soft.sum()
    out = None
    for block in blocks(logits):
        at = column[block]
        peak, total, others = stats[block].to(weight.dtype).split(1, 1)
        hard = weight[at] * (1 - smoothing)
        chance = (logits[block] - peak).exp_() / total
        own = chance.gather(1, at) * soft_total - soft[at] - hard * (others / total)
        grad = (chance * (hard + soft_total) - soft).scatter(1, at, own) * grad_losses[block, None]
        if out is None:  # Made from `grad`, which under vmap is batched if any input is.
            out = grad.new_empty(logits.shape, dtype=logits.dtype)
        out[block] = grad.masked_fill_(ignored[block, None], 0.0)
    assert out is not None
    return out


def _targets(target: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return which rows are ignored, and the targets as a column with those rows' set to 0."""
    ignored = target == ignore_index
    if readable(target):  # Elsewhere, gather reports the error.
        bad = target[((target < 0) | (target >= classes)) & ~ignored]
        if bad.numel():
            raise IndexError(f"target {int(bad[0])} is out of range for {classes} classes")
    return ignored, target.masked_fill(ignored, 0)[:, None]


def _weights(weight: Tensor | None, logits: Tensor) -> Tensor:
    dtype = working_type(logits.dtype)
    return logits.new_ones(logits.shape[1], dtype=dtype) if weight is None else weight.to(dtype)
