"""Keeping bitsandbytes' layers from changing their own weights as they run.

Importing this does not import bitsandbytes.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from halfwise._compat import torch_modules
from halfwise.policy import Policy
from halfwise.runtime import ADAPTERS, Adapter, Handle

_LAYERS = ("bitsandbytes.nn.modules.Linear4bit", "bitsandbytes.nn.modules.Linear8bitLt")
_MAY_REPACK = "support_avx512bf16_for_cpu"


def _forward(module: nn.Module, policy: Policy) -> Callable[..., Tensor] | None:
    stock = type(module).forward
    if (
        f"{stock.__module__}.{getattr(stock, '__qualname__', '')}".removesuffix(".forward")
        in _LAYERS
    ):
        return functools.partial(_run, Handle(module, "forward"))
    return None


def _run(handle: Handle, x: Tensor) -> Tensor:
    layer: Any = handle.get()
    parameters, settings = torch_modules.parameters_of(layer), vars(layer)
    bias, may_repack = parameters.get("bias"), settings.get(_MAY_REPACK)
    _mend(layer)
    try:
        # In evaluation on some CPUs, a 4-bit layer would repack its weight for a kernel that has
        # no derivative, and later training would silently lose every gradient through it.
        if may_repack:
            settings[_MAY_REPACK] = False
        if bias is not None:  # The layer would round its own bias to the input's type, for good.
            parameters["bias"] = bias.to(x.dtype, copy=True)  # type: ignore[assignment]
        return type(layer).forward(layer, x)
    finally:
        if may_repack:
            settings[_MAY_REPACK] = may_repack
        if bias is not None:
            parameters["bias"] = bias


def _mend(layer: Any) -> None:
    """Undo two changes that are made on the CPU, in bitsandbytes 0.51 with PEFT 0.22."""
    weight = layer.weight
    if (state := getattr(weight, "quant_state", None)) is not None:
        if getattr(state, "packing_format_for_cpu", False):
            layer.state_dict()  # This unpacks the weight, but may leave its scales transposed.
        if state.absmax.ndim == 2:
            state.absmax = state.absmax.t().flatten().float()
    elif getattr(weight, "CB", None) is not None and weight.SCB is None:
        weight.SCB = layer.state.SCB  # DoRA has rebuilt an 8-bit weight without its scales.


ADAPTERS.append(Adapter(_forward))
