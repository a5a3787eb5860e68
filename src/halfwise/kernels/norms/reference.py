"""An L2 norm that neither overflows nor vanishes."""

import torch
from torch import Tensor

from halfwise.kernels._blocks import blocks
from halfwise.kernels._tensors import widest_float


def norm(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise TypeError(f"a gradient must be dense, not {tensor.layout}. Pass its values.")
    dtype = widest_float(tensor.device)
    flat = tensor.detach().reshape(-1)
    if flat.numel() == 0:
        return flat.new_zeros((), dtype=dtype)
    if dtype == torch.float64 and flat.dtype != dtype:
        # The square of any narrower float fits in float64.
        parts = [torch.linalg.vector_norm(flat[block].to(dtype)) for block in blocks(flat)]
        return parts[0] if len(parts) == 1 else torch.linalg.vector_norm(torch.stack(parts))
    limits = torch.finfo(dtype)
    peak = flat.abs().amax().to(dtype).clamp(min=limits.tiny)
    # With a NaN or inf in the tensor, the division gives NaN, which the clamp keeps.
    return (torch.linalg.vector_norm(flat.to(dtype) / peak) * peak).clamp(max=limits.max)


def narrow(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a norm to `dtype`, keeping it finite if it is."""
    if value.dtype.itemsize > dtype.itemsize:
        value = torch.where(value.isinf(), value, value.clamp(max=torch.finfo(dtype).max))
    return value.to(dtype)
