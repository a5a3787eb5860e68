"""Attention on the CPU, where the stock half kernel is slow, and unfused if it has dropout."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise import _torch, _torch_kernels, kernels
from halfwise.kernels._reference import attention as formula
from halfwise.ops import _products
from halfwise.ops._elementwise import chance_for, is_chance, keep_scale
from halfwise.ops._rerun import counted, needs_rerun, rerun_gradients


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
    tensors = query, key, value, *(() if attn_mask is None else (attn_mask,))
    if not (
        _torch.is_ordinary(*tensors)
        and all(tensor.is_cpu for tensor in tensors)
        and is_chance(dropout_p)
        and (dropout_p or _products.widens("scaled_dot_product_attention", query))
        and isinstance(scale, float | int | None)
        and kernels.active() != "reference"
    ):
        return NotImplemented
    given = query, key, value, attn_mask
    is_unbatched = query.dim() == 3 and all(tensor.dim() <= 3 for tensor in tensors)
    if is_unbatched:
        query, key, value = query[None], key[None], value[None]
    if not kernels.attention_fits(query, key, value, attn_mask):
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
        kernels.draw_mask(keep, 1 - dropout_p)
    scale = query.shape[3] ** -0.5 if scale is None else float(scale)
    plan = kernels.Attention(scale, keep_scale(dropout_p), bool(is_causal))
    result = _Attention.apply(query, key, value, attn_mask, keep, plan)
    result = result.squeeze(0) if is_unbatched else result
    # The result has the query's layout only where the stock op would fuse. Users `view` it.
    if result.is_contiguous() or _torch_kernels.fuses_attention(given, enable_gqa=enable_gqa):
        return result
    return result.contiguous()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.plan = arguments
        ctx.save_for_backward(*tensors)
        return counted(kernels.attention_forward, formula.forward, ctx.plan, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, mask, keep = saved = ctx.saved_tensors
        if needs_rerun(grad):
            function = functools.partial(formula.forward, ctx.plan, mask=mask, keep=keep)
            return tuple(rerun_gradients(function, inputs, ctx.needs_input_grad, [grad]))
        with _torch.without_autocast():
            grads = counted(kernels.attention_backward, formula.backward, ctx.plan, grad, *saved)
        return *grads, None, None, None


KERNELS = {F.scaled_dot_product_attention: attention}
