"""The ways in which a float32 value is kept beside, or as, a half weight."""

import torch
from torch import Tensor

from halfwise._errors import type_name
from halfwise.kernels._random import random_words


def split_master(value32: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest bfloat16 (ties away from zero) and the int16 that it is off by.

    The float32's bits are `(weight bits << 16) + remainder`.
    """
    bits = _bits(value32)
    return _upper_half(bits + 0x8000), bits.to(torch.int16)


def read_master(weight: Tensor, master: Tensor) -> Tensor:
    """Return the float32 value of a half weight, as a new tensor. Edits to the weight win."""
    weight, master = weight.detach(), master.detach()
    if weight.shape != master.shape:
        raise ValueError(
            f"a weight of shape {tuple(weight.shape)} has a master of shape {tuple(master.shape)}"
        )
    wide = weight.float()
    if master.dtype == torch.float32:
        return torch.where(master.to(weight.dtype) == weight, master, wide)
    if (weight.dtype, master.dtype) != (torch.bfloat16, torch.int16):
        raise TypeError(
            f"a {type_name(weight.dtype)} weight cannot have a {type_name(master.dtype)} master"
        )
    # A stale remainder would turn zero or infinity into NaN.
    remainder = torch.where(weight.isfinite() & (weight != 0), master, 0)
    return (wide.view(torch.int32) + remainder.int()).view(torch.float32)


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
