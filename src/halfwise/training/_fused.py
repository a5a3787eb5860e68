"""The update of Adam, AdamW and SGD on our own kernels, with `torch.optim`'s state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from halfwise import kernels
from halfwise._compat import torch_tensors
from halfwise._compat.torch_distributed import is_running, local
from halfwise._core import WARM_UP, refuse_capture
from halfwise.kernels.update import Columns, UpdatePlan, adam_step, sgd_step
from halfwise.kernels.update.state import Gate, Rate
from halfwise.runtime import keep, kept_copy

_WEIGHT_TYPES = {torch.float32, torch.bfloat16}
_NO_STATE: dict[str, Any] = {}
_STOCK_ONLY = ("amsgrad", "dampening", "differentiable")


def can_fuse(optimizer: optim.Optimizer, weights: Sequence[Tensor]) -> bool:
    """Tell whether the kernels do exactly what this optimizer would do with these weights."""
    tensors: list[Any] = [*weights, *[weight.grad for weight in weights]]
    return (
        type(optimizer) in (optim.Adam, optim.AdamW, optim.SGD)  # A subclass has its own ideas.
        and not any(any(map(group.get, _STOCK_ONLY)) for group in optimizer.param_groups)
        and {weight.dtype for weight in weights} <= _WEIGHT_TYPES
        and torch_tensors.is_ordinary()
        and kernels.are_plain([*map(local, tensors)] if is_running() else tensors)
    )


def fused_step(
    optimizer: optim.Optimizer,
    gate: Gate,
    has_copies: bool,
    plans: dict[int, UpdatePlan],
) -> None:
    """Clip, update and write any kept half copies, in one pass over each parameter group."""
    is_sgd, first = isinstance(optimizer, optim.SGD), 0
    for number, group in enumerate(optimizer.param_groups):
        params: list[Tensor] = group["params"]
        streams = [stream for stream, weight in enumerate(params, first) if weight.grad is not None]
        weights = params if len(streams) == len(params) else [params[n - first] for n in streams]
        first += len(params)
        if not weights:
            continue
        name, keys, options = _sgd(group) if is_sgd else _adam(group)
        copies = [*map(kept_copy, weights)] if has_copies else [None] * len(weights)
        plan = plans.get(number) or plans.setdefault(number, UpdatePlan())
        columns = _columns(optimizer, weights, copies, keys, not is_sgd, streams)
        if not plan.step(name, columns, gate, (*options.values(),)):
            for weight in weights:
                _settle_state(optimizer, weight, keys, not is_sgd)
            columns = _columns(optimizer, weights, copies, keys, not is_sgd, streams)
            slots = [s._replace(grad=_fitting(s.grad, s.weight)) for s in columns.slots()]
            (sgd_step if is_sgd else adam_step)(slots, gate, **options, plan=plan)
        for weight, copy in zip(weights, copies, strict=True) if has_copies else ():
            if copy is not None:
                keep(weight, copy)


def _adam(group: dict[str, Any]) -> tuple[str, tuple[str, ...], dict[str, Any]]:
    """Return the kernel's name, the keys of its state, and its options in order."""
    beta1, beta2 = map(float, group["betas"])
    options = {"lr": _rate(group["lr"]), "beta1": beta1, "beta2": beta2, "eps": group["eps"]}
    options["weight_decay"] = float(group["weight_decay"])
    options.update(
        decoupled=bool(group["decoupled_weight_decay"]), maximize=bool(group["maximize"])
    )
    is_valid = 0 <= beta1 < 1 and 0 <= beta2 < 1  # If not, no plan has this name.
    return "adam" * is_valid, ("exp_avg", "exp_avg_sq"), options


def _sgd(group: dict[str, Any]) -> tuple[str, tuple[str, ...], dict[str, Any]]:
    options: dict[str, Any] = {"lr": _rate(group["lr"])}
    options.update(momentum=float(group["momentum"]), weight_decay=float(group["weight_decay"]))
    options.update(nesterov=bool(group["nesterov"]), maximize=bool(group["maximize"]))
    return "sgd", ("momentum_buffer",) if group["momentum"] else (), options


def _rate(lr: Any) -> Rate:
    """Leave a tensor unread. PyTorch's optimizers take one of any shape that has one element."""
    if not isinstance(lr, Tensor):
        return float(lr)
    lr = lr.detach().reshape(())
    return lr if lr.is_floating_point() else lr.float()


def _columns(
    optimizer: optim.Optimizer,
    weights: list[Tensor],
    copies: Sequence[Tensor | None],
    keys: tuple[str, ...],
    counts: bool,
    streams: list[int],
) -> Columns:
    entries = [optimizer.state.get(weight, _NO_STATE) for weight in weights]
    state = [[entry.get(key) for entry in entries] for key in keys]
    steps = [entry.get("step") for entry in entries] if counts else [None] * len(weights)
    grads = [weight.grad for weight in weights]
    if is_running():
        parts: list[Any] = [weights, grads, *state]
        weights, grads, *state = ([*map(local, part)] for part in parts)
    return Columns(weights, grads, copies, state, steps, streams)


def _fitting(grad: Tensor, weight: Tensor) -> Tensor:
    return grad if grad.dtype == weight.dtype else grad.float()


def _settle_state(
    optimizer: optim.Optimizer, weight: Tensor, keys: tuple[str, ...], counts: bool
) -> None:
    """Make a weight's state, or give it the weight's type, layout and device."""
    # A copy, so that Ctrl-C cannot leave an entry half made.
    state = dict(optimizer.state.get(weight, ()))
    step = state.get("step", 0.0)
    is_counted = isinstance(step, Tensor) and step.dtype == torch.float32
    moves_count = counts and not (is_counted and step.device == weight.device)
    unfit = [key for key in keys if not _fits(state.get(key), weight)]
    if not (unfit or moves_count):
        return
    refuse_capture("the optimizer has yet to make a weight's state", WARM_UP)
    if moves_count:
        state["step"] = torch.as_tensor(step, dtype=torch.float32, device=weight.device)
    for key in unfit:
        old = state.get(key)
        state[key] = (
            torch.zeros_like(weight) if old is None else torch.empty_like(weight).copy_(old)
        )
    optimizer.state[weight].update(state)


def _fits(state: Tensor | None, weight: Tensor) -> bool:
    if state is None or (state.dtype, state.device) != (weight.dtype, weight.device):
        return False
    strides = state.stride()  # A weight with gaps between its elements has a dense state.
    return strides == weight.stride() or strides == torch.empty_like(weight, device="meta").stride()
