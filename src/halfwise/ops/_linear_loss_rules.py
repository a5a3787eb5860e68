"""`linear_cross_entropy`, ours and PyTorch's, and `linear_log_probs`, as ops under a policy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from halfwise._compat import torch_dispatch
from halfwise.kernels.linear_loss import chunk_rows
from halfwise.ops._floats import HALVES, half_type
from halfwise.ops._handlers import Context, General, Handler, Settings
from halfwise.ops._linear_loss import (
    Head,
    Labels,
    can_fuse,
    entropy_of,
    fused_log_probs,
    fused_loss,
)
from halfwise.ops._op import Op, provides
from halfwise.ops._wide import wide_linear
from halfwise.policy import Args, Kwargs, op_rules

_NO_INDEX = -(1 << 63)


def linear_cross_entropy(input: Tensor, weight: Tensor, target: Tensor, /, **options: Any) -> Any:
    """The formula. `options` are PyTorch's, with `scale` and `cap` as in `Head`."""
    if has_torch_function((input, weight, target)):
        tensors = input, weight, target
        return handle_torch_function(linear_cross_entropy, tensors, *tensors, **options)
    return _loss_of(_stock_logits(input, weight, options), weight, target, options)


def linear_log_probs(input: Tensor, weight: Tensor, index: Tensor, /, **options: Any) -> Any:
    """The formula. `options` are `linear_bias`, `scale`, `cap` and `entropy`."""
    if has_torch_function((input, weight, index)):
        tensors = input, weight, index
        return handle_torch_function(linear_log_probs, tensors, *tensors, **options)
    return _log_probs_of(_stock_logits(input, weight, options), index, options)


def follows_defaults(settings: Settings) -> bool:
    """Tell whether a policy leaves the ops inside a fused loss to their own rules."""
    ops = settings.ruling.ops if settings.ruling else {}
    allowed = {"linear": ("half", "wide"), "cross_entropy": ("float32",), "tanh": ("float32",)}
    is_usual = all(rule in allowed[name] for name in allowed for rule in op_rules(ops, name))
    return is_usual and settings.accumulate != "float64"


@provides("handler", "linear_cross_entropy linear_log_probs")
def _handler(op: Op, general: General, otherwise: Handler) -> Handler:
    if not follows_defaults(general.settings):
        return otherwise
    is_ours = op.func in (linear_cross_entropy, linear_log_probs)
    serve = _log_probs if op.func is linear_log_probs else _loss

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        if len(args) != 3 or not all(isinstance(arg, Tensor) for arg in args):
            return otherwise(args, kwargs, context)
        input, weight, target = args
        half = half_type(input)
        rule = general.chosen_rule(args, kwargs, half)
        # Only our own functions are fused where the policy does not ask for a half type.
        is_half = half is not None and rule not in ("float32", "follow")
        if not (is_ours or (is_half and input.ndim <= 2)) or not _are_factors(input, weight):
            return otherwise(args, kwargs, context)
        dtype = torch.promote_types(input.dtype, weight.dtype)
        if dtype != torch.float64:
            own = input.dtype if input.dtype in HALVES else weight.dtype
            dtype = half if half and is_half else torch.float32 if rule == "float32" else own
        is_small = input.numel() <= chunk_rows(weight.shape[0], input.is_cpu) * weight.shape[1]
        if dtype not in HALVES and input.dtype == weight.dtype == dtype and is_small:
            return otherwise(args, kwargs, context)  # This has stock PyTorch's bits.
        with torch_dispatch.without_autocast():
            factor = _narrowed(weight, dtype, general.settings.keeps_copies, context)
            head = _head(input.to(factor.dtype), weight, factor, kwargs)
            return serve(head, target, kwargs)

    return handler


def _are_factors(input: Tensor, weight: Tensor) -> bool:
    are_floats = input.is_floating_point() and weight.is_floating_point()
    return are_floats and input.ndim > 0 and weight.ndim == 2 and weight.numel() > 0


def _narrowed(weight: Tensor, dtype: torch.dtype, keeps: bool, context: Context) -> Tensor:
    if dtype == weight.dtype or dtype not in HALVES:
        return weight.to(dtype)
    factor = context.narrow(weight, dtype, keeps)
    return weight.float() if factor is None else factor


def _head(input: Tensor, weight: Tensor, factor: Tensor, options: Kwargs) -> Head:
    curve = options.get("scale", 1.0), options.get("cap", 0.0)
    return Head(input, weight, options.get("linear_bias"), factor, *curve)


def _loss(head: Head, target: Tensor, options: Kwargs) -> Tensor:
    ignore_index, reduction = options.get("ignore_index"), options.get("reduction", "mean")
    labels = Labels(
        target,
        options.get("weight"),
        -100 if ignore_index is None else ignore_index,
        options.get("label_smoothing", 0.0),
    )
    if reduction in ("none", "mean", "sum") and can_fuse(head, labels):
        return fused_loss(head, labels, reduction)
    return _loss_of(_wide_logits(head), head.weight, target, options)


def _log_probs(head: Head, index: Tensor, options: Kwargs) -> Any:
    if can_fuse(head, labels := Labels(index, None, _NO_INDEX)):
        results = fused_log_probs(head, labels, options["entropy"])
        return results if options["entropy"] else results[0]
    return _log_probs_of(_wide_logits(head), index, options)


def _wide_logits(head: Head) -> Tensor:
    return head.finish(wide_linear(head.input, head.factor, head.bias))


def _stock_logits(input: Tensor, weight: Tensor, options: Kwargs) -> Tensor:
    bias = options.get("linear_bias")
    logits = F.linear(input, weight.flatten(0, -2), None if bias is None else bias.flatten())
    return _head(input, weight, weight, options).finish(_at_least_float32(logits))


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _loss_of(logits: Tensor, weight: Tensor, target: Tensor, options: Kwargs) -> Tensor:
    rows, classes, ignore_index = (
        logits.shape[:-1],
        options.get("weight"),
        options.get("ignore_index"),
    )
    logits = logits.unflatten(-1, weight.shape[:-1])
    if target.is_floating_point():
        if ignore_index is not None:
            raise ValueError("ignore_index cannot be used with a target of probabilities.")
        target = target.to(logits.dtype)
    place = len(rows), min(len(rows), 1)  # The stock op wants the classes after the batch.
    return F.cross_entropy(
        logits.movedim(*place),
        target.movedim(*place) if target.is_floating_point() else target,
        None if classes is None else classes.to(logits.dtype),
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=options.get("reduction", "mean"),
        label_smoothing=options.get("label_smoothing", 0.0),
    )


def _log_probs_of(logits: Tensor, index: Tensor, options: Kwargs) -> Any:
    log_probs = logits.log_softmax(-1)
    chosen = log_probs.gather(-1, index.unsqueeze(-1)).squeeze(-1)
    return (chosen, entropy_of(log_probs)) if options["entropy"] else chosen
