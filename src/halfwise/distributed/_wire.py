"""How rows of numbers travel: in a narrow type, each with a scale if that type needs one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfwise import kernels

# A row's largest value goes just under 2**15, where rounding cannot reach float16's infinity.
_TOP = 15
_BLOCK = 1 << 17


class Wire:
    """The format in which values of the type `source` are sent as `dtype`."""

    def __init__(self, source: torch.dtype, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.wide = torch.promote_types(source, torch.float32)
        if dtype == torch.float32 and source == torch.float64:
            raise ValueError("A float64 tensor is sent as it is, or as float16 or bfloat16.")
        # A scaled row ends with one more element, whose bits are the scale's exponent.
        self.is_scaled = torch.finfo(dtype).tiny > torch.finfo(source).tiny

    def encode(self, rows: Tensor) -> Tensor:
        """Round each row once. NaN and inf stay what they are, and spoil nothing else."""
        if not self.is_scaled:
            return rows.to(self.dtype)
        limit = 126 if self.wide == torch.float32 else 1022
        shift = (_TOP - torch.frexp(_largest(rows).to(self.wide)).exponent).clamp(-limit, limit)
        scale = self._power_of_two(shift)
        message = empty(rows, (len(rows), rows.shape[1] + 1), self.dtype)
        for target, block in zip(_blocks(message[:, :-1]), _blocks(rows), strict=True):
            torch.mul(block, scale, out=target)
        message.view(torch.int16)[:, -1:] = shift
        return message

    def add(self, message: Tensor, divisor: int, spare: Tensor) -> Tensor:
        """Return the sum of the rows over `divisor`, as one wide row: `spare`, if that is wide."""
        values, scale = self._parts(message)
        total = spare if spare.dtype == self.wide else empty(spare, spare.shape, self.wide)
        blocks = _blocks(values)
        for target, block in zip(total.split(blocks[0].shape[1], 1), blocks, strict=True):
            terms = block.to(self.wide) if scale is None else block.to(self.wide).mul_(scale)
            torch.sum(terms, 0, keepdim=True, out=target)
            if divisor != 1:
                target /= divisor
        return total

    def decode(self, message: Tensor, rows: Tensor) -> None:
        """Write the message's values to `rows`."""
        values, scale = self._parts(message)
        if scale is None:
            rows.copy_(values)
            return
        for target, block in zip(_blocks(rows), _blocks(values), strict=True):
            if rows.is_cpu and rows.dtype == self.wide:
                target.copy_(block).mul_(scale)  # The CPU would widen into a temporary.
            else:
                torch.mul(block, scale, out=target)

    def _parts(self, message: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the values as sent, and the factor that undoes each row's scale."""
        if not self.is_scaled:
            return message, None
        return message[:, :-1], self._power_of_two(-message.view(torch.int16)[:, -1:])

    def _power_of_two(self, exponent: Tensor) -> Tensor:
        # Built from bits, since `exp2` is not promised to be exact on every device.
        if self.wide == torch.float32:
            return ((exponent.int() + 127) << 23).view(torch.float32)
        return ((exponent.long() + 1023) << 52).view(torch.float64)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a buffer on `like`'s device. On the CPU, faulting in small pages is a real cost."""
    return kernels.empty(shape, dtype) if like.is_cpu else like.new_empty(shape, dtype=dtype)


def _largest(rows: Tensor) -> Tensor:
    """Return each row's largest finite magnitude, as a column."""
    if rows.is_cpu:  # On a GPU, the `isfinite` test below would make the host wait.
        largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
        if largest.isfinite().all():
            return largest
    tops = [block.abs().nan_to_num_(0.0, 0.0).amax(1) for block in _blocks(rows)]
    return torch.stack(tops, 1).amax(1, keepdim=True)


def _blocks(rows: Tensor) -> Sequence[Tensor]:
    """Split rows into columns. On the CPU, a bucket-sized temporary costs more than its maths."""
    return rows.split(max(_BLOCK // len(rows), 1), 1) if rows.is_cpu else [rows]
