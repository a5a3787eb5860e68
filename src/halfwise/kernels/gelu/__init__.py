"""GELU of half tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels._memory import empty_like
from halfwise.kernels._tensors import HALF_CODES, address_or_null, laid_out_as


@graph_op(lambda input, *_: torch.empty_like(input))
def gelu(input: Tensor, approximate: str, grad: Tensor | None = None) -> Tensor:
    """Return the result, or, given the result's gradient, the input's. Either is rounded once."""
    if input.dtype not in HALF_CODES:
        raise TypeError("input must be float16 or bfloat16")
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    if grad is not None and (grad.shape, grad.dtype) != (input.shape, input.dtype):
        raise ValueError("grad must have the shape and type of the input")
    kernels = kernels_for(input, input if grad is None else grad)
    if kernels and (out := empty_like(input)) is not None:
        input, grad = laid_out_as(out, input), None if grad is None else laid_out_as(out, grad)
        span = HALF_CODES[input.dtype], input.data_ptr(), input.numel()
        places = address_or_null(grad), out.data_ptr()
        kernels.gelu(span, approximate == "tanh", *places, torch.get_num_threads())
        return out
    if grad is None:
        return F.gelu(input, approximate=approximate)
    return torch.ops.aten.gelu_backward(grad, input, approximate=approximate)
