"""Moving the channels of half images to the end of memory, and back."""

import torch
from torch import Tensor

from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._memory import empty
from halfwise.kernels._observe import observed
from halfwise.kernels._tensors import addressable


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
