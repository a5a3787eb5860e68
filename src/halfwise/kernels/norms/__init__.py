"""Gradient norms, which also tell whether a gradient is finite."""

import array
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise._core import type_name
from halfwise.kernels import _triton
from halfwise.kernels._dispatch import native_kernels
from halfwise.kernels._survey import Memo, survey
from halfwise.kernels._tensors import TYPE_CODES, address, dense, tracing, widest_float
from halfwise.kernels.norms import reference

_FORMS = Memo(64)


def grad_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return each tensor's L2 norm: non-finite if and only if the tensor holds a NaN or inf.

    The result is float64, or float32 on a device without it, on the first tensor's device.
    """
    if not tensors:
        return torch.zeros(0, dtype=torch.float64, device="cpu")
    reals = [t if t.dtype in TYPE_CODES else _as_real(t) for t in tensors]
    known: dict[int, Tensor] = {}
    for positions, norms in _kernel_norms(reals):
        if len(positions) == len(reals):
            if all(map(operator.is_, reals, tensors)) and (form := survey(tensors)[0]):
                _FORMS[form] = [TYPE_CODES[t.dtype] for t in reals], [t.numel() for t in reals]
            return norms
        known.update(zip(positions, norms.unbind(), strict=True))
    device = reals[0].device
    dtype = widest_float(device)
    parts = [known[i] if i in known else reference.norm(tensor) for i, tensor in enumerate(reals)]
    return torch.stack([reference.narrow(part, dtype).to(device) for part in parts])


def known_norms(tensors: Sequence[Tensor]) -> Tensor | None:
    """Return `grad_norms(tensors)` if a kernel has taken all of a list of their form before."""
    if torch_tensors.is_watched():
        return None
    form, starts = survey(tensors)
    if (known := _FORMS.get(form)) is None:
        return None
    return _launch([*zip(known[0], starts, known[1], strict=True)], tensors[0].device)


def _as_real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = tensor.detach()
        # A conjugate has the same norm, and undoing a lazy one copies nothing.
        return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if not tensor.is_floating_point():
        raise TypeError(f"a gradient must be float or complex, not {type_name(tensor.dtype)}")
    return tensor


def _kernel_norms(tensors: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Yield, for each device, the positions and norms of the tensors that a kernel can read."""
    if tracing():
        return
    for device in dict.fromkeys(tensor.device for tensor in tensors):
        gpu = _triton.kernels_on(__name__, device)
        if not gpu and device.type != "cpu":
            continue
        locate = _triton.locator(device) if gpu else address
        spans = {
            i: (TYPE_CODES[tensor.dtype], start, tensor.numel())
            for i, tensor in enumerate(tensors)
            if tensor.dtype in TYPE_CODES and (start := locate(tensor)) and dense(tensor)
        }
        if spans and (norms := _launch(list(spans.values()), device)) is not None:
            yield list(spans), norms


def _launch(spans: list[tuple[int, int, int]], device: torch.device) -> Tensor | None:
    if gpu := _triton.kernels_on(__name__, device):
        return gpu.norms(spans, device)
    if device.type != "cpu" or not (kernels := native_kernels()):
        return None
    values = array.array("d", [0]) * len(spans)
    kernels.norms(spans, len(spans), values.buffer_info()[0], torch.get_num_threads())
    return torch.frombuffer(values, dtype=torch.float64).clone()
