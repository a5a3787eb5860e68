"""`hw.prepare`."""

import weakref
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from halfwise.policy import Policy, PolicyLike, as_policy
from halfwise.runtime import attach, forward_of, outside_policy
from halfwise.training._loss_scale import LossScale, Scaler, as_loss_scale, positive_number
from halfwise.training._optimizer import PreparedOptimizer, stepper_of
from halfwise.training._passes import Tracker
from halfwise.training._schedulers import hold, is_scheduler
from halfwise.training._shards import check_before_prepare
from halfwise.training._step import Stepper
from halfwise.training._weight_types import store_weights

Model = TypeVar("Model", bound=nn.Module)
_Scale = str | float | LossScale | None


@overload
def prepare(
    model: Model,
    *,
    policy: PolicyLike = ...,
    max_grad_norm: float | None = ...,
    loss_scale: _Scale = ...,
) -> Model: ...
@overload
def prepare(
    model: Model,
    optimizer: Optimizer,
    /,
    *,
    policy: PolicyLike = ...,
    max_grad_norm: float | None = ...,
    loss_scale: _Scale = ...,
) -> tuple[Model, PreparedOptimizer]: ...
@overload
def prepare(
    model: nn.Module,
    first: object,
    /,
    *others: object,
    policy: PolicyLike = ...,
    max_grad_norm: float | None = ...,
    loss_scale: _Scale = ...,
) -> tuple[Any, ...]: ...
def prepare(
    model: nn.Module,
    *optimizers_and_schedulers: Any,
    policy: PolicyLike = "bfloat16",
    max_grad_norm: float | None = None,
    loss_scale: _Scale = "auto",
) -> Any:
    """Set up a model, and its optimizers and schedulers, to train under a precision policy.

    Args:
        model: changed in place. It keeps its `state_dict` keys, runs under the policy wherever it
            is called, and returns float32 when called outside `hw.autocast`.
        optimizers_and_schedulers: of `torch.optim` or another library. An optimizer comes back
            wrapped, and a scheduler as itself.
        policy: a `Policy`, a dtype or a dtype's name.
        max_grad_norm: clip each optimizer's gradients to this norm, as part of its step.
        loss_scale: `"auto"` (dynamic where there is float16, else none), a number, `None`, or a
            `halfwise.training.LossScale`.

    Returns:
        What it was given, in order; the model alone if that is all.

    Raises:
        TypeError: for an argument that is not a model, an optimizer or a scheduler.
        ValueError: for a scheduler without its optimizer.
        PrecisionError: for a way of sharding that cannot hold the policy's weights.

    Example:
        >>> model, optimizer = hw.prepare(model, torch.optim.AdamW(model.parameters()))
    """
    given = optimizers_and_schedulers
    policy = as_policy(policy)
    scale = as_loss_scale(loss_scale, policy.dtype)
    if max_grad_norm is not None:
        max_grad_norm = positive_number("max_grad_norm", max_grad_norm)
    _check(model, given)
    check_before_prepare(list(model.modules()), policy)
    # So that module paths are the same whether the model is wrapped before this or after.
    inner = model.module if isinstance(model, DistributedDataParallel) else model
    with outside_policy(), torch.no_grad():
        tracker = _tracker(inner)
        rules = attach(inner, policy)
        watch(inner, tracker)
        wrappers: dict[Optimizer, PreparedOptimizer] = {}
        for item in given:
            if isinstance(item, Optimizer) and _bare(item) not in wrappers:
                scaler = Scaler(scale, is_auto=isinstance(loss_scale, str))
                stepper = _stepper(item, policy, scaler, tracker)
                stepper.max_grad_norm = max_grad_norm
                is_wrapped = isinstance(item, PreparedOptimizer)
                wrappers[_bare(item)] = item if is_wrapped else PreparedOptimizer(stepper)  # type: ignore[assignment]
        store_weights(rules, policy, has_optimizer=bool(wrappers))
        if policy.dtype == torch.float16 and (forward := forward_of(inner)):
            forward.rules.check_range(inner)
    for scheduler in filter(is_scheduler, given):
        scheduler.optimizer = wrappers.get(_bare(scheduler.optimizer), scheduler.optimizer)
        hold(scheduler, scheduler.optimizer._stepper.history)
    results = [wrappers[_bare(item)] if isinstance(item, Optimizer) else item for item in given]
    return (model, *results) if results else model


def watch(model: nn.Module, tracker: Tracker) -> None:
    """Have a tracker see the passes of a model that carries a policy."""
    if forward := forward_of(model):
        forward.rules.watcher, tracker.rules = tracker, weakref.ref(forward.rules)


def _tracker(model: nn.Module) -> Tracker:
    """Return the model's tracker, which optimizers from an earlier call may know."""
    forward = forward_of(model)
    earlier = forward.rules.watcher if forward and not forward.path else None
    return earlier if isinstance(earlier, Tracker) else Tracker()


def _bare(optimizer: Optimizer) -> Optimizer:
    return optimizer._optimizer if isinstance(optimizer, PreparedOptimizer) else optimizer


def _stepper(optimizer: Optimizer, policy: Policy, scaler: Scaler, tracker: Tracker) -> Stepper:
    stepper = stepper_of(optimizer)
    if stepper is None or stepper.optimizer() is not _bare(optimizer):
        stepper = Stepper(_bare(optimizer), policy, scaler)
    else:  # Prepared again: the new settings apply, and the run carries on.
        stepper.history.wait()
        scaler.load_state_dict(stepper.scaler.state_dict())
        stepper.history.scaler, stepper.policy = scaler, policy
        stepper.claim_weights()
    tracker.has_float16 = False
    stepper.trackers = list(dict.fromkeys([tracker, *stepper.trackers]))
    return stepper


def _check(model: object, given: tuple[Any, ...]) -> None:
    """Refuse wrong arguments before the model is changed."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"prepare takes the model first, an nn.Module, not {type(model).__name__}. "
            "For several models, prepare each, or hold them in an nn.ModuleDict."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript module cannot carry a policy. Prepare the eager module.")
    optimizers = [_bare(item) for item in given if isinstance(item, Optimizer)]
    for position, item in enumerate(given, 1):
        if not isinstance(item, Optimizer) and not is_scheduler(item):
            raise TypeError(
                f"Argument {position} of prepare is a {type(item).__name__}, not an optimizer or "
                "a scheduler. Pass one model at a time, and the policy as policy=..."
            )
        if is_scheduler(item):
            own = item.optimizer
            if not isinstance(own, PreparedOptimizer) and own not in optimizers:
                raise ValueError(
                    f"Argument {position} of prepare is a scheduler whose optimizer is missing. "
                    "Pass that optimizer too."
                )
