"""Kernels as `halfwise::` ops, which is how a compiled graph can hold them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._observe import observers

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("halfwise", "DEF")


def graph_op(
    fake: Callable[..., Any], takes_any_strides: bool = False
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Like `observed`, but `torch.compile` records the kernel as the op `halfwise::<its name>`.

    The kernel's annotations give the op's schema. It must change no input, return only new tensors
    and draw no random numbers. Its first `Tensor` argument must be passed by position. A named
    tuple may come first of all, and the op takes its fields.

    `fake` takes the same arguments, and returns empty tensors with the results' shapes, types and
    strides. Where the CPU falls back to a reference, its results are copied to those strides.

    With `takes_any_strides`, Inductor hands over its tensors as it has laid them out, with no copy.
    The results' strides must then not depend on theirs.

    Inductor lowers a backward graph late, and caches it without our version. So once an op is
    released, give it a new name if its results' strides change.
    """
    layout = torch.Tag.flexible_layout if takes_any_strides else torch.Tag.needs_exact_strides

    def register(kernel: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        kinds = [p.annotation for p in inspect.signature(kernel).parameters.values()]
        first, plan = kinds.index(Tensor), kinds[0] if hasattr(kinds[0], "_fields") else None

        def run(*args: Any, **kwargs: Any) -> Any:
            results = kernel(*args, **kwargs)
            if args[first].is_cpu and kernels_for(args[first]) is None:
                return _in_layout(fake(*args, **kwargs), results)
            return results

        op = _define(kernel, plan, run, fake, layout)
        traced = torch_tensors.TRACED_TYPES

        @functools.wraps(kernel)
        def call(*args: Any, **kwargs: Any) -> Any:
            if type(args[first]) in traced and torch_tensors.is_compiled(args[first]):
                return op(*args[0], *args[1:], **kwargs) if plan else op(*args, **kwargs)
            return observers[-1](kernel, args, kwargs) if observers else kernel(*args, **kwargs)

        return call

    return register


def _define(
    kernel: Any, plan: Any, run: Callable[..., Any], fake: Callable[..., Any], layout: torch.Tag
) -> Any:
    name, signature = kernel.__name__, inspect.signature(kernel)
    if plan is not None:
        fields = [
            field.replace(annotation=list[int]) if field.annotation == tuple[int, ...] else field
            for field in inspect.signature(plan).parameters.values()
        ]
        signature = signature.replace(parameters=fields + [*signature.parameters.values()][1:])
        run, fake = _taking_fields(plan, run), _taking_fields(plan, fake)
    vars(run)["__signature__"] = signature
    _LIBRARY.define(
        torch.library.infer_schema(run, mutates_args=(), op_name=name),
        tags=(torch.Tag.pt2_compliant_tag, layout),
    )
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"halfwise::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.halfwise, name).default


def _taking_fields(plan: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    count = len(plan._fields)

    def call(*args: Any, **kwargs: Any) -> Any:
        fields = (tuple(field) if isinstance(field, list) else field for field in args[:count])
        return function(plan(*fields), *args[count:], **kwargs)

    return call


def _in_layout(empty: Any, result: Any) -> Any:
    if not isinstance(result, Tensor):
        return type(result)(map(_in_layout, empty, result))
    return result if result.stride() == empty.stride() else empty.copy_(result)
