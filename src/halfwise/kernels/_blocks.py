"""Splits work into blocks, so that widened copies stay small."""

import torch
from torch import Tensor


def blocks(tensor: Tensor, dim: int = 0) -> list[slice]:
    """Return slices that cover `dim`, each of a bounded number of elements."""
    # Launches are dear on an accelerator, and a compiler fuses the copies away.
    limit = 1 << 20 if tensor.is_cpu else 1 << 25
    if torch.compiler.is_compiling() or tensor.numel() <= limit:
        return [slice(None)]
    length = tensor.shape[dim]
    step = max(1, limit * length // tensor.numel())
    return [slice(start, start + step) for start in range(0, length, step)]
