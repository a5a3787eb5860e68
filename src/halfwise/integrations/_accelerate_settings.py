"""Accelerate's own settings: which are refused, and how its mixed precision is taken over.

Its state belongs to the whole process, so nothing there is left changed.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import nn

from halfwise._compat import torch_distributed
from halfwise.policy import Policy

_OWN_STEPS = "It runs its own steps. Launch one process, plain data-parallel ones, or FSDP2."
_UNSUPPORTED = {"MEGATRON_LM": _OWN_STEPS, "XLA": _OWN_STEPS}
NO_DEEPSPEED = (
    "halfwise does not work with DeepSpeed, which keeps its own master weights and loss scale, and "
    "runs its own steps. To shard a model, use FSDP2 instead: fsdp=True in TrainingArguments, or "
    "FullyShardedDataParallelPlugin(fsdp_version=2)."
)
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def check_settings(accelerator: Any, policy: Policy) -> None:
    """Refuse a set-up in which the policy could not hold."""
    kind = accelerator.distributed_type.value
    if kind == "DEEPSPEED":
        raise ValueError(NO_DEEPSPEED)
    if kind in _UNSUPPORTED:
        raise ValueError(
            f"halfwise does not work with Accelerate's {kind} back end. {_UNSUPPORTED[kind]}"
        )
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise ValueError("halfwise works with FSDP2, not FSDP1. Set FSDP's version to 2.")
    if kind == "FSDP" and policy.weights == "stochastic":
        raise ValueError('FSDP2 cannot shard stochastic weights. Use weights="master".')
    if accelerator.mixed_precision == "fp8":
        raise ValueError(
            "Accelerate's fp8 replaces the model's layers, and halfwise takes its place. Turn it "
            "off: mixed_precision='no', or accelerate launch --mixed_precision no."
        )


def switch_off_precision(accelerator: Any) -> None:
    """Stop one `Accelerator` from wrapping models in autocast, and from scaling the loss."""
    accelerator.native_amp, accelerator.scaler = False, None


def release_model(accelerator: Any, model: nn.Module) -> None:
    """Undo what Accelerate's mixed precision has already done to a model."""
    # Accelerate's own unwrapping would drop a `forward` that TRL has put on the model too.
    own = vars(model)
    if isinstance(getattr(own.get("forward"), "__wrapped__", None), ConvertOutputsToFp32):
        own["forward"] = own.pop("_original_forward")
        if getattr(own["forward"], "__func__", None) is type(model).forward:
            del own["forward"]
    if (casts := _implied_casts(accelerator)) is not None:
        for module in filter(torch_distributed.is_fsdp, model.modules()):
            torch_distributed.drop_precision_policy(module, casts)


@contextlib.contextmanager
def without_fsdp_casts(accelerator: Any) -> Iterator[None]:
    """Have models that are sharded in this block leave their types to the policy."""
    if (casts := _implied_casts(accelerator)) is None:
        yield
        return
    plugin = accelerator.state.fsdp_plugin
    plugin.mixed_precision_policy = None
    try:
        yield
    finally:
        plugin.mixed_precision_policy = casts


def _implied_casts(accelerator: Any) -> Any:
    """Return the FSDP policy that `mixed_precision=` implies: half weights, inputs and sums."""
    casts = accelerator.state.fsdp_plugin.mixed_precision_policy if accelerator.is_fsdp2 else None
    half = _HALVES.get(accelerator.mixed_precision)
    is_implied = half and casts and casts.param_dtype == casts.reduce_dtype == half
    return casts if is_implied else None
