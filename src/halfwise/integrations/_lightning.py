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
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from halfwise import _torch_distributed
from halfwise._errors import PrecisionError
from halfwise.integrations._compression import warn_of_float16_hook
from halfwise.integrations._owner import owner_of
from halfwise.policy._policy import PolicyLike, as_policy
from halfwise.runtime import autocast
from halfwise.runtime._modules import forward_of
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
        self._module: Any = None

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Prepare the model, before a strategy wraps it."""
        if isinstance(module, LightningModule):
            _check_strategy(module.trainer.strategy, self.policy.dtype)
            # Lightning moves it next, but how a master is stored depends on the device.
            module.to(module.trainer.strategy.root_device)
        return prepare(module, policy=self.policy)

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        """Prepare the optimizers and schedulers."""
        self._module = module = next(m for m in model.modules() if isinstance(m, LightningModule))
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

    def teardown(self) -> None:
        """Let go of the model."""
        self._module = None

    @contextlib.contextmanager
    def train_step_context(self) -> Iterator[None]:
        """Begin a batch as `forward` would, since `training_step` may use weights without it."""
        module = self._module
        with self.forward_context(), contextlib.ExitStack() as undo:
            if module is not None and (forward := forward_of(module)):

                def begin(*_: object) -> None:
                    undo.close()
                    forward.rules.announce(torch.is_grad_enabled(), module.training)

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
        if not model.automatic_optimization:
            _find_unused_weights(model.trainer.strategy.model, tensor)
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
        is_users = not model.automatic_optimization and closure is not do_nothing_closure
        if not isinstance(optimizer, PreparedOptimizer) or _needs_closure(optimizer, is_users):
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        # Given the closure, `step` would repeat a batch that overflows, and so its logs and hooks.
        result = self._wrap_closure(model, optimizer, closure)
        optimizer.step(**kwargs)
        return result


def _needs_closure(optimizer: PreparedOptimizer, is_users: bool) -> bool:
    """Tell whether `step` requires a closure, or may call the user's twice, as SAM's does."""
    step = type(optimizer._stepper.optimizer).step
    if is_users and not step.__module__.startswith("torch.optim."):
        return True
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _find_unused_weights(wrapper: nn.Module, loss: Tensor) -> None:
    """Repeat Lightning's search, which takes every half weight for unused."""
    if isinstance(wrapper, DistributedDataParallel) and wrapper.find_unused_parameters:
        end_forward = _torch_distributed.replaced_end_of_forward(wrapper)
        if end_forward is not None:
            end_forward(loss)


def _check_strategy(strategy: Any, dtype: torch.dtype) -> None:
    if isinstance(strategy, DeepSpeedStrategy):
        raise ValueError(
            "halfwise does not work with DeepSpeed, which keeps its own weights and runs its own "
            'steps. Use strategy="ddp".'
        )
    hooks = (getattr(strategy, name, None) for name in ("_ddp_comm_hook", "_ddp_comm_wrapper"))
    names = [getattr(hook, "__name__", "") for hook in hooks]
    if dtype == torch.float16 and any(name.startswith("fp16_compress") for name in names):
        warn_of_float16_hook(
            'Use ddp_comm_state=Reducer("float16") and ddp_comm_hook=reduce_hook, from '
            "halfwise.distributed."
        )
