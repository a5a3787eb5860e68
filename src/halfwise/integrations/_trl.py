"""What TRL's trainers did with their reference models before they had a policy.

This does not import TRL.
"""

import copy
import functools
import sys
from typing import Any

import torch
from torch import nn

from halfwise._compat.torch_distributed import is_fsdp
from halfwise.integrations._accelerate import Adapter
from halfwise.integrations._accelerate_settings import without_fsdp_casts
from halfwise.kernels.update.rounding import round_stochastically
from halfwise.runtime import outside_policy


def check_references(trainer: Any) -> None:
    """Refuse a reference model that can no longer be given the policy's types."""
    if _has_precomputed(trainer) and is_fsdp(trainer.ref_model):
        raise ValueError(
            "This trainer's sharded ref_model has already run, for precompute_ref_log_probs=True, "
            "so FSDP has fixed its types. Leave out ref_model or that option."
        )


def adapt_references(trainer: Any, adapter: Adapter) -> None:
    """Bring a trainer's references into line with its models, which now carry the policy."""
    if adapter.policy.weights == "stochastic":
        for callback in trainer.callback_handler.callbacks:
            if hasattr(callback, "sync_target_model"):
                callback.sync_target_model = functools.partial(_sync, trainer)
    if not _has_precomputed(trainer):
        return
    # TRL caches the results in a file, under a name that it takes from this.
    versions = sys.modules["halfwise"].__version__, str(torch.__version__)
    trainer._precompute_model_hash = trainer._precompute_model_hash, repr(adapter.policy), versions
    reference = trainer.ref_model
    if trainer.is_fsdp_enabled and reference is None and not hasattr(trainer.model, "peft_config"):
        trainer.ref_model = _sharded_copy(trainer.model, adapter)  # TRL has freed its own.
    try:
        _precompute_again(trainer)
    finally:
        trainer.ref_model = reference


def _has_precomputed(trainer: Any) -> bool:
    return bool(getattr(trainer, "precompute_ref_logps", False))


def _precompute_again(trainer: Any) -> None:
    """Replace the log-probabilities that the trainer's constructor computed without the policy."""
    args = trainer.args

    def again(data: Any, name: str, batch_size: int) -> Any:
        stale = [c for c in data.column_names if c.startswith("ref_") and c.endswith("logps")]
        size = args.precompute_ref_batch_size or batch_size
        return trainer._precompute_ref_logps(data.remove_columns(stale), name, size)

    trainer.train_dataset = again(trainer.train_dataset, "train", args.per_device_train_batch_size)
    held_out, size = trainer.eval_dataset, args.per_device_eval_batch_size
    if isinstance(held_out, dict):
        trainer.eval_dataset = {name: again(data, name, size) for name, data in held_out.items()}
    elif held_out is not None:
        trainer.eval_dataset = again(held_out, "eval", size)


def _sharded_copy(model: nn.Module, adapter: Adapter) -> nn.Module:
    accelerator = adapter.accelerator
    with without_fsdp_casts(accelerator):
        twin = sys.modules["trl.models.utils"].prepare_fsdp(copy.deepcopy(model), accelerator)
    adapter.adopt(twin)
    return twin


def _sync(trainer: Any, model: nn.Module, reference: nn.Module, alpha: float) -> None:
    """Move a reference towards the model. Rounded to nearest, a small move would be lost."""
    seed = torch.tensor(-1 - trainer.state.global_step)  # The optimizer's seeds count upwards.
    pairs = zip(reference.parameters(), model.parameters(), strict=True)
    with outside_policy(), torch.no_grad():
        for stream, (old, new) in enumerate(pairs):
            mixed = old.float().lerp(new.float(), alpha)
            if old.dtype == torch.bfloat16:
                mixed = round_stochastically(mixed, seed.to(old.device), stream)
            old.copy_(mixed)
