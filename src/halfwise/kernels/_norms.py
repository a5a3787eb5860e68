"""Gradient norms, which also tell whether a gradient is finite."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfwise._errors import type_name
from halfwise.kernels._dispatch import native_kernels
from halfwise.kernels._reference import norms as reference
from halfwise.kernels._tensors import TYPE_CODES, address, dense, tracing, widest_float


def grad_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return each tensor's L2 norm: non-finite if and only if the tensor holds a NaN or inf.

    The result is float64, or float32 on a device without it, on the first tensor's device.
    """
    if not tensors:
        return torch.zeros(0, dtype=torch.float64, device="cpu")
    reals = [t if t.dtype in TYPE_CODES else _as_real(t) for t in tensors]
    norms = _native_norms(reals)
    if len(norms) == len(reals):
        return torch.tensor(list(norms.values()), dtype=torch.float64, device="cpu")
    device = reals[0].device
    dtype = widest_float(device)
    parts = [
        torch.full((), norms[i], dtype=torch.float64, device="cpu")
        if i in norms
        else reference.norm(tensor)
        for i, tensor in enumerate(reals)
    ]
    return torch.stack([reference.narrow(part, dtype).to(device) for part in parts])


def _as_real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = tensor.detach()
        # A conjugate has the same norm, and undoing a lazy one copies nothing.
        return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if not tensor.is_floating_point():
        raise TypeError(f"a gradient must be float or complex, not {type_name(tensor.dtype)}")
    return tensor


def _native_norms(tensors: Sequence[Tensor]) -> dict[int, float]:
    """Return, by position, the norms of the tensors that native code can read."""
    if tracing():
        return {}
    spans = {
        i: (TYPE_CODES[tensor.dtype], start, tensor.numel())
        for i, tensor in enumerate(tensors)
        if tensor.dtype in TYPE_CODES and (start := address(tensor)) and dense(tensor)
    }
    if not spans or not (kernels := native_kernels()):
        return {}
    norms = kernels.norms(list(spans.values()), torch.get_num_threads())
    return dict(zip(spans, norms, strict=True))
