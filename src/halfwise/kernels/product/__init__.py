"""Products of half matrices that sum in float32, and give that sum or round it once."""

from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_kernels
from halfwise.kernels._dispatch import active, are_forced, kernels_for
from halfwise.kernels._memory import empty
from halfwise.kernels._observe import observed, observers
from halfwise.kernels._tensors import HALF_CODES, address_or_null
from halfwise.kernels.product import reference


def has_kernel() -> bool:
    """Tell whether our kernel is in use. Its portable build would lose to a float32 BLAS."""
    return active() in ("avx512", "avx2") or (are_forced() and active() != "reference")


@observed
def rounded_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Return `left @ right + bias`, rounded once. `left` may have batch dimensions."""
    if left.ndim < 2 or right.ndim != 2 or left.shape[-1] != len(right):
        raise ValueError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    if right.dtype != left.dtype or left.dtype not in HALF_CODES:
        raise TypeError("the factors must both be float16 or both bfloat16")
    if bias is not None and (bias.shape, bias.dtype) != (right.shape[1:], left.dtype):
        raise ValueError("bias must have a value for each column, in the factors' type")
    result = empty((*left.shape[:-1], right.shape[1]), left.dtype)
    left, out = left.flatten(0, -2), result.flatten(0, -2)
    if kernels := _kernels_for(left, right, out, out if bias is None else bias):
        bias = None if bias is None else bias.contiguous()
        _launch(kernels.rounded_product, left, right, out, address_or_null(bias))
    else:
        reference.rounded_product(left, right, bias, out)
    return result


def wide_product(
    left: Tensor, right: Tensor, out: Tensor, adds: bool = False, may_round: bool = False
) -> Tensor:
    """Write `left @ right` to `out`, or add it. No size may be zero.

    `may_round` lets a CPU whose fast products are all half round pieces before they are added.
    """
    if left.dtype != right.dtype or (len(left), left.shape[1], right.shape[1]) != (
        out.shape[0],
        len(right),
        out.shape[1],
    ):
        raise ValueError(f"cannot multiply {left.shape} by {right.shape} into {out.shape}")
    if left.dtype == out.dtype:
        return torch.addmm(out, left, right, beta=int(adds), out=out)
    if left.is_cuda and torch_kernels.cuda_gives_float32(left):
        return torch.addmm(out, left, right, beta=int(adds), out_dtype=out.dtype, out=out)
    has_amx = "amx_bf16" in torch_kernels.cpu_features() and torch_kernels.uses_onednn()
    if left.is_cpu and left.dtype == torch.bfloat16 and has_amx:
        return reference.in_half_passes(left, right, out, adds, may_round)
    is_plain = left.dtype in HALF_CODES and out.dtype == torch.float32 and out.stride(1) == 1
    if not (is_plain and (kernels := _kernels_for(left, right, out))):
        return reference.wide_product(left, right, out, adds)
    _launch(kernels.wide_product, left, right, out, adds)
    return out


def _kernels_for(*tensors: Tensor) -> Any:
    """A dispatch mode may count products, or keep them for a checkpoint, so it is given PyTorch's.

    An audit, which has an observer, must not change a run's bits.
    """
    is_watched = torch_dispatch.has_dispatch_mode() and not observers
    return kernels_for(*tensors) if has_kernel() and not is_watched else None


def _launch(kernel: Any, left: Tensor, right: Tensor, out: Tensor, option: int) -> None:
    factors = [t if 1 in t.stride() else t.contiguous() for t in (left, right)]
    problem = (
        HALF_CODES[left.dtype],
        *((t.data_ptr(), *t.stride()) for t in factors),
        *left.shape,
        right.shape[1],
        out.data_ptr(),
        out.stride(0),
    )
    kernel(problem, option, torch.get_num_threads())
