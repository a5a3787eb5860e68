"""Softmax by the stock float32 ops. Autograd can differentiate `backward` to any order."""

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_kernels


def forward(input: Tensor, dim: int, log: bool, temperature: float, dtype: torch.dtype) -> Tensor:
    softmax = torch.log_softmax if log else torch.softmax
    with torch_dispatch.without_autocast():
        if temperature != 1 and input.numel():
            # Shifted first, so that the division neither overflows nor blurs large values.
            input = input.float()
            input = (input - input.detach().amax(dim, keepdim=True)) / temperature
        elif input.is_cuda:  # There, the half kernel sums in float32 and rounds once.
            return softmax(input, dim, dtype)
        return softmax(input, dim, torch.float32).to(dtype)


def backward(grad: Tensor, input: Tensor, dim: int, log: bool, temperature: float) -> Tensor:
    # Widened here, since CUDA's softmax from float16 to float32 has a derivative in float16.
    wide = input.float() if torch.is_grad_enabled() else input
    output = forward(wide, dim, log, temperature, torch.float32)
    with torch_dispatch.without_autocast():
        result = torch_kernels.softmax_gradient(grad.float(), output, dim, log)
    return (result if temperature == 1 else result / temperature).to(input.dtype)
