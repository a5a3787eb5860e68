"""The update of Adam, AdamW and SGD on our own kernels, with `torch.optim`'s state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from halfwise import _torch, kernels
from halfwise._torch_distributed import is_running, local
from halfwise.runtime._copies import keep, kept_copy

_WEIGHT_TYPES = (torch.float32, torch.bfloat16)
_STOCK_ONLY = ("amsgrad", "dampening", "differentiable", "capturable")


def can_fuse(optimizer: optim.Optimizer, weights: Sequence[Tensor]) -> bool:
    """Tell whether the kernels do exactly what this optimizer would do with these weights."""
    tensors = [*weights, *(weight.grad for weight in weights)]
    return (
        type(optimizer) in (optim.Adam, optim.AdamW, optim.SGD)  # A subclass has its own ideas.
        and not any(group.get(key) for group in optimizer.param_groups for key in _STOCK_ONLY)
        and all(weight.dtype in _WEIGHT_TYPES for weight in weights)
        and _torch.is_ordinary(*(map(local, tensors) if is_running() else tensors))
    )


def fused_step(optimizer: optim.Optimizer, gate: kernels.Gate, has_copies: bool) -> None:
    """Clip, update and write any kept half copies, in one pass over each parameter group."""
    is_sgd = isinstance(optimizer, optim.SGD)
    first = 0
    for group in optimizer.param_groups:
        if is_sgd:
            keys: tuple[str, ...] = ("momentum_buffer",) if group["momentum"] else ()
        else:
            keys = ("exp_avg", "exp_avg_sq")
        slots = [
            _slot(
                optimizer,
                weight,
                kept_copy(weight) if has_copies else None,
                keys,
                not is_sgd,
                stream,
            )
            for stream, weight in enumerate(group["params"], first)
            if weight.grad is not None
        ]
        first += len(group["params"])
        if not slots:
            continue
        options: dict[str, Any] = {key: float(group[key]) for key in ("lr", "weight_decay")}
        options["maximize"] = group["maximize"]
        if is_sgd:
            options.update(momentum=float(group["momentum"]), nesterov=group["nesterov"])
            kernels.sgd_step(slots, gate, **options)
        else:
            beta1, beta2 = map(float, group["betas"])
            options.update(eps=group["eps"], decoupled=group["decoupled_weight_decay"])
            kernels.adam_step(slots, gate, beta1=beta1, beta2=beta2, **options)
        for slot in slots:
            if slot.copy is not None:
                keep(slot.weight, slot.copy)


def _slot(
    optimizer: optim.Optimizer,
    weight: Tensor,
    copy: Tensor | None,
    keys: tuple[str, ...],
    counts: bool,
    stream: int,
) -> kernels.Slot:
    # A copy, so that Ctrl-C cannot leave an entry half made.
    state, dtype, grad = dict(optimizer.state.get(weight, ())), weight.dtype, weight.grad
    if counts:
        step = state.get("step", 0.0)
        state["step"] = torch.as_tensor(step, dtype=torch.float32, device=weight.device)
    for key in keys:
        value = state.get(key)
        if value is None:
            state[key] = torch.zeros_like(weight)
        elif (value.dtype, value.stride(), value.device) != (dtype, weight.stride(), weight.device):
            state[key] = torch.empty_like(weight).copy_(value)
    if keys:
        optimizer.state[weight].update(state)
    assert grad is not None
    if grad.dtype != dtype:
        grad = grad.float()
    buffers = tuple(state[key] for key in keys)
    if (shard := local(weight)) is not weight:
        weight, grad, buffers = shard, local(grad), tuple(map(local, buffers))
    return kernels.Slot(weight, grad, copy, buffers, state["step"] if counts else None, stream)
