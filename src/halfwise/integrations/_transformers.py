"""A policy for one Transformers `Trainer`."""

import contextlib
import functools
from typing import Any, TypeVar

from transformers import Trainer

from halfwise.integrations._accelerate import Adapter
from halfwise.integrations._accelerate_settings import NO_DEEPSPEED
from halfwise.integrations._trainer_models import adopt_models
from halfwise.integrations._trl import adapt_references, check_references
from halfwise.policy import Policy, PolicyLike, as_policy
from halfwise.runtime import autocast
from halfwise.training import LossScale

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def prepare_trainer(
    trainer: AnyTrainer,
    policy: PolicyLike = "bfloat16",
    *,
    loss_scale: str | float | LossScale | None = "auto",
) -> AnyTrainer:
    """Make a Transformers `Trainer` run under a policy. It overrides `fp16=` and `bf16=`.

    Args:
        trainer: a `Trainer` or any subclass, such as TRL's. It, its arguments and all its models
            are changed in place.
        policy: a `Policy`, a dtype or a dtype's name.
        loss_scale: as for `halfwise.prepare`.

    Returns:
        The trainer.

    Raises:
        ValueError: it has already trained, or uses a set-up that is not supported.

    Example:
        >>> prepare_trainer(Trainer(model, arguments, train_dataset=data), "float16").train()
    """
    _check(trainer)
    policy = as_policy(policy)
    adapter = _adapt(trainer, policy, loss_scale)
    # Some trainers cast the model itself to half if these are set.
    trainer.args.bf16 = trainer.args.fp16 = False
    trainer._load_scaler = _ignore_scaler
    adapt_references(trainer, adapter)
    trainer.autocast_smart_context_manager = functools.partial(_context, trainer, policy)
    trainer.create_accelerator_and_postprocess = functools.partial(
        _renew, trainer, policy, loss_scale
    )
    return trainer


def _adapt(trainer: Any, policy: Policy, loss_scale: object) -> Adapter:
    adapter = Adapter(trainer.accelerator, policy, loss_scale)
    adopt_models(trainer, adapter)
    adapter.install()
    return adapter


def _ignore_scaler(checkpoint: str | None) -> None:
    """A checkpoint of a run with `fp16=True` holds a `GradScaler`, and this run has none."""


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
    if trainer.args.deepspeed or trainer.is_deepspeed_enabled:
        raise ValueError(NO_DEEPSPEED)
    for name in ("fp16_full_eval", "bf16_full_eval"):
        if getattr(trainer.args, name, False):
            raise ValueError(
                f"{name}=True would round the trained weights to half. Set {name}=False: "
                "evaluation runs under the policy anyway."
            )
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"This Trainer would spread over {trainer.args.n_gpu} GPUs with nn.DataParallel, which "
            "halfwise does not support. Launch with torchrun, or pick one: CUDA_VISIBLE_DEVICES=0."
        )
    if trainer.accelerator._optimizers:
        raise ValueError("This Trainer has already trained. Call prepare_trainer before train.")
    check_references(trainer)
