"""Attention in PyTorch ops. Autograd can differentiate `forward` any number of times."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Attention(NamedTuple):
    scale: float
    keep_scale: float  # what dropout multiplies the weights that it keeps by
    causal: bool


def forward(
    plan: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
) -> Tensor:
    weights = _dropped(plan, _weights(plan, query, key, mask), keep)
    return (weights @ _for_each_head(value, query)).to(query.dtype)


def backward(
    plan: Attention,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    weights, grad = _weights(plan, query, key, mask), grad.float()
    weight_grads = _dropped(plan, grad @ _for_each_head(value, query).mT, keep)
    mean = (weights * weight_grads).sum(-1, keepdim=True)
    score_grads = weights * (weight_grads - mean) * plan.scale

    def shared(grads: Tensor) -> Tensor:
        return grads.unflatten(1, (key.shape[1], -1)).sum(2).to(key.dtype)

    return (
        (score_grads @ _for_each_head(key, query)).to(query.dtype),
        shared(score_grads.mT @ query.float()),
        shared(_dropped(plan, weights, keep).mT @ grad),
    )


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _weights(plan: Attention, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    scores = query.float() @ _for_each_head(key, query).mT * plan.scale
    if plan.causal:
        future = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if mask is None:
        return scores.softmax(-1)
    scores = scores + mask
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


def _dropped(plan: Attention, values: Tensor, keep: Tensor | None) -> Tensor:
    return values if keep is None else values * keep * plan.keep_scale
