"""The arithmetic of 8-bit products, in PyTorch. The others differ only in the order of sums.

An operand is a matrix whose rows are summed over. Three changes leave the exact product as it was:

1. Each channel is multiplied by a factor that the other operand is divided by.
2. Each row gives up its share of one direction, that of the left operand's mean row. A layer's
   inputs have much in common, and the product of two rows' shares is added back unrounded.
3. Both are rotated in blocks of 64 channels.

Then each row is scaled to fill the 8-bit range.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
# Added to each sum of squares. It outweighs any squares that were lost to underflow.
LEAST_SQUARES = 2.0**-100
# A smaller peak, such as that of a row of zeros, would have an infinite scale.
LEAST_PEAK = 2.0**-118
# A mean row with a smaller sum of squares cannot be given a length of exactly 1.
LEAST_MEAN = 2.0**-80


class Scaling(NamedTuple):
    """What an operand has for each row, beside its 8-bit values."""

    scales: Tensor
    shares: Tensor | None


def sum_squares(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    wide = matrix.float()
    squares = wide * wide
    return squares.sum(1), squares.sum(0), wide.sum(0)


def balance(
    left_squares: Tensor, right_squares: Tensor, left_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    sizes = (torch.stack([left_squares, right_squares]) + LEAST_SQUARES).sqrt().sqrt()
    # One infinite value must not spoil the factors that every other row is multiplied by.
    is_finite = sizes.isfinite().all()
    left, right = torch.where(is_finite, sizes, 1.0)
    mean = left_sums * (right / left)
    squares = (mean * mean).sum()
    has_direction = is_finite & (squares > LEAST_MEAN) & squares.isfinite()
    return right / left, left / right, torch.where(has_direction, mean / squares.sqrt(), 0.0)


def quantise(
    matrix: Tensor, dtype: torch.dtype, factors: Tensor | None, direction: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    signs = _signs(matrix.shape[1], matrix.device)
    smoothed = matrix.float() * (signs if factors is None else signs * factors)
    shares = smoothed.new_empty(0)
    if direction is not None:
        shares = (smoothed * (signs * direction)).sum(1) * BLOCK  # Both sides have the 1/8.
        smoothed = smoothed - shares[:, None] * (signs * direction)
    rotated = _transformed(F.pad(smoothed, (0, -matrix.shape[1] % BLOCK)))
    peaks = rotated.abs().amax(1).clamp(min=LEAST_PEAK)
    largest = torch.full_like(peaks, LARGEST[dtype])
    scaled = (rotated * (largest / peaks)[:, None]).nan_to_num(0.0, 0.0, 0.0)
    # A cast would make inf finite, so it is the scale that says a row was not.
    scales = torch.where(peaks.isfinite(), peaks / largest, torch.nan)
    return (scaled.round() if dtype == torch.int8 else scaled).to(dtype), scales, shares


def rescale(sums: Tensor, left: Scaling, right: Scaling, bias: Tensor | None) -> Tensor:
    product = sums.float() * left.scales[:, None] * right.scales
    if left.shares is not None and right.shares is not None:
        product = product + left.shares[:, None] * right.shares
    return product if bias is None else product + bias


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
