"""Kernels as `halfwise::` ops, which is how a compiled graph can hold them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.kernels._observe import observers

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("halfwise", "DEF")


def graph_op(
    fake: Callable[..., Any],
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Like `observed`, but `torch.compile` records the kernel as the op `halfwise::<its name>`.

    The kernel's annotations give the op's schema. It must change no input, return only new tensors
    and draw no random numbers. Its first `Tensor` argument must be passed by position. `fake` takes
    the same arguments, and returns empty tensors with the results' shapes, types and strides.
    """

    def register(kernel: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        name = kernel.__name__
        _LIBRARY.define(
            torch.library.infer_schema(kernel, mutates_args=(), op_name=name),
            tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
        )
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"halfwise::{name}", fake, lib=_LIBRARY)
        op = getattr(torch.ops.halfwise, name).default
        first = [p.annotation for p in inspect.signature(kernel).parameters.values()].index(Tensor)
        traced = torch_tensors.TRACED_TYPES

        @functools.wraps(kernel)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            source: Any = args[first]
            if type(source) in traced and torch_tensors.is_compiled(source):
                return op(*args, **kwargs)
            return observers[-1](kernel, args, kwargs) if observers else kernel(*args, **kwargs)

        return call

    return register
