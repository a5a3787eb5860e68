"""Modules that spell out, op by op, a function that PyTorch has as one kernel."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfwise.policy import Policy
from halfwise.policy._rules import op_rules

# Its cube is a float32 op, so the rest of it, and all that it saves, would be float32 too.
_TANH_GELU = "transformers.activations.NewGELUActivation"
_TANH_GELU_OPS = ("add", "gelu", "mul", "pow", "tanh")


def fused_forward(module: nn.Module, policy: Policy) -> Callable[..., Tensor] | None:
    """Return a function to run in place of the module's `forward`, if there is one."""
    kind = type(module)
    is_fusable = (
        f"{kind.__module__}.{kind.__qualname__}" == _TANH_GELU
        and policy.dtype == torch.bfloat16  # In float16, the kernel's second derivative overflows.
        and not any(op_rules(policy.ops, op) for op in _TANH_GELU_OPS)
    )
    return _tanh_gelu if is_fusable else None


def _tanh_gelu(input: Tensor) -> Tensor:
    return F.gelu(input, approximate="tanh")
