"""cuBLAS splits a product that has a long sum and a small result."""

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings

import halfwise as hw

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("shape", [(16, 1 << 16), (1 << 16, 16)], ids=["forward", "backward"])
def test_a_long_sum_rounds_once(half, shape):
    x = torch.randn(shape, device="cuda").to(half)
    weight = torch.randn(16, shape[1], device="cuda").to(half).requires_grad_()
    grad = torch.randn(shape[0], 16, device="cuda").to(half)
    with hw.autocast(half):
        result = F.linear(x, weight)
    result.backward(grad)
    # These bounds leave room for one rounding, and not for another in each part of the sum.
    for got, exact in (
        (result, x.double() @ weight.double().T),
        (weight.grad, grad.double().T @ x.double()),
    ):
        assert roundings(got, exact, half) <= roundings(exact.to(half), exact, half) + 0.25
