"""The arithmetic of 8-bit products, in PyTorch. The other kernels give the same bytes.

An operand is a matrix whose rows are summed over. Two changes spread its outliers, and leave the
exact product as it was: each channel is multiplied by a factor that the other operand is divided
by, and both are rotated in blocks of 64 channels. Then each row is scaled to fill the 8-bit range.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
# Added to each sum of squares. It outweighs any squares that were lost to underflow.
LEAST_SQUARES = 2.0**-100
# A smaller peak, such as that of a row of zeros, would have an infinite scale.
LEAST_PEAK = 2.0**-118


def sum_squares(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    wide = matrix.float()
    squares = wide * wide
    return squares.sum(1), squares.sum(0), wide.sum(0)


def balance(left_squares: Tensor, right_squares: Tensor) -> tuple[Tensor, Tensor]:
    sizes = (torch.stack([left_squares, right_squares]) + LEAST_SQUARES).sqrt().sqrt()
    # One infinite value must not spoil the factors that every other row is multiplied by.
    left, right = torch.where(sizes.isfinite().all(), sizes, 1.0)
    return right / left, left / right


def quantise(matrix: Tensor, factors: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    signs = _signs(matrix.shape[1], matrix.device)
    smoothed = matrix.float() * (signs if factors is None else signs * factors)
    rotated = _transformed(F.pad(smoothed, (0, -matrix.shape[1] % BLOCK)))
    peaks = rotated.abs().amax(1).clamp(min=LEAST_PEAK)
    largest = torch.full_like(peaks, LARGEST[dtype])
    scaled = (rotated * (largest / peaks)[:, None]).nan_to_num(0.0, 0.0, 0.0)
    # A cast would make inf finite, so it is the scale that says a row was not.
    scales = torch.where(peaks.isfinite(), peaks / largest, torch.nan)
    return (scaled.round() if dtype == torch.int8 else scaled).to(dtype), scales


def rescale(
    sums: Tensor, row_scales: Tensor, column_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    product = sums.float() * row_scales[:, None] * column_scales
    return (product if bias is None else product + bias).to(dtype)


def restore(values: Tensor, scales: Tensor, depth: int) -> Tensor:
    """Return the float32 matrix that was quantised without factors, apart from its rounding."""
    rotated = values.float() * scales[:, None]
    return _transformed(rotated)[:, :depth] * _signs(depth, values.device)


def _signs(depth: int, device: torch.device) -> Tensor:
    """Return the signs that go before the transform, times the 1/8 that makes it orthogonal.

    Without them, the transform would gather a block's mean into one outlier. These are a bent
    function, with which a constant block comes out flat.
    """
    place = torch.arange(depth, device=device)
    bits = place & (place >> 3)
    return torch.where((bits ^ (bits >> 1) ^ (bits >> 2)) & 1 == 1, -0.125, 0.125).float()


def _transformed(matrix: Tensor) -> Tensor:
    """Return the Hadamard transform of each block. Six perfect shuffles restore the order."""
    blocks = matrix.reshape(-1, BLOCK)
    for _ in range(BLOCK.bit_length() - 1):
        even, odd = blocks[:, ::2], blocks[:, 1::2]
        blocks = torch.cat([even + odd, even - odd], 1)
    return blocks.view(matrix.shape)
