"""`hw.prepare`."""

from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from halfwise._errors import PrecisionError
from halfwise._torch_distributed import is_zero
from halfwise.policy._policy import PolicyLike, as_policy
from halfwise.runtime._mode import outside_policy
from halfwise.runtime._modules import attach
from halfwise.training._guard import adopt_models
from halfwise.training._optimizer import PreparedOptimizer
from halfwise.training._ranks import watch_ranks
from halfwise.training._scale import LossScale, as_loss_scale, positive_number
from halfwise.training._scheduler import PreparedScheduler
from halfwise.training._shards import check_before_prepare, half_weights
from halfwise.training._stepper import Stepper
from halfwise.training._storage import store_weights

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
    first: Optimizer | LRScheduler,
    /,
    *others: Optimizer | LRScheduler,
    policy: PolicyLike = ...,
    max_grad_norm: float | None = ...,
    loss_scale: _Scale = ...,
) -> tuple[Any, ...]: ...
def prepare(
    model: nn.Module,
    *optimizers_and_schedulers: Optimizer | LRScheduler,
    policy: PolicyLike = "bfloat16",
    max_grad_norm: float | None = None,
    loss_scale: _Scale = "auto",
) -> Any:
    """Set up a model, and its optimizers and schedulers, to train under a precision policy.

    Args:
        model: changed in place. It keeps its `state_dict` keys, runs under the policy wherever it
            is called, and returns float32 when called outside `hw.autocast`.
        optimizers_and_schedulers: any from `torch.optim`. Use the ones that are returned.
        policy: a `Policy`, a dtype or a dtype's name.
        max_grad_norm: clip each optimizer's gradients to this norm, as part of its step.
        loss_scale: `"auto"` (dynamic for float16, else none), a number, `None`, or a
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
    if half_weights(policy) and any(map(is_zero, given)):
        raise PrecisionError(
            "ZeroRedundancyOptimizer would update the half weights, not their float32 values. "
            'Use weights="float32", or fully_shard.'
        )
    # So that module paths are the same whether the model is wrapped before this or after.
    inner = model.module if isinstance(model, DistributedDataParallel) else model
    with outside_policy(), torch.no_grad():
        store_weights(attach(inner, policy), policy)
        watch_ranks(inner)
        optimizers: dict[Optimizer, PreparedOptimizer] = {}
        for item in given:
            if isinstance(item, Optimizer) and _bare(item) not in optimizers:
                stepper = Stepper(inner, _bare(item), policy, max_grad_norm, scale)
                optimizers[_bare(item)] = _wrapped(item, stepper)
    adopt_models(inner, has_optimizer=bool(optimizers))
    results = [
        optimizers[_bare(item)] if isinstance(item, Optimizer) else _gated(item, optimizers)
        for item in given
    ]
    return (model, *results) if results else model


def _bare(optimizer: Optimizer) -> Optimizer:
    return optimizer._stepper.optimizer if isinstance(optimizer, PreparedOptimizer) else optimizer


def _wrapped(optimizer: Optimizer, stepper: Stepper) -> PreparedOptimizer:
    if not isinstance(optimizer, PreparedOptimizer):
        return PreparedOptimizer(stepper)
    # Prepared again: the new settings apply, and the run carries on.
    stepper.continue_from(optimizer._stepper)
    optimizer._stepper = stepper
    return optimizer


def _gated(scheduler: LRScheduler, optimizers: dict[Optimizer, PreparedOptimizer]) -> LRScheduler:
    if isinstance(scheduler, PreparedScheduler):
        return scheduler
    own: Any = scheduler.optimizer
    return PreparedScheduler(scheduler, optimizers.get(_bare(own), own))


def _check(model: object, given: tuple[object, ...]) -> None:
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
        if not isinstance(item, Optimizer | LRScheduler):
            raise TypeError(
                f"Argument {position} of prepare is a {type(item).__name__}, not an optimizer or "
                "a scheduler. Pass one model at a time, and the policy as policy=..."
            )
        if isinstance(item, LRScheduler):
            own = item.optimizer
            if not isinstance(own, PreparedOptimizer) and own not in optimizers:
                raise ValueError(
                    f"Argument {position} of prepare is a scheduler whose optimizer is missing. "
                    "Pass that optimizer too."
                )
