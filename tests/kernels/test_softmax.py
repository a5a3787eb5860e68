import math

import pytest
import torch

from halfwise import kernels
from halfwise.kernels.softmax import softmax_backward, softmax_forward

# Tiles, rows, strips and their tails, with exponentials kept and computed again.
SHAPES = [
    *((70, size, 1) for size in (1, 2, 5, 11, 23)),
    *((3, size, 1) for size in (6, 12, 24, 63, 64, 65, 2049, 8192, 8193)),
    *((2, size, inner) for size in (1, 9, 131) for inner in (2, 16, 19, 64, 147)),
    (131, 8, 8),
    (1, 2051, 3),
]


def run(x, grad, log, temperature=1.0, dim=1):
    return (
        softmax_forward(x, dim, log, temperature, grad.dtype),
        softmax_backward(grad, x, dim, log, temperature),
    )


def stock(x, grad, log, temperature=1.0, dtype=torch.float64):
    x = x.to(dtype).requires_grad_()
    y = (torch.log_softmax if log else torch.softmax)(x / temperature, 1)
    return y.detach(), *torch.autograd.grad(y, x, grad.to(dtype))


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(("wide", "temperature"), [(False, 1.0), (True, 1.0), (False, 0.7)])
def test_one_rounding(backend, half, assert_rounded, log, wide, temperature):
    for shape in SHAPES:
        # Stock float32 sums a column in one run, where each term can add a rounding.
        units = 32 + (shape[1] if backend == "reference" else 0)
        x = (2 * torch.randn(shape) + 50).to(half)
        grad = torch.randn(shape).to(torch.float32 if wide else half)
        y, dx = run(x, grad, log, temperature)
        exact_y, exact_dx = stock(x, grad, log, temperature)
        assert (y.dtype, dx.dtype) == (grad.dtype, half)
        assert_rounded(y, exact_y, units=units, scale=exact_y.abs() + log)
        size = grad.abs()
        if log:
            scale = size + exact_y.exp() * size.sum(1, keepdim=True)
        else:
            scale = exact_y * (size + (exact_y * size).sum(1, keepdim=True))
        assert_rounded(dx, exact_dx, units=units, scale=scale)


@pytest.mark.parametrize("shape", [(1, 1_000_003, 1), (1, 50_001, 17)])
@pytest.mark.parametrize("name", kernels.instruction_sets())
def test_long_native_sums_do_not_drift(name, shape):
    x = torch.full(shape, -0.4, dtype=torch.float16)
    x[:, 0] = 0
    with kernels.use(name):
        y = softmax_forward(x, 1, False, 1.0, torch.float32)
    torch.testing.assert_close(y.double(), x.double().softmax(1), rtol=1e-6, atol=0)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("shape", [(6, 5, 1), (6, 77, 1), (6, 5, 70), (6, 9000, 1)])
def test_nan_and_inf_are_as_in_float32(backend, half, log, shape):
    x, grad = torch.randn(shape).to(half), torch.randn(shape).to(half)
    x[0, 1:-1], x[1], x[2, -1], x[3, 0], x[4, -1] = -math.inf, -math.inf, math.inf, *[math.nan] * 2
    x[5, 1] = torch.finfo(half).min
    expected = [t.to(half) for t in stock(x, grad, log, dtype=torch.float32)]
    y, dx = run(x, grad, log)
    torch.testing.assert_close([y, dx], expected, equal_nan=True, atol=1e-4, rtol=0.01)
    assert (y[0, 1:-1] == (-math.inf if log else 0)).all()


def test_strides(backend, half):
    x = torch.randn(6, 80, 10).to(half)[1::2, ::2].transpose(0, 2)
    grad = torch.randn(40, 1).to(half).expand_as(x)
    expected = run(x.contiguous(), grad.contiguous(), False)
    torch.testing.assert_close(run(x, grad, False), expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_no_dimensions_or_no_elements(any_kernels, shape, temperature):
    x = torch.randn(shape).half()
    expected = torch.ones_like(x), torch.zeros_like(x)
    torch.testing.assert_close(run(x, x, False, temperature, 0), expected, rtol=0, atol=0)


def test_bad_arguments(any_kernels):
    x = torch.randn(3, 4).half()
    with pytest.raises(TypeError, match="not float32"):
        run(x.float(), x, False)
    with pytest.raises(TypeError, match="cannot be bfloat16"):
        run(x, x.bfloat16(), False)
    with pytest.raises(ValueError, match="shape"):
        run(x, x[:2], False)
    with pytest.raises(IndexError, match="dim 2"):
        run(x, x, False, dim=2)


@pytest.mark.parametrize("shape", [(20_001, 5, 1), (301, 333, 1), (3, 200, 211)])
def test_thread_count(same_on_any_threads, shape):
    x, grad = torch.randn(shape).bfloat16(), torch.randn(shape)
    same_on_any_threads(lambda: (run(x, grad, False), run(x, grad, True)))
