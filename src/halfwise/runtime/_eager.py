"""Keeping `torch.compile` out of the runtime, which it cannot trace."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from halfwise._errors import warn

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `torch.compiler.disable`, without importing the compiler for those who don't use it."""

    def uncompiled(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        warn_uncompiled()
        return function(*args, **kwargs)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(uncompiled)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


@functools.cache
def warn_uncompiled() -> None:
    """Say, once, that compiling gains nothing."""
    warn("torch.compile cannot trace a halfwise policy, so the code under it runs uncompiled.")
