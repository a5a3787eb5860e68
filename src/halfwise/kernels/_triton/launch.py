"""Compiles and launches kernels, on their tensors' device and its current stream."""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from halfwise.kernels._triton import support

VERSION = triton.__version__
# Triton drops a device_assert unless it is debugging, and then checks every integer sum too.
WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}


@triton.jit
def _set_one(out: tl.tensor) -> None:
    tl.store(out, 1)


INTERPRETED = not isinstance(_set_one, triton.JITFunction)


class Launch(NamedTuple):
    """One run of a kernel."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    """All of them, constants included."""
    options: Mapping[str, Any]
    """For the compiler."""


def run(device: torch.device, *launches: Launch) -> bool:
    """Run all of the launches in order, or none if one does not compile. Return which it was."""
    problem = _attempt(device, launches)
    if problem:
        support.give_up(device, problem)
    return not problem


def probe(device: torch.device) -> str | None:
    """Return why a trivial kernel cannot run, or None if it can."""
    out = torch.empty(1, dtype=torch.int32, device=device)
    return _attempt(device, [Launch(_set_one, 1, (out,), {})])


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the device is the current one."""
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(device)


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)


def power_of_two(count: int) -> int:
    """Return the least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def _attempt(device: torch.device, launches: Sequence[Launch]) -> str | None:
    with current(device):
        try:
            ready = [_load(launch) for launch in launches]
        except Exception as error:  # From Triton's compiler, the C compiler or the driver.
            return support.summary(error)
        for start in ready:
            start()
    return None


def _load(launch: Launch) -> Callable[[], None]:
    kernel, programs, arguments, options = launch
    grid = (programs, 1, 1)
    if not INTERPRETED:
        options = {"enable_fp_fusion": True, **options}  # Newer Tritons warn if it is left out.
        kernel = kernel.warmup(*arguments, grid=grid, **options)
    # Indexing a compiled kernel builds its launcher and loads it on the device.
    return functools.partial(kernel[grid], *arguments)
