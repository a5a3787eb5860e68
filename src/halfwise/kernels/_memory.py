"""Allocation of large outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfwise.kernels import _dispatch
from halfwise.kernels._tensors import addressable, readable

# Two huge pages: a smaller block need not contain an aligned one.
_LARGE_BYTES = 4 << 20


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised CPU tensor, on huge pages if it is large and the system has them.

    Faulting in a fresh output 4 KiB at a time can cost more than computing it.
    """
    tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return on_huge_pages(tensor) if readable(tensor) else tensor


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
    """Return such a tensor with the strides of a dense one, or None under a fake tensor mode."""
    out = torch.empty_like(tensor, dtype=dtype)
    return on_huge_pages(out) if addressable(out) else None


def new_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an uninitialised tensor as `torch.empty_like` does, on any device."""
    out = torch.empty_like(tensor, dtype=dtype)
    return on_huge_pages(out) if addressable(out) else out


def is_large(tensor: Tensor) -> bool:
    """Tell whether a result of this size goes on huge pages."""
    return tensor.nbytes >= _LARGE_BYTES


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages under a new, addressable tensor, if it is large."""
    if tensor.nbytes >= _LARGE_BYTES and _dispatch.binary is not None:
        _dispatch.binary.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
