"""Layers that are given a few rows in inference, as when a token is generated.

On the CPU, the stock kernel then takes several times as long as reading the weight does.
"""

from typing import Any

from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_autograd, torch_tensors
from halfwise.kernels.few_rows import few_rows, few_rows_again, reference
from halfwise.ops._rerun import counted

_MOST_ROWS = 8
# A smaller weight is read in less time than this module's Python takes.
_LEAST_WEIGHTS = 1 << 16


def has_few_rows(left: Tensor, right: Tensor, flips: bool) -> bool:
    """Tell whether `left @ right` is such a product. If `flips`, `right` is transposed."""
    if not (left.is_cpu and torch_tensors.is_ordinary(left, right) and right.ndim == 2):
        return False
    shape = right.shape
    depth = shape[flips]
    return (
        shape[0] * shape[1] >= _LEAST_WEIGHTS
        and depth > 1
        and 0 < left.numel() <= _MOST_ROWS * depth
        and torch_autograd.is_inference()
    )


def multiply_few(left: Tensor, right: Tensor, bias: Tensor | None, flips: bool) -> Any:
    """Return such a product with a half weight and bias, or `NotImplemented`."""
    if (result := few_rows_again(left, right, bias, flips)) is not None:
        return result
    depth, columns = right.shape[:: -1 if flips else 1]
    is_served = (
        (left.ndim == 2 or (flips and left.ndim > 2))
        and left.shape[-1] == depth
        and right.is_cpu
        and (right.is_contiguous() or right.t().is_contiguous())
        and (bias is None or (bias.shape, bias.dtype, bias.is_cpu) == ((columns,), right.dtype, 1))
        and torch_tensors.is_ordinary(bias)
        and kernels.active() in ("avx512", "avx2")  # Elsewhere it has not been timed.
    )
    return counted(few_rows, reference, left, right, bias, flips) if is_served else NotImplemented
