"""The norms as ops of a compiled graph, which may neither change an input nor return `None`.

A plan is spelled `shape, groups, flag, eps, momentum`: a `RowNorm` has a shape, and its flag is
`centred`. That of a `ChannelNorm` is `training`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwise.kernels import normalise
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels.normalise.reference import ChannelNorm, Plan, RowNorm


class FlatPlan(NamedTuple):
    shape: tuple[int, ...]
    groups: int
    flag: bool
    eps: float
    momentum: float

    @classmethod
    def of(cls, plan: Plan) -> "FlatPlan":
        if isinstance(plan, RowNorm):
            return cls(plan.shape, 0, plan.centred, plan.eps, 0.0)
        return cls((), *plan)

    def plan(self) -> Plan:
        if self.shape:
            return RowNorm(self.shape, self.flag, self.eps)
        return ChannelNorm(self.groups, self.flag, self.eps, self.momentum)


def _floats(like: Tensor, shape: Any, is_wanted: bool = True) -> Tensor:
    return like.new_empty(shape if is_wanted else 0, dtype=torch.float32)


def _flat(tensor: Tensor | None, like: Tensor) -> Tensor:
    return _floats(like, 0) if tensor is None else tensor.float().reshape(-1)


def _fake_forward(flat: FlatPlan, input: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    if flat.shape:
        count = math.prod(input.shape[: -len(flat.shape)])
    else:
        count = input.shape[0] * flat.groups if flat.groups else input.shape[1]
    running = (_floats(input, 0 if old is None else old.shape) for old in parameters[2:])
    mean = _floats(input, count, flat.flag or not flat.shape)
    return torch.empty_like(input), mean, _floats(input, count), *running


@graph_op(_fake_forward)
def norm_forward(
    flat: FlatPlan,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the result of a dense input, its mean and rstd, and the new running statistics."""
    running: Any = [
        _floats(input, 0) if old is None else old.to(torch.float32, copy=True).contiguous()
        for old in (running_mean, running_var)
    ]
    tracked = None if running_mean is None else tuple(running)
    out, mean, rstd = normalise.norm_forward(flat.plan(), input, weight, bias, tracked)
    return out, _flat(mean, input), _flat(rstd, input), running[0], running[1]


def _fake_backward(flat: FlatPlan, _: Tensor, input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shape, wanted = flat.shape or input.shape[1], rest[-1]
    by_input = torch.empty_like(input) if wanted[0] else _floats(input, 0)
    return by_input, _floats(input, shape, wanted[1]), _floats(input, shape, wanted[2])


@graph_op(_fake_backward)
def norm_backward(
    flat: FlatPlan,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `wanted` gradients of the input, weight and bias. The last two are float32."""
    statistics = mean if mean.numel() else None, rstd
    by_input, *others = normalise.norm_backward(
        flat.plan(), grad, input, weight, *statistics, wanted
    )
    by_weight, by_bias = (_floats(input, 0) if each is None else each.float() for each in others)
    return _floats(input, 0) if by_input is None else by_input, by_weight, by_bias
