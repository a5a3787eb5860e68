"""`halfwise info`."""

import os
import platform
from collections.abc import Iterator

import torch

import halfwise
from halfwise import kernels
from halfwise._compat import torch_kernels
from halfwise._core import device_name, has_arithmetic, type_name
from halfwise.cli._terminal import print_rows
from halfwise.kernels import binary, describe_gpu
from halfwise.ops import cpu_multiplies
from halfwise.policy import EIGHT_BITS

_HALVES = (torch.bfloat16, torch.float16)
_Rows = Iterator[tuple[str, str]]


def show() -> None:
    """Print what a bug report needs."""
    gap = ("", "")
    print_rows([*_versions(), gap, *_kernels(), gap, *_cpu(), gap, *_gpus()])


def _versions() -> _Rows:
    yield "halfwise", halfwise.__version__
    yield "PyTorch", torch.__version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"


def _kernels() -> _Rows:
    yield "CPU kernels", kernels.active()
    yield "  available", ", ".join([*kernels.instruction_sets(), "reference"])
    if error := kernels.load_error():
        yield "  problem", f"The compiled kernels did not load ({error}). Reinstall halfwise."
    serial = binary is not None and not binary.has_threads()
    note = " (1 in halfwise's kernels, which were built without OpenMP)" if serial else ""
    yield "Threads", f"{torch.get_num_threads()}{note}"
    yield "Accumulator", halfwise.Policy().accumulate
    for name, value in sorted(os.environ.items()):
        if name.startswith("HALFWISE_"):
            yield "Variable", f"{name}={value}"


def _cpu() -> _Rows:
    cpu = torch.device("cpu")
    yield "CPU", device_name(cpu)
    features = sorted(name for name in torch_kernels.cpu_features() if "16" in name)
    yield "  16-bit features", ", ".join(features) or "none found"
    for dtype in _HALVES:
        support = "native arithmetic" if has_arithmetic(cpu, dtype) else "no arithmetic"
        route = "use PyTorch's half kernels" if cpu_multiplies(dtype) else "widen to float32"
        yield f"  {type_name(dtype)}", f"{support}; matrix products {route}"
    yield from _eight_bits(cpu)


def _eight_bits(device: torch.device) -> _Rows:
    for name, dtype in EIGHT_BITS.items():
        if has_arithmetic(device, dtype):
            yield f"  {name}", f'native arithmetic; products="{name}" uses it'
        else:
            yield f"  {name}", f'no arithmetic; products="{name}" runs in float32, no faster'


def _gpus() -> _Rows:
    if not torch.cuda.is_available():
        if torch.backends.mps.is_available():
            yield "GPU", "Apple (MPS), on which halfwise is untested"
        else:
            reason = "" if torch.backends.cuda.is_built() else " (this PyTorch has no CUDA)"
            yield "GPU", f"none{reason}"
        return
    hip = torch.version.hip
    yield ("ROCm", hip) if hip else ("CUDA", str(torch.version.cuda))
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu.name}, {size}, capability {gpu.major}.{gpu.minor}"
        yield "  kernels", describe_gpu(index)
        for dtype in _HALVES:
            native = has_arithmetic(torch.device("cuda", index), dtype)
            support = "tensor cores" if native else "no tensor cores"
            yield f"  {type_name(dtype)}", f"{support}; matrix products use PyTorch's half kernels"
        yield from _eight_bits(torch.device("cuda", index))
