"""Smooth activation functions, whose stock higher derivatives are chains of half ops.

Those chains round at each link, and overflow in the tails: GELU's squares its input, and so gives
NaN from 256 on in float16. The stock results and first derivatives are sound, and are kept.

Most calls get a node of ours. That would cost a step that is bound by its host a few percent, so a
bfloat16 GELU or SiLU, which does not overflow, keeps the stock node until a pass builds a graph.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from halfwise._compat import torch_autograd, torch_tensors
from halfwise.kernels.gelu import gelu as gelu_kernel
from halfwise.ops._floats import HALVES, wants_gradient
from halfwise.ops._gated import note_source
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Op, implements, provides
from halfwise.ops._rerun import needs_rerun, rerun_gradients
from halfwise.ops._shortcuts import plain_rule
from halfwise.ops._widen import widened
from halfwise.policy import Args, Kwargs

aten = torch.ops.aten
# The stock kernel is as exact, and is faster on fewer values than this.
_LEAST_GELU = 1 << 15


class _Parts(NamedTuple):
    result: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor, Tensor], Tensor]  # It takes the result's gradient, then the input.
    formula: Callable[[Tensor], Tensor]  # For float32, with every derivative finite.
    can_wait: bool = False  # Whether `refine_activations` knows the stock node.


class _Activation(torch.autograd.Function):
    """With `original`, which is a copy of the input, it works in place."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, parts: _Parts, original: Tensor | None) -> Tensor:
        ctx.parts = parts
        result = parts.result(input)
        if original is None:
            ctx.activation = parts.result
            ctx.save_for_backward(input)
            note_source(result, parts.result, input)
        else:
            ctx.save_for_backward(original)
            ctx.mark_dirty(input)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input,) = ctx.saved_tensors
        if needs_rerun(grad):
            return *rerun_gradients(ctx.parts.formula, [input], [True], [grad]), None, None
        return ctx.parts.gradient(grad, input), None, None


class _Gelu(_Activation):
    """The same, on our CPU kernel."""


_activation = torch_autograd.direct_apply(_Activation)


def _run(input: Tensor, parts: _Parts, in_place: bool = False) -> Any:
    if input.dtype not in HALVES or not torch.is_grad_enabled():
        return NotImplemented
    can_wait = parts.can_wait and _can_wait(input, in_place)
    if not can_wait and input.requires_grad and torch_tensors.is_ordinary(input):
        return _activation(input, parts, input.clone() if in_place else None)
    # Compiled code has no double backward, but `torch.func` has.
    if not torch_tensors.is_transforming():
        return NotImplemented
    result = parts.formula(input.float()).to(input.dtype)
    return input.copy_(result) if in_place else result


def _can_wait(input: Tensor, in_place: Any) -> bool:
    """A checkpoint would hide the stock node's input, and a write to a view the node itself."""
    return (
        input.dtype is torch.bfloat16
        and torch_autograd.top_saved_tensor_hooks() is None
        and not (in_place and torch_tensors.viewed(input) is not input)
    )


def _with_relu_tails(function: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Far from 0 these functions are ReLU to float32's last bit, and their formulas overflow."""
    is_far = (input > 30) | (input < -200)
    return torch.where(is_far, input.relu(), function(input.masked_fill(is_far, 0)))


def _like_relu(function: Any, gradient: Any, **options: Any) -> _Parts:
    function, gradient = (functools.partial(f, **options) for f in (function, gradient))
    formula = functools.partial(_with_relu_tails, function)
    return _Parts(function, gradient, formula, can_wait=function.func is not F.mish)


def _on_kernel(approximate: str) -> _Parts:
    return _GELU[approximate]._replace(
        result=lambda input: gelu_kernel(input, approximate),
        gradient=lambda grad, input: gelu_kernel(input, approximate, grad),
    )


_GELU = {a: _like_relu(F.gelu, aten.gelu_backward.default, approximate=a) for a in ("none", "tanh")}
_OWN_GELU = {approximate: _on_kernel(approximate) for approximate in _GELU}


@implements(F.gelu, aten.gelu, aten.gelu.default)
def gelu(input: Tensor, *args: Any, approximate: Any = "none", **kwargs: Any) -> Any:
    """`F.gelu` of a half tensor, or `NotImplemented`."""
    if args or kwargs or approximate not in ("none", "tanh") or input.dtype not in HALVES:
        return NotImplemented
    is_large = input.is_cpu and torch_tensors.likely_size(input) >= _LEAST_GELU
    if is_large and (torch_tensors.is_ordinary(input) or torch_tensors.is_compiled(input)):
        return _Gelu.apply(input, _OWN_GELU[approximate], None)
    return _run(input, _GELU[approximate])


def _register(function: Callable[..., Tensor], name: str, parts: _Parts) -> None:
    in_place = parts._replace(result=functools.partial(function, inplace=True))

    @implements(function, getattr(aten, name), getattr(aten, name).default)
    def kernel(input: Tensor, inplace: Any = False) -> Any:
        return _run(input, in_place if inplace else parts, inplace)


_SILU = _like_relu(F.silu, aten.silu_backward.default)
_register(F.silu, "silu", _SILU)
_register(F.mish, "mish", _like_relu(F.mish, aten.mish_backward.default))


def refine_activations(nodes: Iterable[Node]) -> list[Any]:
    """Hook the stock nodes among these, for a pass that builds a graph. Return the handles."""
    kinds = torch_autograd.GeluNode, torch_autograd.SiluNode
    return [node.register_hook(_gradient_again) for node in nodes if type(node) in kinds]


def _gradient_again(
    found: tuple[Tensor | None], grads: tuple[Tensor | None]
) -> tuple[Tensor] | None:
    node, (grad,) = torch_autograd.running_node(), grads
    if grad is None or found[0] is None or grad.dtype not in HALVES or not torch.is_grad_enabled():
        return None
    if (input := torch_autograd.saved_input(node)) is None:
        return None
    is_gelu = type(node) is torch_autograd.GeluNode
    parts = _GELU[torch_autograd.gelu_form(node)] if is_gelu else _SILU
    (wide,) = rerun_gradients(parts.formula, [input], [True], [grad])
    return None if wide is None else (wide.to(grad.dtype),)


@implements(F.glu)
def _glu(input: Tensor, dim: int = -1) -> Any:
    function = functools.partial(F.glu, dim=dim)
    gradient = functools.partial(aten.glu_backward.default, dim=dim)
    return _run(input, _Parts(function, gradient, function))


@provides("handler", F.silu)
def _silu_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """Most calls need nothing now, and torch's autocast does nothing to them."""

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        if args[0].dtype is torch.float32 or (
            _can_wait(args[0], kwargs.get("inplace")) and not torch_tensors.is_transforming()
        ):
            return op.func(*args, **kwargs)
        return otherwise(args, kwargs, context)

    return handler if plain_rule(general) == "follow" else otherwise


def _in_float32(function: Callable[[Tensor], Tensor], input: Tensor) -> Any:
    """Serve a function that is too rare to deserve more."""
    if input.dtype not in HALVES or not wants_gradient([input]):
        return NotImplemented
    return widened(function, (input,), {}, result=input.dtype)


_RARE = [
    getattr(home, n) for home in (torch, Tensor) for n in ("atan", "arctan", "asinh", "arcsinh")
]
for _function in F.logsigmoid, *_RARE:
    implements(_function)(functools.partial(_in_float32, _function))
