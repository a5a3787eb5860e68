"""An output layer and its loss as one autograd node, which never holds all the logits."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_autograd, torch_dispatch, torch_tensors
from halfwise.kernels.linear_loss import linear_loss
from halfwise.ops._huge_pages import cast_gradient
from halfwise.ops._rerun import needs_rerun, rerun_gradients


class Head(NamedTuple):
    """The logits `scale * (input @ weight.T + bias)`, or `cap * tanh` of that unless `cap` is 0."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    # The weight's values in the input's type. The gradient passes them by, so it is never rounded.
    factor: Tensor
    scale: float = 1.0
    cap: float = 0.0

    def finish(self, product: Tensor) -> Tensor:
        """Return the logits, given the linear layer's result."""
        product = product if self.scale == 1 else product * self.scale
        return product.tanh() * self.cap if self.cap else product


class Labels(NamedTuple):
    target: Tensor
    weight: Tensor | None = None
    ignore_index: int = -100
    smoothing: float = 0.0


def can_fuse(head: Head, labels: Labels) -> bool:
    """Tell whether the kernel takes these. Stock ops serve the rarer forms, and word the errors."""
    (input, weight, bias, *_), (target, classes, _, smoothing) = head, labels
    tensors = input, weight, bias, target, classes
    return bool(
        (torch_tensors.is_ordinary(*tensors) or torch_tensors.is_compiled(*tensors))
        and input.is_floating_point()
        and weight.ndim == 2
        and input.shape[-1:] == weight.shape[1:]
        and input.numel()
        and weight.numel()
        and target.dtype == torch.int64
        and target.shape == input.shape[:-1]
        and all(t is None or t.device == input.device for t in tensors)
        and all(t is None or t.shape == weight.shape[:1] for t in (bias, classes))
        and not (classes is not None and classes.requires_grad)
        and 0 <= smoothing <= 1
    )


def fused_loss(head: Head, labels: Labels, reduction: str) -> Tensor:
    """Return `F.cross_entropy` of the head's logits, whose classes are the last dimension."""
    losses, _ = _apply(head, labels, reduction != "none", False)
    if reduction != "mean":
        return losses if reduction == "sum" else losses.view(labels.target.shape)
    target, classes = labels.target, labels.weight
    counted = target != labels.ignore_index
    total = (counted if classes is None else classes.to(losses)[target * counted] * counted).sum()
    # With nothing to count, the stock op's loss is NaN and its gradient zero.
    return (losses / total.masked_fill(total == 0, 1)).masked_fill(total == 0, torch.nan)


def fused_log_probs(head: Head, labels: Labels, with_entropy: bool) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities of the targets, and each row's entropy if that is asked for."""
    losses, entropy = _apply(head, labels, False, with_entropy)
    shape = labels.target.shape
    return -losses.view(shape), entropy.view(shape) if with_entropy else entropy


def entropy_of(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(-1)


def _apply(head: Head, labels: Labels, is_summed: bool, with_entropy: bool) -> Any:
    classes = None if labels.weight is None else labels.weight.to(_wide(head.input))
    # A sum's gradient is known up to a factor, so forward can compute it while it has the logits.
    # A checkpoint is meant to hold nothing until backward.
    looks_ahead = is_summed and torch.is_grad_enabled()
    looks_ahead = looks_ahead and not torch_autograd.top_saved_tensor_hooks()
    return _LinearLoss.apply(
        head.weight,
        head.input.reshape(-1, head.input.shape[-1]),
        head.bias,
        (head.factor.detach(), labels.target.reshape(-1), classes),
        (labels.ignore_index, float(labels.smoothing), float(head.scale), float(head.cap)),
        (is_summed, with_entropy, looks_ahead),
    )


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


class _LinearLoss(torch.autograd.Function):
    """Each row's loss, or their sum; and each row's entropy, or an empty tensor."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        rows: Tensor,
        bias: Tensor | None,
        constants: tuple[Tensor, Tensor, Tensor | None],
        options: tuple[int, float, float, float],
        form: tuple[bool, bool, bool],
    ) -> tuple[Tensor, Tensor]:
        (factor, target, classes), (is_summed, with_entropy, looks_ahead) = constants, form
        ctx.needs = [ctx.needs_input_grad[place] for place in (1, 0, 2)]
        looks_ahead = looks_ahead and any(ctx.needs)
        wants = [with_entropy, *(need and looks_ahead for need in ctx.needs)]
        ones = rows.new_ones(rows.shape[0], dtype=_wide(rows)) if looks_ahead else None
        losses, entropy, *grads = linear_loss(
            rows, factor, wants, bias, target, classes, *options, ones, None
        )
        ctx.save_for_backward(rows, weight, bias, factor, target, classes)
        ctx.options, ctx.with_entropy, ctx.dtype = options, with_entropy, weight.dtype
        ctx.ahead = grads if looks_ahead else None
        ctx.set_materialize_grads(False)
        return losses.sum() if is_summed else losses, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None) -> tuple[Any, ...]:
        rows, _, bias, factor, target, classes = ctx.saved_tensors
        # They are scaled in place, so a second backward pass has to compute them again.
        grads, ctx.ahead = ctx.ahead, None
        grad = rows.new_zeros((), dtype=_wide(rows)) if grad is None else grad
        grad_entropy = grad_entropy if ctx.with_entropy else None
        each = grad.expand(rows.shape[0])
        if needs_rerun(grad, grad_entropy):
            by_rows, by_weight, by_bias = _by_stock_ops(ctx, each, grad_entropy)
            return by_weight, by_rows, by_bias, None, None, None
        if grads is not None:
            is_eager = torch_tensors.is_ordinary(grad)
            grads = [found.mul_(grad) if is_eager else found * grad for found in grads]
        else:
            is_idle = each == 0 if grad_entropy is None else (each == 0) & (grad_entropy == 0)
            target = target.masked_fill(is_idle, ctx.options[0])
            problem: Any = bias, target, classes, *ctx.options, each, grad_entropy
            grads = linear_loss(rows, factor, [False, *ctx.needs], *problem)[2:]
        by_rows, by_weight, by_bias = (
            g if n else None for g, n in zip(grads, ctx.needs, strict=True)
        )
        if by_weight is not None and by_weight.dtype == ctx.dtype:
            by_weight = cast_gradient(ctx, by_weight)
        return by_weight, by_rows, by_bias, None, None, None


def _by_stock_ops(ctx: Any, grad: Tensor, grad_entropy: Tensor | None) -> list[Tensor | None]:
    """Return gradients that have a graph of their own. This does hold the logits."""
    rows, weight, bias, factor, target, classes = ctx.saved_tensors
    ignore_index, smoothing, scale, cap = ctx.options
    head = Head(rows, weight, bias, factor, scale, cap)

    def formula(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rounded = weight + (factor - weight).detach()
        logits = head.finish(F.linear(rows, rounded, bias))
        losses = F.cross_entropy(
            logits, target, classes, None, ignore_index, None, "none", smoothing
        )
        return losses, losses if grad_entropy is None else entropy_of(logits.log_softmax(-1))

    inputs = [rows, weight] if bias is None else [rows, weight, bias]
    with torch_dispatch.without_autocast():
        return rerun_gradients(formula, inputs, ctx.needs, [grad, grad_entropy])
