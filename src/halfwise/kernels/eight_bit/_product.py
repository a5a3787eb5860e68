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
from halfwise.kernels.eight_bit._passes import FAMILY, dense_vector
from halfwise.kernels.eight_bit.reference import Scaling

# An int32 holds the sum of this many products of int8 values, whatever they are.
_DEEPEST = 1 << 17
# On the CPU, a half result's 32-bit sums are made a band of rows at a time, to bound their memory.
_BAND_ROWS, _BAND_SUMS = 1024, 1 << 22
# On CUDA, `_int_mm` needs over 16 rows and columns in eights, and `_scaled_mm` columns in sixteens.
_CUDA_STEP = 32


def _new_product(left: Tensor, _: Tensor, __: Tensor, right: Tensor, *others: Any) -> Tensor:
    return left.new_empty((left.shape[0], right.shape[0]), dtype=others[-1])


@graph_op(_new_product)
def multiply(
    left: Tensor,
    left_scales: Tensor,
    left_shares: Tensor,
    right: Tensor,
    right_scales: Tensor,
    right_shares: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return `left @ right.T + bias` in `dtype`, for two results of `quantise`."""
    _check_operands(left, right, dtype)
    rows, columns = left.shape[0], right.shape[0]
    has_shares = bool(left_shares.numel() or right_shares.numel())
    of_rows = _scaling("left", left_scales, left_shares if has_shares else None, rows)
    of_columns = _scaling("right", right_scales, right_shares if has_shares else None, columns)
    bias = dense_vector("bias", bias, columns)
    if not left.is_cpu:
        return _on_device(left, of_rows, right, of_columns, bias, dtype)
    out = empty((rows, columns), dtype)
    is_wide = dtype == torch.float32  # Its sums are scaled where they lie.
    bands = 1 if is_wide else rows // max(_BAND_ROWS, _BAND_SUMS // columns)
    if bands <= 1:
        sums = _sums(left, right, out.view(torch.int32) if is_wide else None)
        return _rescale(sums, of_rows, of_columns, bias, out)
    for number in range(bands):
        band = slice(rows * number // bands, rows * (number + 1) // bands)
        shares = None if of_rows.shares is None else of_rows.shares[band]
        of_band = Scaling(of_rows.scales[band], shares)
        _rescale(_sums(left[band], right), of_band, of_columns, bias, out[band])
    return out


def _scaling(side: str, scales: Tensor, shares: Tensor | None, rows: int) -> Scaling:
    scales = dense_vector(f"{side}_scales", scales, rows)
    return Scaling(scales, dense_vector(f"{side}_shares", shares, rows))


def _on_device(
    left: Tensor,
    of_rows: Scaling,
    right: Tensor,
    of_columns: Scaling,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    rows, columns = left.shape[0], right.shape[0]
    is_native = has_arithmetic(left.device, left.dtype)
    if is_native:
        left, right = _padded(left), _padded(right)
    is_plain = (left.shape[0], right.shape[0]) == (rows, columns) and of_rows.shares is None
    # Every version's `_scaled_mm` can scale the rows and columns of a bfloat16 result itself.
    if is_native and is_plain and left.dtype != torch.int8 and dtype == torch.bfloat16:
        bias = None if bias is None else bias.to(dtype)
        scales = of_rows.scales.view(rows, 1), of_columns.scales.view(1, columns)
        return torch_kernels.scaled_mm(left, right.t(), *scales, bias, out_dtype=dtype)
    out = left.new_empty((rows, columns), dtype=dtype)
    return _rescale(_sums(left, right)[:rows, :columns], of_rows, of_columns, bias, out)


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
    sums: Tensor, left: Scaling, right: Scaling, bias: Tensor | None, out: Tensor
) -> Tensor:
    tensors = [t for t in (out, sums, *left, *right, bias) if t is not None]
    gpu = _triton.kernels_for(FAMILY, *tensors)
    if gpu and gpu.rescale(sums, left, right, bias, out):
        return out
    if kernels := kernels_for(*tensors):
        source = (sums := sums.contiguous()).data_ptr(), sums.dtype == torch.int32, *sums.shape
        sides = (tuple(map(address_or_null, side)) for side in (left, right))
        result = address_or_null(bias), TYPE_CODES[out.dtype], out.data_ptr()
        kernels.rescale(*source, *sides, *result, torch.get_num_threads())
        return out
    return out.copy_(reference.rescale(sums, left, right, bias))


def _check_operands(left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
    if left.dtype != right.dtype or left.dtype not in reference.LARGEST or dtype not in TYPE_CODES:
        types = " and ".join(map(type_name, (left.dtype, right.dtype)))
        raise TypeError(f"{types} have no 8-bit product in {type_name(dtype)}")
    is_matched = left.ndim == right.ndim == 2 and left.shape[1] == right.shape[1]
    if not (is_matched and left.numel() and right.numel()) or left.shape[1] % reference.BLOCK:
        shapes = f"{tuple(left.shape)} and {tuple(right.shape)}"
        raise ValueError(f"operands must have rows of equally many whole blocks, not {shapes}")
