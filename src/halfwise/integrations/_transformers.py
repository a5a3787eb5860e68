"""A policy for one Transformers `Trainer`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from transformers import Trainer

from halfwise._compat import torch_modules
from halfwise.integrations._accelerate import Adapter
from halfwise.integrations._accelerate_settings import NO_DEEPSPEED
from halfwise.integrations._trainer_models import adopt_models
from halfwise.integrations._trl import adapt_references, check_references
from halfwise.policy import Policy, PolicyLike, as_policy
from halfwise.runtime import autocast, dropping_logits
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
    trainer.prediction_step = functools.partial(_prediction_step, trainer, trainer.prediction_step)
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


@contextlib.contextmanager
def _context(trainer: Any, policy: Policy, cache_enabled: bool | None = True) -> Iterator[None]:
    """The block that the loss is computed in.

    Outside a policy's block, the model returns float32, which metrics and custom losses are written
    for. Inside, it is spared a float32 copy of logits that nothing will read.
    """
    with contextlib.ExitStack() as stack:
        if trainer.model.training:
            drops = _reads_only_loss(trainer, "training_step")
            stack.enter_context(dropping_logits(trainer.model, drops))
            if _has_stock_loss(trainer):
                stack.enter_context(autocast(policy))
        yield


def _prediction_step(
    trainer: Any,
    step: Any,
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    drops = bool(prediction_loss_only) and _reads_only_loss(trainer, "prediction_step")
    with dropping_logits(trainer.model, drops):
        return step(model, inputs, prediction_loss_only, *args, **kwargs)


def _has_stock_loss(trainer: Any) -> bool:
    return (
        getattr(trainer.compute_loss, "__func__", None) is Trainer.compute_loss
        and trainer.compute_loss_func is None
        and trainer.label_smoother is None
    )


def _reads_only_loss(trainer: Any, step: str) -> bool:
    """Tell whether nothing but the Trainer's own code, and FSDP's, is given the model's result."""
    homes = (
        getattr(h, "__module__", None) or "" for h in torch_modules.forward_hooks(trainer.model)
    )
    is_hooked = not all(home.startswith("torch.distributed") for home in homes)
    method = getattr(trainer, step)
    if isinstance(method, functools.partial) and method.func is _prediction_step:
        method = method.args[1]
    is_stock = getattr(method, "__func__", None) is getattr(Trainer, step)
    return is_stock and _has_stock_loss(trainer) and not is_hooked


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
