"""A policy for one Transformers `Trainer`."""

import contextlib
import functools
from typing import Any, TypeVar

from transformers import Trainer

from halfwise.integrations._accelerate import Adapter
from halfwise.policy import Policy, PolicyLike, as_policy
from halfwise.runtime import autocast
from halfwise.training import LossScale

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

_OWN_PRECISION = ("fp16", "bf16", "fp16_full_eval", "bf16_full_eval")


def prepare_trainer(
    trainer: AnyTrainer,
    policy: PolicyLike = "bfloat16",
    *,
    loss_scale: str | float | LossScale | None = "auto",
) -> AnyTrainer:
    """Make a Transformers `Trainer` run under a policy. It takes the place of `fp16=` and `bf16=`.

    Args:
        trainer: a `Trainer` or any subclass. It and its model are changed in place.
        policy: a `Policy`, a dtype or a dtype's name.
        loss_scale: as for `halfwise.prepare`.

    Returns:
        The trainer.

    Raises:
        ValueError: it has its own mixed precision on, has already trained, or uses a set-up that
            is not supported.

    Example:
        >>> prepare_trainer(Trainer(model, arguments, train_dataset=data), "float16").train()
    """
    _check(trainer)
    policy = as_policy(policy)
    _adapt(trainer, policy, loss_scale)
    trainer.autocast_smart_context_manager = functools.partial(_context, trainer, policy)
    trainer.create_accelerator_and_postprocess = functools.partial(
        _renew, trainer, policy, loss_scale
    )
    return trainer


def _adapt(trainer: Any, policy: Policy, loss_scale: object) -> None:
    adapter = Adapter(trainer.accelerator, policy, loss_scale)
    adapter.adopt(trainer.model)
    adapter.install()


def _renew(trainer: Any, policy: Policy, loss_scale: object) -> None:
    """Adapt the new `Accelerator` that each trial of a hyperparameter search gets."""
    type(trainer).create_accelerator_and_postprocess(trainer)
    _adapt(trainer, policy, loss_scale)


def _context(
    trainer: Any, policy: Policy, cache_enabled: bool | None = True
) -> contextlib.AbstractContextManager[Any]:
    """Return the block that the loss is computed in.

    Outside one, the model returns float32, which metrics and custom losses are written for. Inside,
    it is spared a float32 copy of logits that nothing will read.
    """
    is_own_loss = (
        getattr(trainer.compute_loss, "__func__", None) is Trainer.compute_loss
        and trainer.compute_loss_func is None
        and trainer.label_smoother is None
    )
    return autocast(policy) if is_own_loss and trainer.model.training else contextlib.nullcontext()


def _check(trainer: Any) -> None:
    """Refuse before the trainer is changed."""
    if not isinstance(trainer, Trainer):
        kind = type(trainer)
        raise TypeError(
            f"prepare_trainer takes a transformers.Trainer, not {kind.__module__}.{kind.__name__}. "
            "For Lightning, use Trainer(plugins=LightningPrecision(policy))."
        )
    for name in _OWN_PRECISION:
        if getattr(trainer.args, name, False):
            raise ValueError(
                f"The Trainer's own mixed precision is on ({name}=True), and halfwise takes its "
                f"place. Set {name}=False in its arguments."
            )
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"This Trainer would spread over {trainer.args.n_gpu} GPUs with nn.DataParallel, which "
            "halfwise does not support. Launch with torchrun, or pick one: CUDA_VISIBLE_DEVICES=0."
        )
    if trainer.accelerator._optimizers:
        raise ValueError("This Trainer has already trained. Call prepare_trainer before train.")
