"""The derivatives of every norm: a kernel for the first, and float32 ops for the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_autograd, torch_dispatch, torch_tensors
from halfwise.kernels.normalise import (
    ChannelNorm,
    NormLaunch,
    RowNorm,
    graph,
    norm_backward,
    norm_forward,
)
from halfwise.ops._norm_blocks import second_derivative
from halfwise.ops._norm_formulas import Formulas

_LAUNCHES = kernels.Memo()


def repeated(options: Any, *tensors: Any) -> Tensor | None:
    """Run a norm whose form and options `normalise` has seen; else return `None`.

    The tensors are the input, weight, bias, running mean and running variance.
    """
    if native := kernels.routine_kernels():
        form, places = kernels.survey(tensors, 1)
        if form and (launch := _LAUNCHES.get((form, options))):
            if torch.is_grad_enabled():
                return _apply_norm(*tensors[:3], launch, native, places)
            return launch.forward(native, places, torch.empty_like(tensors[0]))[0]
    return None


def normalise(
    plan: RowNorm | ChannelNorm,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Tensor, Tensor] | None = None,
    options: Any = None,
) -> Tensor:
    """Run a norm whose arguments have been checked. With `options`, `repeated` knows it after."""
    if type(input) in torch_tensors.TRACED_TYPES:
        return _in_graph(plan, input, weight, bias, running)
    with torch_dispatch.without_autocast():
        if torch.is_grad_enabled() and (
            input.requires_grad
            or (weight is not None and weight.requires_grad)
            or (bias is not None and bias.requires_grad)
        ):
            result: Tensor = _Norm.apply(input, weight, bias, plan, running)
        else:
            result = norm_forward(plan, input, weight, bias, running)[0]
    if options is not None and input.is_cpu and kernels.routine_kernels():
        tensors: Any = input, weight, bias, *(running or (None, None))
        if (form := kernels.survey(tensors)[0]) and (form, options) not in _LAUNCHES:
            _LAUNCHES[form, options] = NormLaunch.again(plan, *tensors)
    return result


def _in_graph(plan: Any, input: Tensor, weight: Any, bias: Any, running: Any) -> Any:
    if isinstance(plan, ChannelNorm) and not plan.training:
        return NotImplemented  # It sums nothing, so the compiler can fuse it away.
    flat = graph.FlatPlan.of(plan)
    out, *updated = _TracedNorm.apply(input, weight, bias, flat, *(running or (None, None)))
    for old, new in zip(running or (), updated, strict=False):
        old.copy_(new)
    return out


class _TracedNorm(torch.autograd.Function):
    """Also returns the new running statistics. A graph has no second derivative."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Any, bias: Any, flat: Any, *running: Any) -> Any:
        out, mean, rstd, *updated = graph.norm_forward(flat, input, weight, bias, *running)
        ctx.flat = flat
        ctx.save_for_backward(input, weight, mean, rstd)
        ctx.mark_non_differentiable(*updated)
        return out, *updated

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        wanted = [*ctx.needs_input_grad[:3]]
        input, weight, mean, rstd = ctx.saved_tensors
        grads = graph.norm_backward(ctx.flat, grad, input, weight, mean, rstd, wanted)
        return *(g if w else None for g, w in zip(grads, wanted, strict=True)), None, None, None


class _Norm(torch.autograd.Function):
    """Autograd casts each gradient that this returns to its tensor's type."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, plan: Any, running: Any
    ) -> Tensor:
        out, mean, rstd = norm_forward(plan, input, weight, bias, running)
        ctx.plan = plan
        ctx.save_for_backward(input, weight, mean, rstd)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, ctx.plan, grad, ctx.saved_tensors), None, None


class _RepeatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Any, _: Any, launch: Any, native: Any, places: Any
    ) -> Any:
        out, mean, rstd = launch.forward(native, places, torch.empty_like(input))
        ctx.launch = launch
        ctx.save_for_backward(input, weight, mean, rstd)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        launch, saved = ctx.launch, ctx.saved_tensors
        native = not torch.is_grad_enabled() and kernels.routine_kernels()
        form, places = kernels.survey((grad, *saved), 1) if native else (None, None)
        if form and form == launch.backward_form:
            grads = launch.backward(
                native, places, torch.empty_like(saved[0]), ctx.needs_input_grad
            )
        else:
            grads = _gradients(ctx, launch.plan, grad, saved)
            if form:
                launch.learn_backward(grad, *saved)
        return *grads, None, None, None


_apply_norm = torch_autograd.direct_apply(_RepeatedNorm)


def _gradients(ctx: Any, plan: Any, grad: Tensor, saved: Any) -> Any:
    wanted = ctx.needs_input_grad[:3]
    if not torch_tensors.is_ordinary(grad):
        with torch_dispatch.without_autocast():
            return Formulas(plan, grad, *saved).first(wanted)
    if torch.is_grad_enabled():
        return _NormGradient.apply(grad, *saved, plan, wanted)
    input, weight, mean, rstd = saved
    return norm_backward(plan, grad, input, weight, mean, rstd, wanted)


class _NormGradient(torch.autograd.Function):
    """The backward pass as one op, so that its parts' derivatives are summed in float32."""

    @staticmethod
    def forward(
        ctx: Any,
        grad: Tensor,
        input: Tensor,
        weight: Tensor | None,
        mean: Tensor | None,
        rstd: Tensor,
        plan: Any,
        wanted: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, input, weight, mean, rstd)
        return tuple(norm_backward(plan, grad, input, weight, mean, rstd, wanted))

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch_dispatch.without_autocast():
            wanted = ctx.needs_input_grad[:3]
            grads = second_derivative(ctx.plan, ctx.saved_tensors, directions, wanted)
        return *grads, None, None, None, None
