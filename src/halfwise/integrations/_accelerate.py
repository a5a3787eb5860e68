"""A policy for one `Accelerator`."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from halfwise.integrations._accelerate_settings import (
    check_settings,
    release_model,
    switch_off_precision,
    without_fsdp_casts,
)
from halfwise.integrations._owner import owner_of
from halfwise.policy import PolicyLike, as_policy
from halfwise.runtime import autocast, stand_ins
from halfwise.training import LossScale, PreparedOptimizer, Step, as_loss_scale, prepare

AnyAccelerator = TypeVar("AnyAccelerator", bound=Accelerator)

_METHODS = (
    "autocast",
    "backward",
    "prepare",
    "prepare_model",
    "prepare_optimizer",
    "prepare_scheduler",
)


def prepare_accelerator(
    accelerator: AnyAccelerator,
    policy: PolicyLike = "bfloat16",
    *,
    loss_scale: str | float | LossScale | None = "auto",
) -> AnyAccelerator:
    """Make an `Accelerator` train under a policy. It overrides `mixed_precision=`.

    Args:
        accelerator: changed in place, and returned. Call this before its `prepare`.
        policy: a `Policy`, a dtype or a dtype's name.
        loss_scale: as for `halfwise.prepare`.

    Raises:
        ValueError: it has already prepared something, or uses a set-up that is not supported.

    Example:
        >>> accelerator = prepare_accelerator(Accelerator(), "float16")
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(
            f"prepare_accelerator takes an Accelerator, not {type(accelerator).__name__}."
        )
    if accelerator._models or accelerator._optimizers:
        raise ValueError(
            "This Accelerator has already prepared a model or an optimizer. "
            "Call prepare_accelerator before accelerator.prepare."
        )
    Adapter(accelerator, policy, loss_scale).install()
    return accelerator


class Adapter:
    """Stands in for some methods of one `Accelerator`.

    Accelerate has no plugin for precision, and a subclass would not reach the one in a `Trainer`.
    """

    def __init__(self, accelerator: Any, policy: PolicyLike, loss_scale: Any) -> None:
        self.accelerator = accelerator
        self.policy = as_policy(policy)
        as_loss_scale(loss_scale, self.policy.dtype)  # A wrong one is refused now.
        self._scale = loss_scale
        self._stock = type(accelerator)
        self._models: list[weakref.ref[nn.Module]] = []  # `free_memory` must free them.
        check_settings(accelerator, self.policy)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_models": []}

    def install(self) -> None:
        switch_off_precision(self.accelerator)
        for name in _METHODS:
            setattr(self.accelerator, name, getattr(self, name))

    def adopt(self, model: nn.Module) -> None:
        """Put a model under the policy, once."""
        if not isinstance(model, nn.Module):
            return
        model = self.bare(model)
        if not any(known() is model for known in self._models):
            release_model(self.accelerator, model)
            self._models.append(weakref.ref(prepare(model, policy=self.policy)))

    def prepare(self, *args: Any, device_placement: list[Any] | None = None) -> Any:
        for item in args:  # An optimizer may be listed before its model.
            self.adopt(item)
        with without_fsdp_casts(self.accelerator):
            result = self._stock.prepare(self.accelerator, *args, device_placement=device_placement)
        if self.accelerator.is_fsdp2:
            self._adopt_shards(result if len(args) > 1 else [result])
        return result

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        self.adopt(model)
        accelerator = self.accelerator
        if not evaluation_mode and accelerator.num_processes > 1 and _is_ready_without_ddp(model):
            # It was prepared to evaluate. Accelerate would leave it so, and each rank train alone.
            vars(self.bare(model))["_is_accelerate_prepared"] = False
            accelerator._models[:] = [other for other in accelerator._models if other is not model]
        result = self._stock.prepare_model(accelerator, model, device_placement, evaluation_mode)
        _rebind_copies(result)
        return result

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, _Optimizer):
            model = self._model_of(optimizer)
            _, prepared = prepare(model, optimizer, policy=self.policy, loss_scale=self._scale)
            if device_placement is None:
                device_placement = self.accelerator.device_placement
            # Placing copies the whole state, so spare a new optimizer that.
            optimizer = _Optimizer(prepared, device_placement and bool(prepared.state))
        return self._stock.prepare_optimizer(self.accelerator, optimizer, device_placement)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        result = self._stock.prepare_scheduler(self.accelerator, scheduler)
        # Accelerate does not see its optimizer inside ours, and would stop it for any one's skip.
        groups = result.scheduler.optimizer.param_groups
        own = [optimizer for optimizer in result.optimizers if optimizer.param_groups is groups]
        result.optimizers = own or result.optimizers
        return result

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        accelerator = self.accelerator
        if not accelerator._optimizers:
            self._stock.backward(accelerator, loss, **kwargs)
            return
        owner = owner_of(loss, [optimizer.optimizer for optimizer in accelerator._optimizers])
        owner.backward(loss / accelerator.gradient_accumulation_steps, **kwargs)

    def autocast(self, autocast_handler: Any = None) -> contextlib.AbstractContextManager[Any]:
        handler = autocast_handler or self.accelerator.autocast_handler
        return autocast(self.policy, handler is None or bool(handler.enabled))

    def bare(self, model: nn.Module) -> nn.Module:
        """Return a model without its wrappers for DDP and compilation."""
        return self.accelerator.unwrap_model(model, keep_torch_compile=False)

    def _adopt_shards(self, items: Sequence[Any]) -> None:
        """Prepare a model and its optimizers again, since sharding has replaced their weights."""
        optimizers = [item.optimizer for item in items if isinstance(item, _Optimizer)]
        for item in items:
            if isinstance(item, nn.Module):
                prepare(self.bare(item), *optimizers, policy=self.policy, loss_scale=self._scale)

    def _model_of(self, optimizer: Optimizer) -> nn.Module:
        models = [model for known in self._models if (model := known()) is not None]
        if not models:
            raise ValueError(
                "This optimizer came before its model. Pass both to one call: "
                "accelerator.prepare(model, optimizer)."
            )
        weights = {weight for group in optimizer.param_groups for weight in group["params"]}
        # It may hold only loose parameters, such as a learned temperature.
        return next((m for m in models if not weights.isdisjoint(m.parameters())), models[0])


def _is_ready_without_ddp(model: nn.Module) -> bool:
    is_ready = getattr(model, "_is_accelerate_prepared", False)
    return is_ready and not any(isinstance(m, DistributedDataParallel) for m in model.modules())


def _rebind_copies(model: nn.Module) -> None:
    """Make the shallow copies of regional compilation run themselves, and not their originals."""
    for module in model.modules():
        for name, stand_in in stand_ins(module).items():
            if stand_in.module is not module:
                own = vars(module)[name] = object.__new__(type(stand_in))
                own.__setstate__({**stand_in.__getstate__(), "module": module})


class _Optimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Tells Accelerate of skipped steps, so that it holds the schedule."""

    def __init__(self, optimizer: PreparedOptimizer, device_placement: bool) -> None:
        super().__init__(optimizer, device_placement=device_placement)
        self._is_accelerate_prepared = True
        optimizer._stepper.wrappers.add(self)
        self._skips_before = optimizer._stepper.history.skipped

    @property
    def last_step(self) -> Step:
        """What the last `step` did."""
        return self.optimizer.last_step

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step was skipped."""
        return self._skips() > self._skips_before

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.gradient_state.sync_gradients:
            self._skips_before = self._skips()
        return super().step(closure)

    def _skips(self) -> int:
        history = self.optimizer._stepper.history
        history.wait()
        return history.skipped
