"""The precision plugin for Lightning's `Trainer`."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, final

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from halfwise._errors import PrecisionError
from halfwise.integrations._owner import owner_of
from halfwise.policy._policy import PolicyLike, as_policy
from halfwise.runtime import autocast
from halfwise.training import LossScale, PreparedOptimizer, PreparedScheduler, prepare
from halfwise.training._scale import as_loss_scale

# Lightning's names, which its model summary and throughput monitor read.
_NAMES = {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed", torch.float32: "32-true"}
_BACKWARD_ARGUMENTS = ("gradient", "retain_graph", "create_graph", "inputs")


@final
class LightningPrecision(Precision):  # type: ignore[misc]
    """Train, evaluate and predict under a policy. It takes the place of `Trainer(precision=...)`.

    Args:
        policy: a `Policy`, a dtype or a dtype's name.
        loss_scale: as for `halfwise.prepare`.

    Example:
        >>> trainer = lightning.Trainer(plugins=LightningPrecision("float16"))
    """

    __module__ = "halfwise.integrations"

    def __init__(
        self,
        policy: PolicyLike = "bfloat16",
        *,
        loss_scale: str | float | LossScale | None = "auto",
    ) -> None:
        super().__init__()
        self.policy = as_policy(policy)
        self.precision = _NAMES[self.policy.dtype]
        self._scale = as_loss_scale(loss_scale, self.policy.dtype)

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Prepare the model, before a strategy wraps it."""
        if isinstance(module, LightningModule):
            # Lightning moves it next, but how a master is stored depends on the device.
            module.to(module.trainer.strategy.root_device)
        return prepare(module, policy=self.policy)

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        """Prepare the optimizers and schedulers."""
        module = next(m for m in model.modules() if isinstance(m, LightningModule))
        # Those of an earlier `fit` come again, and Lightning stands in for none with an empty one.
        fresh = [o for o in optimizers if o.param_groups and not isinstance(o, PreparedOptimizer)]
        if not fresh:
            return model, optimizers, lr_schedulers
        _, *results = prepare(module, *fresh, policy=self.policy, loss_scale=self._scale)
        prepared = dict(zip(fresh, results, strict=True))
        for config in lr_schedulers:
            scheduler = config.scheduler
            if (optimizer := prepared.get(scheduler.optimizer)) is None:
                continue
            if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau):
                config.scheduler = PreparedScheduler(scheduler, optimizer)
            else:
                scheduler.optimizer = optimizer  # It counts no steps, and hooks test for its type.
        return model, [prepared.get(o, o) for o in optimizers], lr_schedulers

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        """Run a whole `training_step`, or any other step, under the policy."""
        return autocast(self.policy)

    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Run backward at the loss scale, and leave true gradients."""
        prepared = [o for o in model.trainer.optimizers if isinstance(o, PreparedOptimizer)]
        if prepared and not is_overridden("backward", model):
            options = dict(zip(_BACKWARD_ARGUMENTS, args, strict=False))
            owner_of(tensor, prepared).backward(tensor, **options, **kwargs)
        elif any(o._stepper.guard.scaler.is_used for o in prepared):
            raise PrecisionError(
                f"{type(model).__name__} overrides backward, where the loss cannot be scaled. Move "
                "that code to on_before_backward or on_after_backward, or use bfloat16."
            )
        else:
            super().backward(tensor, model, optimizer, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """Run the batch, then update the weights unless it was bad."""
        if not isinstance(optimizer, PreparedOptimizer) or _needs_closure(optimizer):
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        # Given the closure, `step` would repeat a batch that overflows, and so its logs and hooks.
        result = self._wrap_closure(model, optimizer, closure)
        optimizer.step(**kwargs)
        return result


def _needs_closure(optimizer: PreparedOptimizer) -> bool:
    closure = inspect.signature(type(optimizer._stepper.optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
