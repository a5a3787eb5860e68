"""Bringing all ranks to one verdict on a batch. None of this waits for a GPU."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfwise._compat import torch_distributed
from halfwise._core import PrecisionError
from halfwise.training._loss_scale import Scaler
from halfwise.training._verdict import Norms, Verdict


def mesh_groups(weights: list[Tensor]) -> list[Any]:
    """Return the process groups over which these weights are sharded or replicated."""
    sharded: list[Any] = [weight for weight in weights if torch_distributed.is_sharded(weight)]
    meshes = dict.fromkeys(weight.device_mesh for weight in sharded)
    return [group for mesh in meshes for group in mesh.get_all_groups()]


def least(values: Tensor, groups: list[Any]) -> Tensor:
    """Return the smallest of each value over the ranks."""
    for group in groups:
        values = _reduced(values, dist.ReduceOp.MIN, group)
    return values


def agree(verdict: Verdict, scalers: Collection[Scaler], groups: list[Any]) -> Verdict:
    """Return the verdict of all the ranks, and set their loss scales to the lowest."""
    norm = _whole_norm(verdict.evidence[-1])
    # The largest norm, so that replicas are clipped alike even beside weights that are not shared.
    parts = [verdict.is_good, verdict.loss_is_finite, verdict.scale, -norm.nan_to_num()]
    for scaler in scalers:
        parts += [scaler.on(norm.device), scaler.good_steps]
    agreed = least(torch.stack([part.to(norm) for part in parts]), groups)
    for scaler, (value, good_steps) in zip(scalers, agreed[4:].view(-1, 2), strict=True):
        scaler.set(value.float(), good_steps.long())
    is_good = agreed[0].bool()
    return dataclasses.replace(
        verdict,
        is_good=is_good,
        loss_is_finite=agreed[1].bool(),
        scale=agreed[2].float(),
        grad_norm=torch.where(is_good, -agreed[3], norm),
        summary=None,
    )


def _whole_norm(norms: Norms) -> Tensor:
    """Return the norm of the whole gradient, counting each shard once."""
    by_groups: dict[tuple[Any, ...], list[Tensor]] = {}
    for weight, square in zip(norms.weights, norms.values.square().unbind(), strict=True):
        by_groups.setdefault(_sharded_over(weight.grad), []).append(square)
    total = norms.values.new_zeros(())
    for groups, squares in by_groups.items():
        part = torch.stack(squares).sum()
        for group in groups:
            part = _reduced(part, dist.ReduceOp.SUM, group)
        total = total + part
    return total.sqrt()


def _sharded_over(grad: Any) -> tuple[Any, ...]:
    if not torch_distributed.is_sharded(grad):
        return ()
    if any(placement.is_partial() for placement in grad.placements):
        raise PrecisionError(
            "A gradient is still a partial sum over ranks, so its norm is not known. "
            "Redistribute it to its parameter's placements before the step."
        )
    dims = [dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate()]
    return tuple(grad.device_mesh.get_group(dim) for dim in dims)


def _reduced(values: Tensor, op: Any, group: Any) -> Tensor:
    # FSDP can keep gradients on the CPU, where NCCL cannot reach them.
    sent = values.cuda() if values.is_cpu and not torch_distributed.serves_cpu(group) else values
    dist.all_reduce(sent, op, group)
    return sent.to(values.device)
