"""Looking up a private name, so that halfwise still imports on a PyTorch that has dropped it."""

import pkgutil
from typing import Any, Literal, NoReturn

import torch

Feature = Literal["a policy", "torch.compile", "an audit", "converting a module"]

# Each name that this PyTorch lacks, with the feature that must not start without it.
MISSING: dict[str, Feature | None] = {}


def private(path: str, fallback: Any = None, needed_by: Feature | None = None) -> Any:
    """Return what `path` names, or else `fallback`, or else a class that raises when it is called.

    A name that is only compared with would never raise, so it gives the feature that needs it.
    """
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        MISSING[path] = needed_by

    def refuse(*_: object, **__: object) -> NoReturn:
        raise _lacking(path, needed_by or "this call")

    return type("Missing", (), {"__new__": refuse}) if fallback is None else fallback


def require(feature: Feature) -> None:
    """Raise if this PyTorch lacks a name that the feature needs."""
    for path, needed_by in MISSING.items():
        if needed_by == feature:
            raise _lacking(path, feature)


def _lacking(path: str, what: str) -> RuntimeError:
    return RuntimeError(
        f"For {what}, halfwise needs {path}, which PyTorch {torch.__version__} does not have. "
        "Upgrade halfwise, or install a PyTorch from 2.11 to 2.14."
    )
