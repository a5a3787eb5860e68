"""Loads the binary and chooses which kernels run."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from halfwise._core import is_set, suggest, warn
from halfwise.kernels._tensors import addressable, tracing

_VARIABLE = "HALFWISE_KERNELS"
_TINY = 1 << 11
_NAMES = ("avx512", "avx2", "portable", "reference")


def _load() -> tuple[Any, str | None]:
    try:
        return importlib.import_module("halfwise.kernels._native"), None
    except ImportError as error:
        return None, str(error)


binary, _load_error = _load()
_usable: dict[str, Any] = {k.name: k for k in binary.usable_kernels()} if binary else {}
_best = next(iter(_usable), "reference")
best = _usable.get(_best)
_has_variable = is_set(_VARIABLE)
_chosen: str | None = None
_warned = False


def load_error() -> str | None:
    """Return why the binary did not load, or None if it did."""
    return _load_error


def instruction_sets() -> list[str]:
    """Return the native kernels that this machine can run, best first."""
    return list(_usable)


def native_calls() -> int:
    """Return how many times this process has called a native kernel."""
    return binary.calls() if binary else 0


def active() -> str:
    """Return the kernels in use on the CPU: an instruction set, or `"reference"`."""
    return _choice() or _best


def are_forced() -> bool:
    """Tell whether kernels were asked for by name. They then serve the smallest tensors too."""
    return _chosen is not None or (_has_variable() and _choice() is not None)


def is_tiny(size: int) -> bool:
    """Tell whether stock ops would serve this many elements sooner than our Python could start."""
    return size < _TINY and not are_forced()


def reference_chosen() -> bool:
    """Return whether the reference was asked for, which turns off the GPU's kernels too."""
    return _choice() == "reference"


@contextlib.contextmanager
def use(name: str) -> Iterator[None]:
    """Run the named kernels, in every thread, until the block ends."""
    global _chosen
    previous, _chosen = _chosen, _parse(name, "kernels.use()")
    try:
        yield
    finally:
        _chosen = previous


def native_kernels() -> Any:
    """Return the native kernels in use, or None. Call it with CPU work in hand, as it may warn."""
    global _warned
    if binary is None and not _warned and not _choice():
        _warned = True
        warn(
            f"halfwise's compiled kernels did not load ({_load_error}), so slower PyTorch code "
            f"runs in their place. Reinstall halfwise, or set {_VARIABLE}=reference to accept this."
        )
    return _usable.get(_choice() or _best)


def kernels_for(*tensors: Tensor) -> Any:
    """Return the native kernels if they can serve these tensors, else None."""
    return native_kernels() if not tracing() and all(map(addressable, tensors)) else None


def _choice() -> str | None:
    if _chosen:
        return _chosen
    value = os.environ[_VARIABLE].strip() if _has_variable() else ""
    return _parse(value, _VARIABLE) if value else None


def _parse(value: str, source: str) -> str:
    name = value.lower()
    if name in _usable or name == "reference":
        return name
    if name not in _NAMES:
        problem = f"which is unknown.{suggest(name, _NAMES)}"
    elif binary is None:
        problem = f"but the compiled kernels did not load ({_load_error})."
    else:
        problem = "which this machine cannot run."
    valid = ", ".join([*_usable, "reference"])
    raise ValueError(f"{source} asks for {value!r}, {problem} Choose from: {valid}.")
