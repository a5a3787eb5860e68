"""Counter-based random bits: the same as those of csrc/kernels/random.h."""

import torch
from torch import Tensor

from halfwise.kernels._tensors import memory_order


def random_words(like: Tensor, seed: Tensor, stream: int, draw: int) -> Tensor:
    """Return 32 random bits per element of `like`, as int32. `draw` is 0 or 1.

    They are a hash of the arguments and the element's place in memory order.
    """
    key = _mix(_mix(seed.to(like.device)) + _signed(2 * stream + draw, 64))
    words = _counters(like.numel(), like.device) + key.to(torch.int32)
    words ^= _shift(words, 16, 32)
    words *= _signed(0x85EBCA6B, 32)
    words ^= (key >> 32).to(torch.int32)
    words ^= _shift(words, 13, 32)
    words *= _signed(0xC2B2AE35, 32)
    words ^= _shift(words, 16, 32)
    order = memory_order(like)
    words = words.view([like.shape[dim] for dim in order])
    return words.permute([order.index(dim) for dim in range(like.ndim)])


def _counters(count: int, device: torch.device) -> Tensor:
    """Return 0..count-1, wrapping around as int32 does."""
    block = 1 << 30
    if count <= block:
        return torch.arange(count, dtype=torch.int32, device=device)
    starts = torch.arange(0, count, block, device=device).to(torch.int32)
    return (starts[:, None] + _counters(block, device)).flatten()[:count]


def _mix(x: Tensor) -> Tensor:
    """Apply the SplitMix64 function."""
    x = x + _signed(0x9E3779B97F4A7C15, 64)
    x = (x ^ _shift(x, 30, 64)) * _signed(0xBF58476D1CE4E5B9, 64)
    x = (x ^ _shift(x, 27, 64)) * _signed(0x94D049BB133111EB, 64)
    return x ^ _shift(x, 31, 64)


# PyTorch has little unsigned arithmetic, so these two imitate it.
def _shift(x: Tensor, places: int, width: int) -> Tensor:
    return (x >> places).bitwise_and_((1 << (width - places)) - 1)


def _signed(value: int, width: int) -> int:
    half = 1 << (width - 1)
    return (value + half) % (2 * half) - half
