"""Letting an audit see the native kernels, which PyTorch's dispatcher does not."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# While there is one, the last is called in a kernel's place: with it, and its arguments.
observers: list[Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]] = []


def observed(kernel: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(kernel)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return observers[-1](kernel, args, kwargs) if observers else kernel(*args, **kwargs)

    return call
