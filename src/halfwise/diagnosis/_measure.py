"""Comparing a tensor with its true values."""

import math

import torch
from torch import Tensor


def peak(tensor: Tensor) -> float:
    """Return the largest magnitude, which is NaN if there is a NaN."""
    low, high = tensor.aminmax()
    return max(-low.item(), high.item())


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(peak(tensor))


def finite_peak(tensor: Tensor) -> float:
    largest = peak(tensor)
    return largest if math.isfinite(largest) else peak(tensor.nan_to_num(0, 0, 0))


def only_masked(tensor: Tensor) -> bool:
    """Tell whether a tensor has neither NaN nor positive infinity."""
    return tensor.max().item() < math.inf


def size(tensor: Tensor) -> float:
    """Return the L2 norm, even where the squares leave float32's range."""
    norm = torch.linalg.vector_norm(tensor).item()
    if 1e-12 < norm < math.inf or not 0 < (largest := peak(tensor)) < math.inf:
        return norm
    return torch.linalg.vector_norm(tensor / largest).item() * largest


def error(low: Tensor, true: Tensor, about_mean: bool = False) -> float:
    """Return the relative L2 error: infinite if a value is finite on one side only.

    With `about_mean` it is relative to how the values vary, if they do.
    """
    difference = size(true - low)
    if not math.isfinite(difference):
        finite = true.isfinite()
        if not torch.equal(finite, low.isfinite()):
            return math.inf
        true, low = true.where(finite, 0), low.where(finite, 0)
        difference = size(true - low)
    if difference == 0:
        return 0.0
    scale = (size(true - true.mean()) if about_mean else 0) or size(true)
    return difference / scale if scale else math.inf


def share_flushed(low: Tensor, true: Tensor) -> float:
    """Return the share of the non-zero values that became zero."""
    there = true.count_nonzero().item()
    return max(1 - low.count_nonzero().item() / there, 0.0) if there else 0.0


def share_unmoved(before: Tensor, after: Tensor, true: Tensor) -> float:
    """Return the share of an update's size that fell on elements which did not move."""
    update = (true - before).abs_()
    total = update.sum().item()
    return update.masked_fill_(after != before, 0).sum().item() / total if total else 0.0


def is_whole(tensor: Tensor) -> bool:
    return torch.equal(tensor, tensor.round())


def is_count(tensor: Tensor) -> bool:
    """Tell whether these are mostly consecutive integers, as positions are."""
    flat = tensor.flatten()[-65536:].float()
    return (
        flat.numel() > 1 and is_whole(flat) and (flat.diff().abs() == 1).float().mean().item() > 0.5
    )


def non_finite(tensor: Tensor) -> str:
    """Describe the values that are not finite."""
    counts = {"NaN": int(tensor.isnan().sum()), "infinite": int(tensor.isinf().sum())}
    found = " and ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    plural = "s" * (sum(counts.values()) != 1)
    return f"{found} value{plural} in a tensor of shape {tuple(tensor.shape)}"


def worst(low: Tensor, true: Tensor) -> str:
    """Describe the element that is most wrong."""
    is_lost = true.isfinite() & ~low.isfinite()
    place = int((true - low).abs().nan_to_num(0, 0).masked_fill(is_lost, math.inf).argmax())
    got, wanted = (tensor.flatten()[place].item() for tensor in (low, true))
    return f"{got:.6g} where the true value is {wanted:.6g}"
