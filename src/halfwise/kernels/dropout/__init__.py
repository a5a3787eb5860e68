"""Dropout's mask, and its product with a tensor."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch
from halfwise.kernels import _dispatch
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels._memory import empty, empty_like
from halfwise.kernels._observe import observed
from halfwise.kernels._tensors import TYPE_CODES, addressable, dense, laid_out_as
from halfwise.kernels.update.random_bits import random_words

# PyTorch draws fewer than this in the time that it takes to borrow its generator.
_FEWEST = 2048
_drawing = threading.Lock()


def draw_mask(mask: Tensor, chance: float) -> Tensor:
    """Do what `mask.bernoulli_(chance)` does to a boolean tensor, and to the generator."""
    if mask.dtype != torch.bool or not 0 <= chance <= 1:
        raise ValueError("a mask is a boolean tensor, and a chance is from 0 to 1")
    kernels = mask.numel() >= _FEWEST and dense(mask) and _dispatch.kernels_for(mask)
    # A dispatch mode should see that numbers are drawn.
    if kernels and not torch_dispatch.dispatch_modes() and _draws_as_torch_does(kernels):
        with _drawing:
            if _draw(kernels, mask, chance, torch.default_generator):
                return mask
    return mask.bernoulli_(chance)


def _draw(kernels: Any, mask: Tensor, chance: float, generator: torch.Generator) -> bool:
    """Fill the mask, unless another thread uses the generator meanwhile."""
    state = generator.get_state()
    if not addressable(state) or state.nbytes < _dispatch.binary.twister_bytes:
        return False
    before = state.numpy().tobytes()
    kernels.draw_mask(state.data_ptr(), chance, mask.data_ptr(), mask.numel())
    if generator.get_state().numpy().tobytes() != before:
        return False
    generator.set_state(state)
    return True


@functools.cache
def _draws_as_torch_does(kernels: Any) -> bool:
    """Some builds and processors use another stream, which is fast already."""
    with torch_dispatch.without_modes():
        ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
        mask = torch.empty(40, 50, dtype=torch.bool, device="cpu").t()
        expected = torch.empty_like(mask).bernoulli_(0.7, generator=theirs)
        is_same = _draw(kernels, mask, 0.7, ours) and torch.equal(mask, expected)
        return is_same and torch.equal(ours.get_state(), theirs.get_state())


@graph_op(lambda seed, count, _: seed.new_empty(count, dtype=torch.uint8))
def dropout_mask(seed: Tensor, count: int, chance: float) -> Tensor:
    """Return `count` bytes, each 1 with this chance and else 0. They are a hash of the seed.

    Inductor's C++ would take eight times as long to read booleans.
    """
    if seed.shape != () or seed.dtype != torch.int64 or not 0 <= chance <= 1:
        raise ValueError("a seed is one int64, and a chance is from 0 to 1")
    mask, limit = empty((count,), torch.uint8), round(chance * (1 << 30))
    if kernels := _dispatch.kernels_for(seed, mask):
        kernels.hash_mask(int(seed), limit, mask.data_ptr(), count, torch.get_num_threads())
        return mask
    return mask.copy_((random_words(mask, seed, 0, 0) & (1 << 30) - 1) < limit)


@observed
def apply_mask(input: Tensor, keep: Tensor, scale: float) -> Tensor:
    """Return `input * keep * scale`, rounded once, in the layout of `keep`."""
    if input.dtype not in TYPE_CODES or keep.dtype != torch.bool or keep.shape != input.shape:
        raise ValueError("input must be half or float32, and keep a boolean tensor of its shape")
    kernels = dense(keep) and _dispatch.kernels_for(input, keep)
    if kernels and (out := empty_like(keep, input.dtype)) is not None:
        input = laid_out_as(out, input)
        span = TYPE_CODES[input.dtype], input.data_ptr(), input.numel()
        kernels.apply_mask(span, keep.data_ptr(), scale, out.data_ptr(), torch.get_num_threads())
        return out
    return (keep.float().mul_(scale) * input).to(input.dtype)
