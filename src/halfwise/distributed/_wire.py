"""How rows of numbers travel: in a narrow type, each with a scale if that type needs one."""

import torch
from torch import Tensor

# A row's largest value goes just under 2**15, where rounding cannot reach float16's infinity.
_TOP = 15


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
        largest = rows.abs().nan_to_num_(0.0, 0.0).amax(1, keepdim=True).to(self.wide)
        limit = 126 if self.wide == torch.float32 else 1022
        shift = (_TOP - torch.frexp(largest).exponent).clamp(-limit, limit)
        message = rows.new_empty((len(rows), rows.shape[1] + 1), dtype=self.dtype)
        torch.mul(rows, self._power_of_two(shift), out=message[:, :-1])
        message.view(torch.int16)[:, -1:] = shift
        return message

    def decode(self, message: Tensor) -> Tensor:
        """Return the rows' exact values, in the wire's own type if it has no scale."""
        if not self.is_scaled:
            return message
        shift = message.view(torch.int16)[:, -1:]
        return message[:, :-1].to(self.wide).mul_(self._power_of_two(-shift))

    def _power_of_two(self, exponent: Tensor) -> Tensor:
        # Built from bits, since `exp2` is not promised to be exact on every device.
        if self.wide == torch.float32:
            return ((exponent.int() + 127) << 23).view(torch.float32)
        return ((exponent.long() + 1023) << 52).view(torch.float64)
