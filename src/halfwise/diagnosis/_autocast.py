"""Giving an op the autocast state that it would have had with no audit.

A dispatch mode runs with autocast off. That is right for most ops, whose casts are already made.
But some have no rule of their own, and call ops that do.
"""

import contextlib
import dis
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import enable_reentrant_dispatch

from halfwise._compat import torch_dispatch
from halfwise.diagnosis._ops import Op

_DEVICES = {"cpu": "CPU", "cuda": "CUDA"}
# Kernels that call products. In inference mode any op may, as none is taken apart beforehand.
_CALL_PRODUCTS = (
    "transformer_encoder_layer_fwd",
    "trilinear",
    "affine_grid_generator",
    "linalg_pinv",
)
# Ops that call one of those, and that on some device have a rule, which switches autocast off.
_WRAPPERS = {"trilinear": "bilinear", "linalg_pinv": "pinverse"}


def lost_devices(func: Any, op: Op) -> list[str]:
    """Return the devices whose autocast should reach the ops inside this one."""
    if op.name not in _CALL_PRODUCTS and (op.moves or not torch.is_inference_mode_enabled()):
        return []
    if (wrapper := _WRAPPERS.get(op.name)) and _is_called_as(wrapper):
        func = getattr(torch.ops.aten, wrapper).default
    with enable_reentrant_dispatch():
        return [device for device in _without_rule(func) if torch.is_autocast_enabled(device)]


def is_on() -> bool:
    """Tell whether the op that a mode is handling was called under autocast."""
    if not torch_dispatch.autocast_depth():
        return False
    with enable_reentrant_dispatch():
        return any(map(torch.is_autocast_enabled, _DEVICES))


@contextlib.contextmanager
def restored(devices: list[str]) -> Iterator[None]:
    for device in devices:
        torch.set_autocast_enabled(device, True)
    try:
        yield
    finally:
        for device in devices:
            torch.set_autocast_enabled(device, False)


@functools.cache
def is_composite(func: Any) -> bool:
    """Tell whether an op is nothing but calls of others."""
    has_own = any(torch_dispatch.has_kernel(func, key) for key in _DEVICES.values())
    return not has_own and torch_dispatch.has_kernel(func, "CompositeImplicitAutograd")


@functools.cache
def _without_rule(func: Any) -> list[str]:
    return [
        name
        for name, key in _DEVICES.items()
        if not torch_dispatch.has_kernel(func, f"Autocast{key}")
    ]


def _is_called_as(name: str) -> bool:
    """Tell whether the running call spells this name. A mode never sees a wrapper itself."""
    if (frame := torch_dispatch.dispatching_frame()) is None:
        return False
    steps = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    # The function's name is loaded by an instruction that lies inside the call's own text.
    return any(step.argval == name and _start(step) >= _start(steps[-1]) for step in steps)


def _start(step: dis.Instruction) -> tuple[int, int]:
    place = step.positions
    return (place.lineno or 0, place.col_offset or 0) if place else (0, 0)
