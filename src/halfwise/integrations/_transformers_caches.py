"""Keeping Transformers' cache of keys and values in half.

A rotary product makes keys float32, and attention rounds them again for every token. Rounding them
as they enter the cache gives attention the same bits.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from halfwise.policy import Policy, op_rules
from halfwise.runtime import ADAPTERS, Adapter, Forward, ModuleForward

_OPS = ("bmm", "einsum", "matmul", "scaled_dot_product_attention")
_ARGUMENTS = ("cache", "past_key_values", "layer_past")


def _fused_forward(module: nn.Module, policy: Policy) -> Callable[..., Tensor] | None:
    forward = type(module).forward
    home = getattr(forward, "__module__", None) or ""
    if not home.startswith("transformers.models.") or policy.dtype == torch.float32:
        return None
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or "Attention" not in forward.__qualname__ or "update" not in code.co_names:
        return None
    # Code that names a cache's class may test for it, and a stand-in would fail that test.
    if any(name.endswith("Cache") for name in code.co_names) or policy.strict:
        return None
    is_ruled = any(op_rules(policy.ops, op) for op in _OPS)
    return None if is_ruled else _Attention(module)


class _Attention(ModuleForward):
    """Runs an attention layer's own `forward`, on a cache that rounds what it is given."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module.get()
        for name in _ARGUMENTS:
            if kwargs.get(name) is not None and _may_round(module):
                kwargs[name] = _HalfCache(kwargs[name])
        return type(module).forward(module, *args, **kwargs)


def _may_round(module: nn.Module) -> bool:
    """Training never reads its cache again, and its gradients should not depend on having one."""
    if module.training and torch.is_grad_enabled():
        return False
    forward = module.forward
    return isinstance(forward, Forward) and forward.scope.rule in (None, "half")


class _HalfCache:
    """Passes all but `update` on to the cache."""

    _cache: Any = None

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def __len__(self) -> int:
        return len(self._cache)

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(_rounded(key_states), _rounded(value_states), *args, **kwargs)


def _rounded(states: Any) -> Any:
    if not isinstance(states, Tensor) or states.dtype != torch.float32:
        return states
    device = states.device.type
    is_half = device != "meta" and torch.is_autocast_enabled(device)
    return states.to(dtype=torch.get_autocast_dtype(device)) if is_half else states


ADAPTERS.append(Adapter(_fused_forward))
