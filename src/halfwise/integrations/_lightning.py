"""The precision plugin for Lightning's `Trainer`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, final

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import do_nothing_closure
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

from halfwise._core import PrecisionError
from halfwise.integrations._owner import owner_of
from halfwise.policy import PolicyLike, as_policy
from halfwise.runtime import Ending, autocast, forward_of
from halfwise.training import LossScale, PreparedOptimizer, as_loss_scale, is_scheduler, prepare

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
        as_loss_scale(loss_scale, self.policy.dtype)  # A wrong one is refused now.
        self._scale = loss_scale
        self._module: Any = None
        self._ending: Ending | None = None
        # Optimizers that are set up again in mid-run go on from these loss scales.
        self._scales: list[Any] = []

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Prepare the model, before a strategy wraps it."""
        strategy = module.trainer.strategy if isinstance(module, LightningModule) else None
        if isinstance(strategy, DeepSpeedStrategy):
            raise ValueError(
                "halfwise does not work with DeepSpeed, which keeps its own weights and runs its "
                'own steps. Use strategy="ddp".'
            )
        return prepare(module, policy=self.policy)

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        """Prepare the optimizers and schedulers."""
        self._module = module = next(m for m in model.modules() if isinstance(m, LightningModule))
        # Those of an earlier `fit` come again, and Lightning stands in for none with an empty one.
        if not (fresh := _unprepared(optimizers)):
            return model, optimizers, lr_schedulers
        found = [config.scheduler for config in lr_schedulers]
        schedulers = [each for each in found if is_scheduler(each) and each.optimizer in fresh]
        _, *results = prepare(
            module, *fresh, *schedulers, policy=self.policy, loss_scale=self._scale
        )
        prepared = dict(zip(fresh, results, strict=False))
        for optimizer, earlier in zip(results[: len(fresh)], self._scales, strict=False):
            optimizer._stepper.scaler.load_state_dict(earlier.state_dict())
        self._scales = [optimizer._stepper.scaler for optimizer in prepared.values()]
        return model, [prepared.get(o, o) for o in optimizers], lr_schedulers

    def teardown(self) -> None:
        """Let go of the model."""
        self._module, self._scales = None, []

    @contextlib.contextmanager
    def train_step_context(self) -> Iterator[None]:
        """Begin a batch as `forward` would, since `training_step` may use weights without it."""
        module = self._module
        if module is not None and _unprepared(module.trainer.optimizers):
            module.trainer.strategy.setup_precision_plugin()  # They have been set up again.
        with self.forward_context(), contextlib.ExitStack() as undo:
            if module is not None and (forward := forward_of(module)):

                def begin(*_: object) -> None:
                    undo.close()
                    has_float16 = self.policy.dtype == torch.float16
                    self._ending = forward.rules.begin(module, torch.is_grad_enabled(), has_float16)

                if module.trainer.strategy.model is module:
                    begin()
                else:  # Only a call from inside the wrapper can tell which ranks take part.
                    undo.enter_context(module.register_forward_pre_hook(begin))
            yield

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        """Run a whole `training_step`, or any other step, under the policy."""
        return autocast(self.policy)

    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Run backward at the loss scale, and leave true gradients."""
        ending, self._ending = self._ending, None
        if ending is not None:
            ending([tensor])
        prepared = [o for o in model.trainer.optimizers if isinstance(o, PreparedOptimizer)]
        if prepared and not is_overridden("backward", model):
            options = dict(zip(_BACKWARD_ARGUMENTS, args, strict=False))
            owner_of(tensor, prepared).backward(tensor, **options, **kwargs)
        elif any(o._stepper.scaler.is_used for o in prepared):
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
        if _unprepared([optimizer]):  # It has been set up again, or is the user's own.
            model.trainer.strategy.setup_precision_plugin()
            prepared = (o for o in model.trainer.optimizers if isinstance(o, PreparedOptimizer))
            optimizer = next((o for o in prepared if o._optimizer is optimizer), optimizer)
        is_users = not model.automatic_optimization and closure is not do_nothing_closure
        if not isinstance(optimizer, PreparedOptimizer) or _needs_closure(optimizer, is_users):
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        # Given the closure, `step` would repeat a batch that overflows, and so its logs and hooks.
        result = self._wrap_closure(model, optimizer, closure)
        optimizer.step(**kwargs)
        return result


def _needs_closure(optimizer: PreparedOptimizer, is_users: bool) -> bool:
    """Tell whether `step` requires a closure, or may call the user's twice, as SAM's does."""
    step = type(optimizer._optimizer).step
    if is_users and not step.__module__.startswith("torch.optim."):
        return True
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _unprepared(optimizers: list[Optimizer]) -> list[Optimizer]:
    return [o for o in optimizers if o.param_groups and not isinstance(o, PreparedOptimizer)]
