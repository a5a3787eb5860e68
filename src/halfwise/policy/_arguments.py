"""Finding an op's argument by name, however the call passed it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from halfwise._compat import torch_dispatch
from halfwise.policy._names import catalogue

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_Signature = list[tuple[str, bool, Any]]  # (name, keyword only, default) for each argument

# PyTorch's built-in functions also take these names, for NumPy's sake.
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input"}


def with_torch_names(kwargs: Kwargs) -> Kwargs:
    """Return `kwargs` with `dim` for `axis`, and so on."""
    if kwargs.keys().isdisjoint(_NUMPY_NAMES):
        return kwargs
    renamed = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
    return renamed if len(renamed) == len(kwargs) else kwargs


def argument(op: str, func: Callable[..., Any], args: Args, kwargs: Kwargs, name: str) -> Any:
    """Return the value that a call of `func` gives `name`; `None` if it has no such argument."""
    if name in kwargs:
        return kwargs[name]
    if name in (renamed := with_torch_names(kwargs)):
        return renamed[name]
    for signature in _signatures(op, func):
        for position, (other, keyword_only, default) in enumerate(signature):
            if other == name:
                return args[position] if position < len(args) and not keyword_only else default
    return None


def argument_names(op: str) -> set[str]:
    """Return the argument names of every spelling of an op."""
    functions = catalogue().get(op, [])
    return {name for f in functions for signature in _signatures(op, f) for name, _, _ in signature}


@functools.cache
def _signatures(op: str, func: Callable[..., Any]) -> list[_Signature]:
    if inspect.isfunction(func) and not hasattr(func, "__wrapped__"):
        parameters = inspect.signature(func).parameters.values()
        if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
            return [[(p.name, p.kind is p.KEYWORD_ONLY, p.default) for p in parameters]]
    own_name = getattr(func, "__name__", op).partition(".")[0]
    return [*torch_dispatch.aten_signatures(own_name)] or [*torch_dispatch.aten_signatures(op)]
