"""How rows of numbers travel: in a narrow type, each with a scale if that type needs one."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# A row's largest value goes just under 2**15, where rounding cannot reach float16's infinity.
_TOP = 15
_BLOCK = 1 << 16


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
        tops = [block.abs().nan_to_num_(0.0, 0.0).amax(1) for block in _blocks(rows)]
        largest = torch.stack(tops, 1).amax(1, keepdim=True).to(self.wide)
        limit = 126 if self.wide == torch.float32 else 1022
        shift = (_TOP - torch.frexp(largest).exponent).clamp(-limit, limit)
        scale = self._power_of_two(shift)
        message = rows.new_empty((len(rows), rows.shape[1] + 1), dtype=self.dtype)
        for target, block in zip(_blocks(message[:, :-1]), _blocks(rows), strict=True):
            target.copy_(block * scale)
        message.view(torch.int16)[:, -1:] = shift
        return message

    def add(self, message: Tensor) -> Tensor:
        """Return the sum of the rows, as one wide row."""
        sums = [block.sum(0, keepdim=True, dtype=self.wide) for block in self._decode(message)]
        return torch.cat(sums, 1)

    def decode(self, message: Tensor, rows: Tensor) -> None:
        """Write the message's values to `rows`."""
        for target, block in zip(_blocks(rows), self._decode(message), strict=True):
            target.copy_(block)

    def _decode(self, message: Tensor) -> Iterable[Tensor]:
        if not self.is_scaled:
            return _blocks(message)
        scale = self._power_of_two(-message.view(torch.int16)[:, -1:])
        return (block.to(self.wide).mul_(scale) for block in _blocks(message[:, :-1]))

    def _power_of_two(self, exponent: Tensor) -> Tensor:
        # Built from bits, since `exp2` is not promised to be exact on every device.
        if self.wide == torch.float32:
            return ((exponent.int() + 127) << 23).view(torch.float32)
        return ((exponent.long() + 1023) << 52).view(torch.float64)


def _blocks(rows: Tensor) -> Sequence[Tensor]:
    """Split rows into columns. On the CPU, a bucket-sized temporary costs more than its maths."""
    return rows.split(max(_BLOCK // len(rows), 1), 1) if rows.is_cpu else [rows]
