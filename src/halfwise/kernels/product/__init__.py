"""Products of half matrices whose float32 result was never rounded to half."""

from collections.abc import Iterator

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_kernels
from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._observe import observed

# Without a kernel for it, a product goes a tile at a time, so that no factor has a whole copy.
_CPU_TILE, _DEVICE_TILE = 2048, 8192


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
    is_fast = left.is_cpu and left.dtype == torch.bfloat16 and _has("avx512_bf16")
    # A FLOP counter could not see our kernel.
    if is_fast and not _has("amx_bf16") and not torch_dispatch.is_counting_flops():
        if _native(left, right, out, adds) is not None:
            return out
        is_fast = False
    for a, b, part, is_first in _tiles(left, right, out):
        if not is_fast:
            part.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(adds or not is_first))
            continue
        high = a @ b
        if is_first and not adds:
            part.copy_(high)
        else:
            part.add_(high)
        if not may_round:  # A second pass subtracts before it rounds, and so finds what was lost.
            part.add_(high.addmm_(a, b, beta=-1).nan_to_num_(0.0, 0.0, 0.0))
    return out


def _has(feature: str) -> bool:
    return feature in torch_kernels.cpu_features() and torch_kernels.uses_onednn()


@observed
def _native(left: Tensor, right: Tensor, out: Tensor, adds: bool) -> Tensor | None:
    is_plain = out.dtype == torch.float32 and out.stride(1) == 1
    if not (is_plain and (kernels := kernels_for(left, right, out))):
        return None
    factors = [t if 1 in t.stride() else t.contiguous() for t in (left, right)]
    problem = (
        *((t.data_ptr(), *t.stride()) for t in factors),
        *left.shape,
        right.shape[1],
        out.data_ptr(),
        out.stride(0),
        adds,
    )
    kernels.wide_product(problem, torch.get_num_threads())
    return out


def _tiles(
    left: Tensor, right: Tensor, out: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor, bool]]:
    step = _CPU_TILE if left.is_cpu else _DEVICE_TILE
    for k in range(0, len(right), step):
        for j in range(0, right.shape[1], step):
            for i in range(0, len(left), step):
                rows, depth, columns = (slice(at, at + step) for at in (i, k, j))
                yield left[rows, depth], right[depth, columns], out[rows, columns], k == 0
