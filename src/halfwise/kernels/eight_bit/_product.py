"""The product of two quantised operands, on PyTorch's 8-bit kernels and within their limits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_kernels
from halfwise._core import has_arithmetic, type_name
from halfwise.kernels import _triton
from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels._memory import empty
from halfwise.kernels._tensors import TYPE_CODES, address_or_null
from halfwise.kernels.eight_bit import reference
from halfwise.kernels.eight_bit._passes import FAMILY, check_vector

# An int32 holds the sum of this many products of int8 values, whatever they are.
_DEEPEST = 1 << 17
# On the CPU, a half result's 32-bit sums are made a band of rows at a time, to bound their memory.
_BAND_ROWS, _BAND_SUMS = 1024, 1 << 22
# On CUDA, `_int_mm` needs over 16 rows and columns in eights, and `_scaled_mm` columns in sixteens.
_CUDA_STEP = 32


def _new_product(left: Tensor, _: Tensor, right: Tensor, *others: Any) -> Tensor:
    return left.new_empty((left.shape[0], right.shape[0]), dtype=others[-1])


@graph_op(_new_product)
def multiply(
    left: Tensor,
    left_scales: Tensor,
    right: Tensor,
    right_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return `left @ right.T + bias` in `dtype`, for operands and scales from `quantise`."""
    _check(left, left_scales, right, right_scales, bias, dtype)
    left_scales, right_scales = left_scales.contiguous(), right_scales.contiguous()
    bias = None if bias is None else bias.contiguous()
    if not left.is_cpu:
        return _on_device(left, left_scales, right, right_scales, bias, dtype)
    rows, columns = left.shape[0], right.shape[0]
    out = empty((rows, columns), dtype)
    is_wide = dtype == torch.float32  # Its sums are scaled where they lie.
    bands = 1 if is_wide else rows // max(_BAND_ROWS, _BAND_SUMS // columns)
    whole = left, left_scales, out
    parts = zip(*(t.chunk(bands) for t in whole), strict=True) if bands > 1 else [whole]
    for part, scales, to in parts:
        sums = _sums(part, right, to.view(torch.int32) if is_wide else None)
        _rescale(sums, scales, right_scales, bias, to)
    return out


def _on_device(
    left: Tensor,
    left_scales: Tensor,
    right: Tensor,
    right_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    rows, columns = left.shape[0], right.shape[0]
    is_native = has_arithmetic(left.device, left.dtype)
    if is_native:
        left, right = _padded(left), _padded(right)
    is_whole = (left.shape[0], right.shape[0]) == (rows, columns)
    # Every version's `_scaled_mm` can scale the rows and columns of a bfloat16 result itself.
    if is_native and is_whole and left.dtype != torch.int8 and dtype == torch.bfloat16:
        bias = None if bias is None else bias.to(dtype)
        scales = left_scales.view(rows, 1), right_scales.view(1, columns)
        return torch_kernels.scaled_mm(left, right.t(), *scales, bias, out_dtype=dtype)
    out = left.new_empty((rows, columns), dtype=dtype)
    _rescale(_sums(left, right)[:rows, :columns], left_scales, right_scales, bias, out)
    return out


def _padded(values: Tensor) -> Tensor:
    """Return the values with dense rows, and with rows of zeros up to a size that CUDA takes."""
    if extra := -values.shape[0] % _CUDA_STEP:
        values = F.pad(values.view(torch.uint8), (0, 0, 0, extra)).view(values.dtype)
    return values.contiguous()


def _sums(left: Tensor, right: Tensor, room: Tensor | None = None) -> Tensor:
    """Return `left @ right.T` in int32 or float32. The CPU may put int32 sums in `room`."""
    if not has_arithmetic(left.device, left.dtype):
        with torch_dispatch.without_autocast():
            return torch.mm(left.float(), right.float().t())
    if left.dtype != torch.int8:
        one = left.new_ones((), dtype=torch.float32)
        return torch_kernels.scaled_mm(left, right.t(), one, one, out_dtype=torch.float32)
    if left.shape[1] > _DEEPEST:
        parts = zip(left.split(_DEEPEST, 1), right.split(_DEEPEST, 1), strict=True)
        return torch.stack([_sums(a, b).float() for a, b in parts]).sum(0)
    if not left.is_cpu:
        return torch_kernels.int_mm(left, right.t())
    room = empty((left.shape[0], right.shape[0]), torch.int32) if room is None else room
    return torch_kernels.int_mm(left, right.t(), out=room)


def _rescale(
    sums: Tensor, row_scales: Tensor, column_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    inputs = sums, row_scales, column_scales, bias
    if (gpu := _triton.kernels_for(FAMILY, *inputs)) and gpu.rescale(*inputs, out):
        return
    if kernels := kernels_for(out, sums, row_scales, column_scales, out if bias is None else bias):
        source = (sums := sums.contiguous()).data_ptr(), sums.dtype == torch.int32, *sums.shape
        result = TYPE_CODES[out.dtype], out.data_ptr()
        places = map(address_or_null, inputs[1:])
        kernels.rescale(*source, *places, *result, torch.get_num_threads())
    else:
        out.copy_(reference.rescale(*inputs, out.dtype))


def _check(
    left: Tensor,
    left_scales: Tensor,
    right: Tensor,
    right_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> None:
    if left.dtype != right.dtype or left.dtype not in reference.LARGEST or dtype not in TYPE_CODES:
        types = " and ".join(map(type_name, (left.dtype, right.dtype)))
        raise TypeError(f"{types} have no 8-bit product in {type_name(dtype)}")
    is_matched = left.ndim == right.ndim == 2 and left.shape[1] == right.shape[1]
    if not (is_matched and left.numel() and right.numel()) or left.shape[1] % reference.BLOCK:
        shapes = f"{tuple(left.shape)} and {tuple(right.shape)}"
        raise ValueError(f"operands must have rows of equally many whole blocks, not {shapes}")
    check_vector("left_scales", left_scales, left.shape[0])
    check_vector("right_scales", right_scales, right.shape[0])
    if bias is not None:
        check_vector("bias", bias, right.shape[0])
