"""Moving the channels of half images to the end of memory, and back."""

import torch
from torch import Tensor

from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._memory import empty
from halfwise.kernels._observe import observed
from halfwise.kernels._tensors import addressable


def layout_of(input: Tensor) -> torch.memory_format:
    """Return channels-last for a tensor in that order, gaps or not; otherwise contiguous."""
    if input.dim() not in (4, 5) or input.is_contiguous() or input.stride(1) == 0:
        return torch.contiguous_format
    sizes, strides, span = input.shape, input.stride(), 0
    for dim in (1, *range(input.dim() - 1, 1, -1), 0):
        if strides[dim] < span or (dim == 0 and span == strides[1]):
            return torch.contiguous_format
        span = strides[dim] * sizes[dim]
    return torch.channels_last if input.dim() == 4 else torch.channels_last_3d


def channels_last(images: Tensor) -> Tensor:
    """Return `images`, of 4 or 5 dimensions, in channels-last order."""
    if images.movedim(1, -1).is_contiguous():
        return images
    return _swapped(images, True).movedim(-1, 1)


def channels_first(images: Tensor) -> Tensor:
    """Return `images.contiguous()`."""
    return images if images.is_contiguous() else _swapped(images.movedim(1, -1), False)


@observed
def _swapped(source: Tensor, to_end: bool) -> Tensor:
    """Return a contiguous copy, with dimension 1 moved to the end or the last one moved to 1."""
    moved = source.movedim(1, -1) if to_end else source.movedim(-1, 1)
    kernels = source.itemsize == 2 and source.is_contiguous() and kernels_for(source)
    if not kernels or not addressable(out := empty(moved.shape, source.dtype)):
        return moved.contiguous()
    size = source.numel() // len(source)
    rows = source.shape[1] if to_end else size // source.shape[-1]
    sizes = len(source), rows, size // rows
    kernels.transpose(source.data_ptr(), *sizes, out.data_ptr(), torch.get_num_threads())
    return out
