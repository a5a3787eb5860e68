"""Small tensor utilities that the checks share."""

import contextlib
from collections.abc import Collection

import torch
from torch import Tensor

from halfwise._compat import torch_autograd
from halfwise.ops import FLOATS


def is_dense(tensor: Tensor) -> bool:
    """Tell whether the tensor's values are in its memory. Autograd's lazy zeros have none."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return False
    try:
        return not tensor.numel() or tensor.data_ptr() != 0
    except RuntimeError:  # a wrapper
        return False


def is_dense_float(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and is_dense(tensor)


def address(tensor: Tensor) -> int:
    """Return what a tensor has in common with its views, or 0 if it has no memory."""
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) else 0


def overlaps(tensor: Tensor) -> bool:
    """Tell whether two elements may share memory, as in an expanded tensor."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                return True
            reach += stride * (size - 1)
    return False


def copy_like(value: Tensor, layout: Tensor) -> Tensor:
    """Return a differentiable copy of `value` with the strides of `layout`, which kernels see."""
    if not is_dense(layout) or layout.is_contiguous() or overlaps(layout):
        return value.clone()
    return value.new_empty_strided(layout.shape, layout.stride()).copy_(value)


def overwrite(target: Tensor, source: Tensor) -> None:
    """Change a tensor's values, unseen by autograd. One that cannot be written is left alone."""
    with contextlib.suppress(RuntimeError):
        target.data.copy_(source)


def leaves_of(outputs: Collection[Tensor]) -> list[Tensor]:
    """Return the leaves that backward would reach."""
    seen = torch_autograd.nodes_behind(outputs)
    found = [leaf for node in seen if (leaf := torch_autograd.leaf_of(node)) is not None]
    return found + [output for output in outputs if output.is_leaf]


def finite(tensor: Tensor) -> Tensor:
    """Return the tensor with zeros in place of NaN and inf."""
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def norm(tensor: Tensor, dim: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=dim)


def rms(tensor: Tensor) -> float:
    return float(norm(tensor)) / max(tensor.numel(), 1) ** 0.5


def peak(tensor: Tensor) -> float:
    return float(finite(tensor).abs().max()) if tensor.numel() else 0.0


def unit(dtype: torch.dtype) -> float:
    """Return the largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2


class Directions:
    """Seeded random directions. No element is near zero, so an error in any one of them shows."""

    def __init__(self, seed: int) -> None:
        # Offset, because inputs drawn from the same seed would be parallel to the directions.
        self._generator = torch.Generator("cpu").manual_seed((seed + 0x9E3779B9) % 2**63)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def like(self, tensor: Tensor, *leading: int) -> Tensor:
        """Return float64 values of either sign, from 0.5 to 1.5 in size."""
        values = self.uniform(*leading, *tensor.shape) * 2 - 1
        return (values + torch.full_like(values, 0.5).copysign(values)).to(tensor.device).double()

    def incoming(self, output: Tensor, *leading: int) -> Tensor:
        """Return a gradient for `output`: exact in every float type, and zero at a mask's -inf."""
        return self.like(output, *leading).bfloat16().double().masked_fill_(output.isinf(), 0)
