"""What the machine is, and which narrow types it can multiply."""

import platform
from pathlib import Path

import torch

from halfwise._compat import torch_kernels

# The first CUDA compute capability with tensor cores for each type.
_TENSOR_CORES = {
    torch.float16: (7, 0),
    torch.bfloat16: (8, 0),
    torch.int8: (8, 0),
    torch.float8_e4m3fn: (8, 9),
}


def device_name(device: torch.device) -> str:
    """Return the processor's model name."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, "") or platform.processor() or platform.machine()


def has_arithmetic(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether PyTorch multiplies matrices of `dtype` on instructions made for it."""
    if dtype.itemsize == 1 and (device.type != "cuda" or torch.version.hip):
        return device.type == "cpu" and dtype == torch.int8 and torch_kernels.cpu_multiplies_int8()
    if device.type == "cpu":
        return torch_kernels.cpu_multiplies(dtype)
    if torch.version.hip:  # AMD numbers its capabilities differently.
        return dtype == torch.float16 or torch.cuda.is_bf16_supported()
    return torch.cuda.get_device_capability(device) >= _TENSOR_CORES[dtype]
