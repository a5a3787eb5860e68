"""Attention on the CPU, where the stock half kernel is slow, and unfused if it has dropout."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_autograd, torch_dispatch, torch_kernels, torch_tensors
from halfwise.kernels.attention import (
    Attention,
    AttentionLaunch,
    attention_backward,
    attention_fits,
    attention_forward,
    reference as formula,
)
from halfwise.kernels.dropout import draw_mask
from halfwise.ops import _products
from halfwise.ops._elementwise import chance_for, is_chance, keep_scale, traced_mask
from halfwise.ops._floats import half_type
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Op, implements, provides
from halfwise.ops._rerun import counted, needs_rerun, rerun_gradients
from halfwise.ops._shortcuts import plain_rule
from halfwise.policy import Args, Kwargs

_NAME = "scaled_dot_product_attention"
_NUMBERS = {bool, int, float, type(None)}
_LAUNCHES = kernels.Memo()
# On so few queries, the stock kernel's second derivative costs more to provide than it gains.
_SMALL = 1 << 12


@implements(F.scaled_dot_product_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Any:
    """`F.scaled_dot_product_attention`, or `NotImplemented`."""
    options = dropout_p, is_causal, scale, enable_gqa
    native = attn_mask is None and {*map(type, options)} <= _NUMBERS and kernels.routine_kernels()
    form, places = kernels.survey((query, key, value)) if native else (None, None)
    launch = form and _LAUNCHES.get((form, options))
    if launch and (not dropout_p or chance_for(query, dropout_p) == dropout_p):
        keep = None
        if dropout_p:
            keep = draw_mask(query.new_empty(launch.scores, dtype=torch.bool), 1 - dropout_p)
        result = _apply_attention(query, key, value, keep, launch, native, places)
        return _laid_out(result, (query, key, value, None), enable_gqa)
    tensors = query, key, value, *(() if attn_mask is None else (attn_mask,))
    is_eager = torch_tensors.is_ordinary(*tensors)
    if not (
        (is_eager or torch_tensors.is_compiled(*tensors))
        and all(tensor.is_cpu for tensor in tensors)
        and is_chance(dropout_p)
        and (dropout_p or _is_slow_in_half(query) or (is_eager and query.numel() <= _SMALL))
        and isinstance(scale, float | int | None)
        and kernels.active() != "reference"
    ):
        return NotImplemented
    given = query, key, value, attn_mask
    is_unbatched = query.dim() == 3 and all(tensor.dim() <= 3 for tensor in tensors)
    if is_unbatched:
        query, key, value = query[None], key[None], value[None]
    if not attention_fits(query, key, value, attn_mask):
        return NotImplemented
    if key.shape[1] not in (1, query.shape[1]) and not enable_gqa:
        return NotImplemented
    if attn_mask is not None:
        if is_causal or attn_mask.requires_grad or attn_mask.dtype not in (torch.bool, query.dtype):
            return NotImplemented
        if attn_mask.dtype == torch.bool:
            attn_mask = query.new_full(attn_mask.shape, -math.inf).masked_fill_(attn_mask, 0)
    keep, dropout_p = None, dropout_p and chance_for(query, dropout_p)
    if dropout_p:
        keep = query.new_empty((*query.shape[:3], key.shape[2]), dtype=torch.bool)
        keep = (draw_mask if is_eager else traced_mask)(keep, 1 - dropout_p)
    scale = int(query.shape[3]) ** -0.5 if scale is None else float(scale)
    plan = Attention(scale, keep_scale(dropout_p), bool(is_causal))
    result = _Attention.apply(query, key, value, attn_mask, keep, plan)
    if form and not is_unbatched and dropout_p == options[0] and (form, options) not in _LAUNCHES:
        _LAUNCHES[form, options] = AttentionLaunch.again(plan, *given, keep)
    return _laid_out(result.squeeze(0) if is_unbatched else result, given, enable_gqa)


def _laid_out(result: Tensor, given: tuple[Any, ...], enable_gqa: Any) -> Tensor:
    """The result has the query's layout only where the stock op would fuse. Users `view` it."""
    if result.is_contiguous():
        return result
    if type(result) not in torch_tensors.TRACED_TYPES:
        is_fused = torch_kernels.fuses_attention(given, enable_gqa=enable_gqa)
    else:  # A traced tensor cannot be asked that. The compiler drops this unused call.
        query, key, value = (tensor.detach() for tensor in given[:3])
        stock = F.scaled_dot_product_attention(query, key, value, given[3], enable_gqa=enable_gqa)
        is_fused = not stock.is_contiguous()
    return result if is_fused else result.contiguous()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.plan = arguments
        ctx.save_for_backward(*tensors)
        return counted(attention_forward, formula.forward, ctx.plan, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, ctx.plan, grad, *ctx.saved_tensors), None, None, None


class _RepeatedAttention(torch.autograd.Function):
    """A call whose form has been checked before."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        query, key, value, keep, ctx.launch, native, places = arguments
        ctx.save_for_backward(query, key, value, keep)
        return ctx.launch.forward(native, query, places, keep)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        launch, (*inputs, keep) = ctx.launch, ctx.saved_tensors
        native = not torch.is_grad_enabled() and kernels.routine_kernels()
        form, places = kernels.survey((grad, *inputs, keep), 1) if native else (None, None)
        if form in launch.backward_forms:
            grads = launch.backward(native, form, places, inputs)
        else:
            grads = _gradients(ctx, launch.plan, grad, *inputs, None, keep)
            if form:
                launch.learn_backward(grad, *inputs, None, keep)
        return *grads, None, None, None, None


_apply_attention = torch_autograd.direct_apply(_RepeatedAttention)


def _gradients(ctx: Any, plan: Attention, grad: Tensor, *saved: Any) -> Any:
    *inputs, mask, keep = saved
    if needs_rerun(grad):
        function = functools.partial(formula.forward, plan, mask=mask, keep=keep)
        return rerun_gradients(function, inputs, ctx.needs_input_grad[:3], [grad])
    with torch_dispatch.without_autocast():
        return counted(attention_backward, formula.backward, plan, grad, *saved)


@provides("handler", F.scaled_dot_product_attention)
def _handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """With no float mask to take care of, cast the three inputs and go straight to the kernel."""
    if plain_rule(general) != "half":
        return otherwise

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        inputs = args[:3]
        if len(args) == 3 and kwargs.get("attn_mask") is None and {*map(type, inputs)} == {Tensor}:
            half = half_type(inputs[0]) if inputs[0].is_cpu else None
            is_plain = {t.dtype for t in inputs} <= {half, torch.float32} and len(
                {*map(id, inputs)}
            ) == 3
            if half and is_plain and not torch_tensors.is_watched() and inputs[0].numel() <= _SMALL:
                args = tuple([t if t.dtype is half else t.to(dtype=half) for t in inputs])
                if (result := attention(*args, **kwargs)) is not NotImplemented:
                    return result
        return otherwise(args, kwargs, context)

    return handler


def _is_slow_in_half(query: Tensor) -> bool:
    """Without matrix tiles, a CPU's half attention is slower than its float32 attention."""
    return query.is_cpu and not (
        "amx_tile" in torch_kernels.cpu_features() and _products.cpu_multiplies(query.dtype)
    )


@provides("widens", _NAME)
def _widens(op: Op, query: Tensor) -> bool:
    return _is_slow_in_half(query)


@provides("mask", _NAME)
def _mask(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return op.argument(args, kwargs, "attn_mask")


@provides("drops", _NAME)
def _drops(op: Op, args: Args, kwargs: Kwargs) -> bool:
    return bool(kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
