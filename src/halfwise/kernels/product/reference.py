"""The products in PyTorch ops. They go a tile at a time, so that no factor has a whole copy."""

from collections.abc import Iterator

from torch import Tensor

from halfwise._compat import torch_dispatch

_CPU_TILE, _DEVICE_TILE = 2048, 8192


def rounded_product(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> None:
    with torch_dispatch.without_autocast():
        for rows in _even_slices(len(left), _CPU_TILE // 2):
            whole_depth = left[rows].float() if len(right) <= _CPU_TILE else None
            for columns in _even_slices(right.shape[1], _CPU_TILE // 2):
                # Selective checkpointing keeps a product's result, so none is changed in place.
                total = None if bias is None else bias[columns].float()
                for depth in _even_slices(len(right), _CPU_TILE) or [slice(0)]:
                    a = left[rows, depth].float() if whole_depth is None else whole_depth
                    b = right[depth, columns].float()
                    total = a @ b if total is None else total.addmm(a, b)
                assert total is not None
                out[rows, columns] = total


def wide_product(left: Tensor, right: Tensor, out: Tensor, adds: bool) -> Tensor:
    for a, b, part, is_first in _tiles(left, right, out):
        part.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(adds or not is_first))
    return out


def in_half_passes(left: Tensor, right: Tensor, out: Tensor, adds: bool, may_round: bool) -> Tensor:
    """`wide_product` on the stock half product, for a CPU that has nothing else as fast."""
    for a, b, part, is_first in _tiles(left, right, out):
        high = a @ b
        if is_first and not adds:
            part.copy_(high)
        else:
            part.add_(high)
        if not may_round:  # A second pass subtracts before it rounds, and so finds what was lost.
            part.add_(high.addmm_(a, b, beta=-1).nan_to_num_(0.0, 0.0, 0.0))
    return out


def _tiles(
    left: Tensor, right: Tensor, out: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor, bool]]:
    most = _CPU_TILE if left.is_cpu else _DEVICE_TILE
    for depth in _even_slices(len(right), most):
        for columns in _even_slices(right.shape[1], most):
            for rows in _even_slices(len(left), most):
                yield left[rows, depth], right[depth, columns], out[rows, columns], not depth.start


def _even_slices(size: int, most: int) -> list[slice]:
    count = -(-size // most) or 1
    step = -(-size // (count * 16)) * 16 or 1
    return [slice(start, start + step) for start in range(0, size, step)]
