"""`hw.Cast`."""

from typing import Any, final

import torch
from torch import nn

from halfwise._core import map_tensors, type_name
from halfwise.policy import choose_dtype


@final
class Cast(nn.Module):
    """A layer that casts its float inputs to `dtype`, and their gradients back.

    Tensors inside tuples, lists, dicts and dataclasses are cast too. Integers and booleans pass
    through. Several inputs give a tuple.

    Example:
        >>> nn.Sequential(hw.Cast("float16"), nn.Conv1d(80, 256, 5))
    """

    __module__ = "halfwise"

    def __init__(self, dtype: torch.dtype | str) -> None:
        super().__init__()
        self.dtype = choose_dtype(dtype, also=("float64",))

    def forward(self, *inputs: Any) -> Any:
        outputs = map_tensors(lambda t: t.to(self.dtype) if t.is_floating_point() else t, inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def extra_repr(self) -> str:
        return type_name(self.dtype)
