"""What PyTorch would give to cuDNN and to its fused attention, which a CPU build leaves out."""

from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._prims_common import suggest_memory_format
from torch.backends.cudnn import rnn

from halfwise._compat import torch_kernels

aten = torch.ops.aten


def install(library: torch.library.Library) -> None:
    library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    library.impl("lstm.input", _lstm, "AutogradCUDA")
    for name in "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss":
        if hasattr(aten, name):
            library.impl(name, lambda *_: False, "AutogradCUDA")
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # Layers leave their weights apart.
    torch._fused_sdp_choice = lambda *args, **kwargs: 1
    torch_kernels._cudnn_state_size = lambda input, training: 0
    rnn.get_cudnn_mode = lambda name: 0
    torch._use_cudnn_rnn_flatten_weight = lambda: True
    torch._cudnn_rnn_flatten_weight = _pack


def _attention(query, key, value, mask=None, dropout=0.0, is_causal=False, **options):
    scale = options.get("scale")
    if mask is None:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout, is_causal, scale=scale)[0]
    if mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    mask = mask.expand(*query.shape[:3], key.shape[2])
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, mask, True, dropout, is_causal, scale=scale)[0]


def _pack(weights: list[Tensor], *_: Any) -> Tensor:
    block = weights[0].new_zeros(sum(map(Tensor.numel, weights)))
    for weight, part in zip(weights, block.split([w.numel() for w in weights]), strict=True):
        weight.set_(part.view_as(weight).copy_(weight))
    return block


def _lstm(input, states, weights, has_biases, *options):
    if torch.is_autocast_enabled("cuda"):  # It casts the weights straight into one block.
        half = torch.get_autocast_dtype("cuda")
        weights[0].new_zeros(sum(map(Tensor.numel, weights)), dtype=half)
        input, *states = (tensor.to(half) for tensor in (input, *states))
        weights = [weight.to(half) for weight in weights]
    return _Lstm.apply(options, input, *states, *weights)


class _Lstm(torch.autograd.Function):
    """One launch each way, with no values."""

    @staticmethod
    def forward(ctx, options, input, hidden, cell, *weights):
        ctx.save_for_backward(input, hidden, cell, *weights)
        output = input.new_empty(*input.shape[:2], hidden.shape[2] * (1 + options[3]))
        return _from([input, hidden, cell, *weights], [output, hidden, cell])

    @staticmethod
    def backward(ctx, *grads):
        return None, *_from([*grads, *ctx.saved_tensors], ctx.saved_tensors)


def _from(inputs, like):
    results = [torch.empty_like(tensor) for tensor in like]
    torch.ops.simulated.cudnn_rnn(inputs, out=results)
    return tuple(results)


def _convolution(input, weight, *options):
    return aten.convolution(input, weight, *options).contiguous(
        memory_format=_layout(input, weight)
    )


def _convolution_backward(grad, input, weight, bias_shape, *options):
    layout = _layout(input, weight)
    grads = [torch.empty_like(tensor, memory_format=layout) for tensor in (input, weight)]
    grads.append(grad.new_empty(grad.shape[1]))
    return tuple(each if wanted else None for each, wanted in zip(grads, options[-1], strict=True))


def _layout(*tensors: Tensor) -> torch.memory_format:
    layouts = {*map(suggest_memory_format, tensors)} - {torch.contiguous_format}
    return layouts.pop() if layouts else torch.contiguous_format


def _batch_norm(input, *_):
    return torch.empty_like(input), *(input.new_empty(input.shape[1]).float() for _ in range(2))


def _batch_norm_backward(grad, input, *options):
    grads = _batch_norm(input)
    return tuple(each if wanted else None for each, wanted in zip(grads, options[-1], strict=True))


def _ctc_loss(log_probs, targets, input_lengths, target_lengths, *_):
    length, batch, _ = log_probs.shape
    return log_probs.new_empty(batch), log_probs.new_empty(
        batch, length, 2 * max(target_lengths) + 1
    )


# Results whose shape, type or layout on the meta device is missing, or is not CUDA's.
SHAPES = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.native_batch_norm.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten._ctc_loss.default: _ctc_loss,
    aten._ctc_loss_backward.default: lambda grad, log_probs, *_: torch.empty_like(log_probs),
}
# Values for ops that the CPU has no kernel for.
FORMULAS = {
    aten.mm.dtype: lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    **{
        op.default: decomposition_table[op.default]
        for op in (
            aten.cudnn_batch_norm,
            aten.cudnn_batch_norm_backward,
            aten._fused_rms_norm,
            aten._fused_rms_norm_backward,
        )
    },
}
