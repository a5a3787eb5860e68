"""Transformers' RMS norms as `F.rms_norm`, which is one kernel and saves its input alone.

Each model has a class of its own for this, and no two need be alike. So each is proved equivalent.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfwise.integrations._rms_proof import Proof, prove_rms_norm
from halfwise.policy import Policy, op_rules
from halfwise.runtime import ADAPTERS, Adapter, ModuleForward

_OPS = ("add", "mean", "mul", "pow", "rms_norm", "rsqrt", "square")
# The second is where a model's own code is loaded, under `trust_remote_code`.
_HOMES = ("transformers.", "transformers_modules.")


def _fused_forward(module: nn.Module, policy: Policy) -> Callable[..., Tensor] | None:
    kind: Any = type(module)
    home = getattr(kind.forward, "__module__", None) or ""
    # A strict program may rely on the float32 that a half input times a float32 weight gives.
    if not home.startswith(_HOMES) or policy.dtype == torch.float32 or policy.strict:
        return None
    proof = prove_rms_norm(kind, kind.forward)
    if proof is None or any(op_rules(policy.ops, op) for op in _OPS):
        return None
    return _RmsNorm(module, proof)


class _RmsNorm(ModuleForward):
    """Runs the module's own `forward` for any call that the proof does not cover."""

    def __init__(self, module: nn.Module, proof: Proof) -> None:
        super().__init__(module)
        self._proof = proof

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module.get()
        is_plain = len(args) == 1 and not kwargs and type(args[0]) is Tensor
        result = self._fused(module, args[0]) if is_plain and self._holds(module) else None
        return type(module).forward(module, *args, **kwargs) if result is None else result

    def _holds(self, module: nn.Module) -> bool:
        for name, method in self._proof.methods:
            is_replaced = name != "forward" and name in module.__dict__
            if is_replaced or getattr(type(module), name) is not method:
                return False
        flags = self._proof.flags
        return not flags or all(getattr(module, name, None) is True for name in flags)

    def _fused(self, module: Any, x: Tensor) -> Tensor | None:
        proof = self._proof
        eps = getattr(module, proof.eps, None)
        if type(eps) is not float or x.is_nested or not x.ndim or not _is_under_policy(x):
            return None
        weight, shape, weight_type = None, x.shape[-1:], torch.float32
        if proof.offset is not None:
            weight = module.weight
            if type(weight) not in (Tensor, nn.Parameter) or weight.shape != shape:
                return None
            weight_type = weight.dtype
        if (x.dtype, weight_type) not in proof.types:
            return None
        if weight is not None and proof.offset:
            weight = weight.float() + proof.offset
        # The result keeps its input's order in memory, since the caller may take a view of it.
        if x.is_contiguous() or _is_in_order(x):
            return F.rms_norm(x, shape, weight, eps)
        if x.ndim == 4 and _is_in_order(tokens := x.transpose(1, 2)):
            return F.rms_norm(tokens, shape, weight, eps).transpose(1, 2)
        return None


def _is_under_policy(x: Tensor) -> bool:
    """Tell whether this is no island, where the module is to run as it was written."""
    device = x.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def _is_in_order(x: Tensor) -> bool:
    strides = x.stride()
    return all(strides[dim - 1] >= strides[dim] for dim in range(1, x.ndim))


ADAPTERS.append(Adapter(_fused_forward))
