"""Ops that are safe in half precision, with or without a policy.

Most take `accumulate=`: `"float32"` (half tensors sum in float32, and float32 ones give stock
PyTorch's bits), `"float64"` (float32 tensors sum in float64 too) or `"native"` (stock kernels, with
one warning). The default is the policy in force, then `HALFWISE_ACCUMULATE`, then `"float32"`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from halfwise._compat.torch_compile import at_trace_time, never_a_frame
from halfwise.ops import (
    as_index,
    beyond_length,
    linear_cross_entropy as fused_cross_entropy,
    linear_log_probs as fused_log_probs,
    take_along,
    tempered_log_softmax,
    tempered_softmax,
    warn_native,
)
from halfwise.policy import Policy, accumulator, choose
from halfwise.runtime import (
    Rules,
    Scope,
    compiler,
    current_scope,
    entered,
)

__all__ = [
    "batch_norm",
    "cross_entropy",
    "embedding",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_softmax",
    "norm",
    "rms_norm",
    "softmax",
    "take",
]

_NO_POLICY = Scope(Rules(Policy("float32", accumulate="float32")), strict=False)


def take(
    input: Tensor,
    index: Tensor,
    dim: int = 0,
    *,
    mode: str = "raise",
    accumulate: str | None = None,
) -> Tensor:
    """Return the slices of `input` along `dim` that `index` names.

    The result's shape is `input.shape[:dim] + index.shape + input.shape[dim + 1:]`.

    Args:
        index: of any shape; integers, or floats that are whole numbers.
        mode: for an index out of range. `"raise"`: an `IndexError`, though negative ones count
            from the end. `"clip"`: the nearest end. `"wrap"`: the index modulo the size.

    Example:
        >>> take(torch.tensor([10.0, 20.0, 30.0]), torch.tensor([-1, 4]), mode="wrap")
        tensor([30., 20.])
    """
    mode = choose("mode", mode, ("raise", "clip", "wrap"))
    index = as_index(index, input.device)
    return _call(accumulate, take_along, input, index, _dimension(input, dim), mode)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    accumulate: str | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding`, with a gradient that does not stall on frequent rows."""
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    return _call(accumulate, F.embedding, input, weight, *options)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    accumulate: str | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`. Half logits are not copied, and give a float32 loss."""
    options = weight, size_average, ignore_index, reduce, reduction, label_smoothing
    return _call(accumulate, F.cross_entropy, input, target, *options, rule="float32")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Return the cross-entropy of a linear layer's logits, without holding them or rounding them.

    The products have half operands under a policy, or if `input` or `linear_weight` is half. The
    loss is then float32. The other arguments are those of `torch.nn.functional.cross_entropy`.

    Args:
        input: of shape `(..., features)`.
        linear_weight: of shape `(classes, features)`.
        target: class indices, of shape `(...)`. A row whose target is ignored costs nothing.
        ignore_index: -100 if it is `None`.
        softcap: if given, the logits are `softcap * tanh(logits / softcap)`.

    Example:
        >>> linear_cross_entropy(torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([3, -100]))
        tensor(1.3863)
    """
    options = _head_options(input, linear_weight, linear_bias, 1.0, softcap)
    options.update(weight=weight, reduction=reduction, ignore_index=ignore_index)
    tensors = input, linear_weight, target
    return _call(None, fused_cross_entropy, *tensors, label_smoothing=label_smoothing, **options)


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
) -> Any:
    """Return the log-probability that a linear layer's logits give each of `index`.

    Types and memory are as for `linear_cross_entropy`. Backward computes the logits again.

    Args:
        index: one class for each row of `input`.
        temperature: divides the logits, after any `softcap`.
        entropy: if true, the result is a pair, whose second tensor has each row's entropy.

    Example:
        >>> linear_log_probs(torch.ones(1, 8), torch.zeros(4, 8), torch.tensor([3]), entropy=True)
        (tensor([-1.3863]), tensor([1.3863]))
    """
    options = _head_options(input, linear_weight, linear_bias, temperature, softcap)
    index = as_index(index, input.device).long()
    if linear_weight.dim() != 2 or index.shape != input.shape[:-1]:
        raise ValueError(
            f"An input of shape {tuple(input.shape)} needs a weight with two dimensions and an "
            f"index of shape {tuple(input.shape[:-1])}, not {tuple(linear_weight.shape)} and "
            f"{tuple(index.shape)}."
        )
    return _call(None, fused_log_probs, input, linear_weight, index, entropy=entropy, **options)


def _head_options(
    input: Tensor, weight: Tensor, bias: Tensor | None, temperature: float, softcap: float | None
) -> dict[str, Any]:
    for name, value in ("temperature", temperature), ("softcap", 1 if softcap is None else softcap):
        if isinstance(value, Tensor) or not 0 < value < math.inf:
            raise ValueError(f"{name} must be a finite number above zero, not {value!r}.")
    if weight.dim() < 2 or input.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear_weight must have the shape (classes, features), for an input of shape "
            f"(..., features). They have {tuple(weight.shape)} and {tuple(input.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError(
            f"linear_bias must have shape {tuple(weight.shape[:-1])}, not {tuple(bias.shape)}."
        )
    if softcap is None:
        return {"linear_bias": bias, "scale": 1 / temperature}
    return {"linear_bias": bias, "scale": 1 / softcap, "cap": softcap / temperature}


def softmax(
    input: Tensor,
    dim: int = -1,
    *,
    temperature: float | Tensor = 1.0,
    length: Tensor | Sequence[int] | int | None = None,
    dtype: torch.dtype | None = None,
    accumulate: str | None = None,
) -> Tensor:
    """Return `exp(input / temperature)`, divided by its sum along `dim`.

    Args:
        temperature: a finite number above zero, or a tensor, which may be learned.
        length: how many leading entries of each row count; the rest give 0, and get no gradient.
            Its shape is the input's without `dim`, or the leading dimensions of that.
        dtype: the result's type. A narrower one only rounds the result.

    Example:
        >>> softmax(torch.zeros(2, 3), length=torch.tensor([2, 1]))
        tensor([[0.5000, 0.5000, 0.0000],
                [1.0000, 0.0000, 0.0000]])
    """
    return _softmax(tempered_softmax, 0.0, input, dim, temperature, length, dtype, accumulate)


def log_softmax(
    input: Tensor,
    dim: int = -1,
    *,
    temperature: float | Tensor = 1.0,
    length: Tensor | Sequence[int] | int | None = None,
    dtype: torch.dtype | None = None,
    accumulate: str | None = None,
) -> Tensor:
    """Return the logarithm of `softmax`. Entries beyond `length` give `-inf`."""
    options = temperature, length, dtype, accumulate
    return _softmax(tempered_log_softmax, -math.inf, input, dim, *options)


def norm(
    input: Tensor,
    ord: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    accumulate: str | None = None,
) -> Tensor:
    """Return `sum(abs(input) ** ord) ** (1 / ord)` over `dim`, by default over all elements.

    Args:
        ord: as for `torch.linalg.vector_norm`.
        dtype: the result's type. Ask for float32 if the norm of float16 values may pass 65,504.
    """
    wide = _holding_both(input, dtype)
    result = _call(accumulate, torch.linalg.vector_norm, input, ord, dim, keepdim, dtype=wide)
    return result if dtype is None else result.to(dtype)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    accumulate: str | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`. The result has the input's type."""
    options = running_mean, running_var, weight, bias, training, momentum, eps
    return _call(accumulate, F.batch_norm, input, *options)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    accumulate: str | None = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`. The result has the input's type."""
    options = running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    return _call(accumulate, F.instance_norm, input, *options)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    accumulate: str | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`. The result has the input's type."""
    return _call(accumulate, F.group_norm, input, num_groups, weight, bias, eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    accumulate: str | None = None,
) -> Tensor:
    """`torch.nn.functional.layer_norm`. The result has the input's type."""
    return _call(accumulate, F.layer_norm, input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    accumulate: str | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`. The result has the input's type."""
    return _call(accumulate, F.rms_norm, input, normalized_shape, weight, eps)


def _softmax(
    func: Callable[..., Tensor],
    blank: float,
    input: Tensor,
    dim: int,
    temperature: float | Tensor,
    length: Any,
    dtype: torch.dtype | None,
    accumulate: str | None,
) -> Tensor:
    if not isinstance(temperature, Tensor) and not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be above zero and finite, not {temperature!r}.")
    wide = _holding_both(input, dtype)
    mask = None
    if length is not None:
        dim = _dimension(input, dim)
        mask = beyond_length(length, input, dim)
        if isinstance(temperature, Tensor):
            # Dividing -inf by it would make its gradient NaN.
            dtype = dtype or input.dtype
            exact = input.to(torch.promote_types(wide or input.dtype, torch.float32))
            input, temperature, wide = exact.masked_fill(mask, 0.0) / temperature, 1.0, None
        # A row of nothing but -inf would give NaN.
        input = input.masked_fill(mask, -math.inf).masked_fill_(mask.all(dim, keepdim=True), 0.0)
    result = _call(accumulate, func, input, dim, temperature, dtype=wide)
    result = result if dtype is None else result.to(dtype)
    return result if mask is None else result.masked_fill(mask, blank)


def _dimension(input: Tensor, dim: int) -> int:
    if not -input.dim() <= dim < input.dim():
        raise IndexError(f"dim {dim} is out of range for a tensor of shape {tuple(input.shape)}.")
    return dim % input.dim()


def _holding_both(input: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    """Return the `dtype` to ask a stock op for, which would round its input to a narrower one."""
    if dtype is None:
        return None
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
    return torch.promote_types(input.dtype, dtype)


@never_a_frame
def _call(
    accumulate: str | None,
    func: Callable[..., Tensor],
    *args: Any,
    rule: str | None = None,
    **kwargs: Any,
) -> Tensor:
    """Run `func` under the policy in force, or else under `rule`."""
    if is_dynamo_compiling():
        _begin(accumulate, rule)
        with compiler().block():
            return compiler().traced_op(func, args, kwargs)
    with entered(_scope_for(current_scope(), accumulate, rule), None):
        return func(*args, **kwargs)


def _scope_for(scope: Scope | None, accumulate: str | None, rule: str | None) -> Scope:
    if accumulate is not None or scope is None:
        accumulate = accumulator(accumulate)
    if scope is None or scope.rules.policy.dtype == torch.float32:
        scope = scope or _NO_POLICY
        scope = scope._replace(rule=scope.rule or rule)
    if accumulate == "native":
        warn_native()
    return scope._replace(accumulate=accumulate)


@at_trace_time
def _begin(accumulate: str | None, rule: str | None) -> None:
    trace = compiler().current_trace()
    trace.guard_default_accumulator()
    compiler().begin(_scope_for(trace.scope, accumulate, rule), None)
