"""Ops that are safe in half precision, with or without a policy.

Each takes `accumulate=`: `"float32"` (half tensors sum in float32, and float32 ones give stock
PyTorch's bits), `"float64"` (float32 tensors sum in float64 too) or `"native"` (stock kernels, with
one warning). The default is the policy in force, then `HALFWISE_ACCUMULATE`, then `"float32"`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise.ops import _gather
from halfwise.ops._compute import warn_native
from halfwise.policy import Policy
from halfwise.policy._choices import choose
from halfwise.policy._policy import accumulator
from halfwise.runtime._mode import current_scope, entered
from halfwise.runtime._scope import Rules, Scope

__all__ = ["cross_entropy", "embedding", "take"]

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
    if not -input.dim() <= dim < input.dim():
        raise IndexError(f"dim {dim} is out of range for a tensor of shape {tuple(input.shape)}.")
    index = _gather.as_index(index, input.device)
    return _call(accumulate, _gather.take, input, index, dim % input.dim(), mode)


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


def _call(
    accumulate: str | None, func: Callable[..., Tensor], *args: Any, rule: str | None = None
) -> Tensor:
    """Run `func` under the policy in force, or else under `rule`."""
    scope = current_scope()
    if accumulate is not None or scope is None:
        accumulate = accumulator(accumulate)
    if scope is None or scope.rules.policy.dtype == torch.float32:
        scope = scope or _NO_POLICY
        scope = scope._replace(rule=scope.rule or rule)
    if accumulate == "native":
        warn_native()
    with entered(scope._replace(accumulate=accumulate), None):
        return func(*args)
