"""PyTorch's private fused and vendor kernels, and what this machine's hardware gives them."""

import functools
import os
import platform
import re
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat._lookup import private
from halfwise._compat.torch_dispatch import has_dispatch_mode

math_attention = private("torch._scaled_dot_product_attention_math")
weight_norm = private("torch._weight_norm")
fused_weight_norm = private("torch._weight_norm_interface")
fused_weight_norm_backward = private("torch.ops.aten._weight_norm_interface_backward")
int_mm = private("torch._int_mm")
scaled_mm = private("torch._scaled_mm")


@functools.cache
def cpu_features() -> frozenset[str]:
    """Return the names of the CPU's features, as cpuinfo spells them."""
    if hasattr(torch.cpu, "get_capabilities"):
        return frozenset(k for k, v in torch.cpu.get_capabilities().items() if v is True)
    probes = {
        "avx512_bf16": "_is_avx512_bf16_supported",
        "amx_bf16": "_is_amx_tile_supported",
        "amx_fp16": "_is_amx_fp16_supported",
    }
    return frozenset(k for k, probe in probes.items() if getattr(torch.cpu, probe, bool)())


uses_onednn = private("torch._C._get_mkldnn_enabled", lambda: torch.backends.mkldnn.enabled)


@functools.cache
def onednn_takes(dtype: torch.dtype) -> bool:
    """Tell whether oneDNN, which sums in float32, has products in `dtype` for this CPU."""
    name = f"_is_mkldnn_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_supported"
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name, bool)())


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Tell whether stock matrix products in `dtype` run on instructions made for it."""
    if not onednn_takes(dtype):
        return False
    short = "bf16" if dtype == torch.bfloat16 else "fp16"
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return True
    # oneDNN also says yes on plain AVX-512, where it emulates bfloat16 slower than float32.
    return bool(cpu_features() & {f"avx512_{short}", f"amx_{short}"})


def cpu_multiplies_int8() -> bool:
    """Tell whether `int_mm` runs on instructions made for it. Otherwise it is a very slow loop."""
    return _onednn_takes_int8() and uses_onednn()


@functools.cache
def _onednn_takes_int8() -> bool:
    # Told to do without VNNI, oneDNN uses instructions whose 16-bit sums saturate.
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    is_barred = limit.upper() == "AVX512_CORE" or bool(
        re.fullmatch("SSE41|AVX|AVX2.*", limit, re.I)
    )
    return (
        torch.backends.mkldnn.is_available() and "avx512_vnni" in cpu_features() and not is_barred
    )


def fuses_bias(weight: Tensor) -> bool:
    """Tell whether `fused_linear` can take this CPU weight."""
    is_native = cpu_multiplies(weight.dtype) and "avx512_bf16" in cpu_features()
    is_there = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_native and is_there and uses_onednn() and weight.is_contiguous()


def fused_linear(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `F.linear` by oneDNN's own op, which has no derivative."""
    if has_dispatch_mode():  # A mode, such as a counter of FLOPs, would not know it.
        return nn.functional.linear(input, weight, bias).detach()
    fused = torch.ops.mkldnn._linear_pointwise.default
    # A view could not be changed in place, once an autograd function had returned it.
    return fused(input.contiguous(), weight, bias.contiguous(), "none", [], "").detach()


def cuda_gives_float32(operand: Tensor) -> bool:
    """Tell whether `torch.mm` takes `out_dtype=torch.float32` for CUDA operands like this one."""
    if torch.version.hip or not torch.cuda.is_available():
        return False
    if operand.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(operand.device) >= (8, 0)


def fuses_attention(tensors: tuple[Any, ...], **options: Any) -> bool:
    """Tell whether stock attention would run a fused kernel on this query, key, value and mask."""
    return torch._fused_sdp_choice(*tensors, **options) > 0


def pack_cudnn_weights(
    op: str, weights: list[Tensor], sizes: tuple[int, int, int], layers: int, both_ways: bool
) -> None:
    """Do what `flatten_parameters` does. The sizes are of the input, state and projection."""
    if not (torch.cudnn_is_acceptable(weights[0]) and torch._use_cudnn_rnn_flatten_weight()):
        return
    form = op, layers, both_ways, weights[0].dtype, *(weight.shape for weight in weights)
    with torch.no_grad():
        if order := _cudnn_orders.get(form):
            _pack([weights[place] for place in order])
            return
        from torch.backends.cudnn import rnn

        each, mode = len(weights) // (layers * (1 + both_ways)), rnn.get_cudnn_mode(op.upper())
        with torch.cuda.device_of(weights[0]):
            block = torch._cudnn_rnn_flatten_weight(
                weights, each, sizes[0], mode, *sizes[1:], layers, False, both_ways
            )
    if block.numel() == sum(map(Tensor.numel, weights)):  # Absent biases would leave gaps.
        places = range(len(weights))
        _cudnn_orders[form] = sorted(places, key=lambda place: weights[place].storage_offset())


# The order in which cuDNN laid out each form of layer. Its own packing is a launch for each weight.
_cudnn_orders: dict[Any, list[int]] = {}


def _pack(weights: list[Tensor]) -> None:
    block = torch.cat([weight.reshape(-1) for weight in weights])
    for weight, part in zip(weights, block.split([*map(Tensor.numel, weights)]), strict=True):
        weight.set_(part.view_as(weight))


_norm_backend = private("torch._C._select_batch_norm_backend", lambda *_: None)
_cudnn_state_size = private("torch._C._get_cudnn_batch_norm_reserve_space_size", lambda *_: 1)
_CUDNN = private("torch._C._BatchNormBackend.Cudnn")


def cudnn_takes_norm(input: Tensor, eps: float) -> bool:
    """Tell whether PyTorch would give cuDNN a training batch norm of this input."""
    if input.dtype != torch.float16 or input.ndim > 5 or torch.version.hip or not eps > 0:
        return False
    floats = [input.new_empty(0, dtype=torch.float32)] * 4
    return bool(_norm_backend(input, *floats, True, eps) == _CUDNN)


def cudnn_norm_keeps_state(input: Tensor) -> bool:
    """Tell whether cuDNN's backward needs more from its forward than the statistics."""
    return bool(_cudnn_state_size(input, True))


def softmax_gradient(grad: Tensor, output: Tensor, dim: int, log: bool) -> Tensor:
    """Return the gradient of a softmax's or log-softmax's input, by the fused op."""
    fused = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    return fused(grad, output, dim, output.dtype)


def fused_rms_norm(backward: bool = False) -> Any:
    """Return the ATen op behind `rms_norm`, which also gives rstd, or its backward for CUDA."""
    return torch.ops.aten._fused_rms_norm_backward if backward else torch.ops.aten._fused_rms_norm
