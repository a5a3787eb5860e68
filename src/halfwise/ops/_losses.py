"""Cross-entropy straight from half logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.kernels.cross_entropy import cross_entropy_backward, cross_entropy_forward
from halfwise.ops._op import implements, provides
from halfwise.ops._rerun import needs_rerun, rerun_gradients

_LEAST_WIDE = 1 << 17


@implements(F.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """`F.cross_entropy` of half logits and class indices, in float32; else `NotImplemented`."""
    tensors = input, target, weight
    if not (
        (torch_tensors.is_ordinary(*tensors) or torch_tensors.is_compiled(*tensors))
        and input.dim() >= 2
        and input.numel()
        and target.dtype == torch.int64
        and target.shape == (input.shape[0], *input.shape[2:])
        and target.device == input.device
        and (weight is None or (weight.shape == input.shape[1:2] and not weight.requires_grad))
        and (size_average, reduce) == (None, None)
        and reduction in ("none", "mean", "sum")
        and 0 <= label_smoothing <= 1
    ):
        return NotImplemented  # The stock op serves the rarer forms, and words the errors.
    logits = input if input.dim() == 2 else input.movedim(1, -1).flatten(0, -2)
    classes = target.reshape(-1)
    weight = None if weight is None else weight.float()
    losses = _CrossEntropy.apply(logits, classes, weight, ignore_index, label_smoothing)
    if reduction == "none":
        return losses.view(target.shape)
    if reduction == "sum":
        return losses.sum()
    counted = classes != ignore_index
    shares = counted if weight is None else weight[classes * counted] * counted
    return losses.sum() / shares.sum()


@provides("wide_kernel", F.cross_entropy)
def _of_wide_logits(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A wide output layer's logits are float32, and the stock op would make two more such."""
    is_large = torch_tensors.likely_size(input) >= _LEAST_WIDE
    return cross_entropy(input, *args, **kwargs) if is_large else NotImplemented


def _row_alignment(logits: Tensor) -> int:
    """cuBLAS's fast kernels need aligned rows, so Inductor pads those of an odd vocabulary.

    It cannot pad an op's result. In eager code, a hook may count on a contiguous gradient.
    """
    is_compiled = logits.is_cuda and torch_tensors.is_compiled(logits)
    # These are Inductor's own figures, so the gradient's rows are as far apart as the logits'.
    return 64 if is_compiled and torch_tensors.likely_size(logits[0]) > 1024 else 1


class _CrossEntropy(torch.autograd.Function):
    """The loss of each row."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int,
        smoothing: float,
    ) -> Tensor:
        ctx.options = ignore_index, smoothing
        losses, stats = cross_entropy_forward(logits, target, weight, *ctx.options)
        ctx.save_for_backward(logits, stats, target, weight)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, stats, target, weight = ctx.saved_tensors
        if not needs_rerun(grad):
            options = *ctx.options, _row_alignment(logits)
            result = cross_entropy_backward(grad, logits, stats, target, weight, *options)
            return result, None, None, None, None
        ignore_index, smoothing = ctx.options

        def losses(wide: Tensor) -> Tensor:
            return F.cross_entropy(
                wide, target, weight, None, ignore_index, None, "none", smoothing
            )

        return tuple(rerun_gradients(losses, [logits], ctx.needs_input_grad, [grad]))
