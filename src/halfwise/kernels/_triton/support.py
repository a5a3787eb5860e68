"""Decides whether Triton serves a device, and says why not."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfwise._core import warn
from halfwise.kernels._dispatch import reference_chosen
from halfwise.kernels._tensors import tracing

# The tests make it "cpu", for Triton's interpreter.
DEVICE_TYPE = "cuda"

_PLAIN = (Tensor, torch.nn.Parameter)
_failures: dict[torch.device, str] = {}
_warned = False


@functools.cache
def locator(device: torch.device) -> Callable[[Tensor], int]:
    """Return a function that gives a tensor's address on the device, or 0 if it has none there."""

    def address(tensor: Tensor) -> int:
        if type(tensor) not in _PLAIN or tensor.device != device or tensor.is_neg():
            return 0
        try:
            return tensor.data_ptr()
        except RuntimeError:  # Sparse tensors and the wrappers of torch.func have no storage.
            return 0

    return address


def kernels_on(family: str, device: torch.device) -> Any:
    """Return the `gpu` module of a package, or None. Call it with work in hand, as it may warn."""
    if device.type != DEVICE_TYPE or tracing() or reference_chosen() or torch.version.hip:
        return None
    if problem := _problem(device):
        give_up(device, problem)
        return None
    return sys.modules[f"{family}.gpu"]


def kernels_for(family: str, first: Tensor, *others: Tensor | None) -> Any:
    """Return the `gpu` module of a package if it can serve these tensors, else None."""
    device = first.device
    if device.type != DEVICE_TYPE or tracing():
        return None
    address = locator(device)
    readable = all(address(tensor) for tensor in (first, *others) if tensor is not None)
    return kernels_on(family, device) if readable else None


def give_up(device: torch.device, problem: str) -> None:
    """Leave a device to the reference from now on."""
    global _warned
    _failures[device] = problem
    if not _warned:
        _warned = True
        warn(
            f"halfwise's GPU kernels cannot run on {device} ({problem}), so slower PyTorch code "
            "runs in their place. They need Triton, a C compiler, Python's headers and compute "
            "capability 8.0. Provide those, or set HALFWISE_KERNELS=reference to accept this."
        )


def summary(error: Exception) -> str:
    """Return an error in one line. Triton's own start with a listing, and end with the cause."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1][:300]}"


def describe(index: int = 0) -> str:
    """Return what the tensors on a GPU use: `Triton 3.6.0`, or `reference (why)`.

    To find out, it compiles and runs a small kernel.
    """
    if reference_chosen():
        return "reference (chosen by HALFWISE_KERNELS)"
    if torch.version.hip:
        return "reference (the Triton kernels are not used on ROCm)"
    if DEVICE_TYPE == "cuda" and not 0 <= index < torch.cuda.device_count():
        return "reference (there is no such GPU)"
    device = torch.device("cuda", index) if DEVICE_TYPE == "cuda" else torch.device(DEVICE_TYPE)
    problem = _problem(device) or _load().probe(device)
    return f"reference ({problem})" if problem else f"Triton {_load().VERSION}"


def _problem(device: torch.device) -> str | None:
    return _failures.get(device) or _obstacle(device)


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    on_gpu = device.type == "cuda"
    if on_gpu and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "its compute capability is {}.{}".format(*capability)
    try:
        launch = _load()
    except Exception as error:  # A broken or mismatched Triton can raise anything.
        return summary(error)
    # The interpreter would follow the device's addresses in host memory.
    return "TRITON_INTERPRET is set" if on_gpu and launch.INTERPRETED else None


@functools.cache
def _load() -> Any:
    """Import every family's Triton code, and return the module that launches it."""
    for path in Path(__file__).parents[1].glob("*/gpu.py"):
        importlib.import_module(f"halfwise.kernels.{path.parent.name}.gpu")
    return importlib.import_module("halfwise.kernels._triton.launch")
