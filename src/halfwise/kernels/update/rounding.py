"""Rounding to bfloat16 at random, without bias."""

import torch
from torch import Tensor

from halfwise._core import type_name
from halfwise.kernels.update.random_bits import random_words


def round_stochastically(value32: Tensor, seed: Tensor, stream: int) -> Tensor:
    """Round to one of the two nearest bfloat16 values, so that the mean is exact."""
    return round_with(value32, random_words(value32, seed, stream, 0))


def round_with(value32: Tensor, words: Tensor) -> Tensor:
    """Round stochastically to bfloat16, by the low 16 bits of `words`."""
    return _upper_half(_bits(value32) + (words & 0xFFFF))


def _bits(value32: Tensor) -> Tensor:
    if value32.dtype != torch.float32:
        raise TypeError(f"expected float32, not {type_name(value32.dtype)}")
    value32 = value32.detach().resolve_neg()
    # Rounding could carry out of any other NaN, or leave it with the bits of infinity.
    return torch.where(value32.isnan(), 0x7FC00000, value32.view(torch.int32))


def _upper_half(bits: Tensor) -> Tensor:
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)
