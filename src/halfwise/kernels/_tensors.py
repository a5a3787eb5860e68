"""What the kernels need to know about a tensor before they touch its memory."""

import sys
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

# The order is that of `Type` in csrc/kernels.h.
TYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
HALF_CODES = {dtype: code for dtype, code in TYPE_CODES.items() if dtype.itemsize == 2}

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_layout, _is_nested, _is_cpu, _device = map(attrgetter, ("layout", "is_nested", "is_cpu", "device"))


def tracing() -> bool:
    """Return whether ops are being recorded into a graph, which would miss a native call."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return True
    # Slow to import, and it cannot be tracing unless someone has imported it.
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def address(tensor: Tensor) -> int:
    """Return where the tensor's values lie in host memory, or 0 if they do not."""
    if type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.is_neg():
        return 0
    try:
        return tensor.data_ptr()
    except RuntimeError:  # Sparse tensors and the wrappers of torch.func have no storage.
        return 0


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Return whether all are strided tensors of no subclass."""
    is_plain = {*map(type, tensors)} <= _PLAIN and {*map(_layout, tensors)} <= {torch.strided}
    return is_plain and not any(map(_is_nested, tensors))


def addresses(tensors: Sequence[Tensor], device: torch.device) -> list[int] | None:
    """Return where the values of each lie on the device, or None if those of any do not."""
    if not {*map(type, tensors)} <= _PLAIN or any(map(Tensor.is_neg, tensors)):
        return None
    if not (
        all(map(_is_cpu, tensors)) if device.type == "cpu" else {*map(_device, tensors)} <= {device}
    ):
        return None
    try:
        found = [*map(Tensor.data_ptr, tensors)]
    except RuntimeError:  # Sparse tensors and the wrappers of torch.func have no storage.
        return None
    return None if 0 in found else found


def address_or_null(tensor: Tensor | None) -> int:
    """Return the address of an optional argument."""
    return 0 if tensor is None else tensor.data_ptr()


def addressable(tensor: Tensor) -> bool:
    """Return whether native code can read the tensor. An empty one has no address."""
    return address(tensor) != 0


def readable(tensor: Tensor) -> bool:
    """Return whether Python can look at the values without a wait or a broken trace."""
    return not tracing() and addressable(tensor)


def memory_order(tensor: Tensor) -> list[int]:
    """Return the dimensions from the outermost in memory to the innermost."""
    strides = tensor.stride()
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def dense(tensor: Tensor) -> bool:
    """Return whether the elements fill one block of memory, in any order, without overlap."""
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


def laid_out_as(model: Tensor, tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy of it, with the strides of the dense `model`."""
    if tensor.stride() == model.stride() or (tensor.is_contiguous() and model.is_contiguous()):
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor.detach())


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that has none."""
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else torch.float32
    return torch.float32 if device.type == "mps" else torch.float64


def working_type(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which values of `dtype` are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32
