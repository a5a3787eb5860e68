import math

import pytest
import torch

from halfwise import kernels
from halfwise.kernels.gelu import gelu


@pytest.fixture(params=["none", "tanh"])
def form(request):
    return request.param


def run(x, grad, form):
    return gelu(x, form), gelu(x, form, grad)


def curve(x, form):
    """Return what multiplies x, and its derivative. Stock float64 cancels in the negative tail."""
    if form == "none":
        return (-x / math.sqrt(2)).erfc() / 2, (-x * x / 2).exp() / math.sqrt(2 * math.pi)
    u, slope = (
        math.sqrt(8 / math.pi) * each for each in (x + 0.044715 * x**3, 1 + 0.134145 * x**2)
    )
    return u.sigmoid(), u.sigmoid() * (-u).sigmoid() * slope


def test_every_finite_value_is_rounded_once(backend, half, form, assert_rounded):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(half)
    # The reference is the stock op, whose own squares and sums overflow.
    x = x[x.abs() < (1e18 if backend == "reference" else math.inf)]
    grad = (torch.rand(len(x)) + 0.5).to(half)
    (y, dx), x, grad = run(x, grad, form), x.double(), grad.double()
    value, slope = curve(x, form)
    size, slope_size = value, value + (x * slope).abs()
    if backend == "reference":
        size, slope_size = 1, 1 + x.abs().clamp(max=10)
    else:
        # An exponential magnifies its argument's rounding, and is zero below float32's range.
        gain = 1 + (form == "tanh") * value.log().abs().clamp(max=90) / 2
        size, slope_size = size * gain + 1e-31, slope_size * gain + 1e-29
    assert (y.dtype, dx.dtype) == (half, half)
    assert_rounded(y, x * value, units=8, scale=x.abs() * size + 1e-31)
    assert_rounded(dx, (value + x * slope) * grad, units=8, scale=slope_size * grad)


def test_the_formulas_are_the_stock_ones(form):
    x = torch.linspace(-4, 4, 33, dtype=torch.float64, requires_grad=True)
    y, (value, slope) = torch.nn.functional.gelu(x, approximate=form), curve(x, form)
    torch.testing.assert_close(
        (x * value, value + x * slope), (y, *torch.autograd.grad(y.sum(), x))
    )


@pytest.mark.parametrize("name", kernels.instruction_sets())
def test_packs_vectors_and_tails_agree(name, half, form):
    x, grad = torch.randn(2, 128).to(half)
    with kernels.use(name):
        y, dx = run(x, grad, form)
        for n in 1, 3, 4, 15, 16, 17, 63, 65, 127:
            expected = y[-n:], dx[-n:]
            torch.testing.assert_close(run(x[-n:], grad[-n:], form), expected, rtol=0, atol=0)


def test_nan_and_inf_stay_visible(backend, half, form):
    x = torch.tensor([math.nan, math.inf, -math.inf, 1, 1, 1], dtype=half).repeat(12)
    grad = torch.tensor([1, 1, 1, math.nan, math.inf, 1], dtype=half).repeat(12)
    y, dx = run(x, grad, form)
    assert torch.equal(y.isfinite(), x.isfinite())
    assert torch.equal(dx.isfinite(), (x * grad).isfinite())


@pytest.mark.parametrize("shape", [(3, 5, 7), (1, 9, 1)])
def test_strides(backend, half, restrided, shape):
    for x in restrided(torch.randn(shape).to(half)):
        for grad in restrided(torch.randn(shape).to(half)):
            expected = run(x.contiguous(), grad.contiguous(), "tanh")
            torch.testing.assert_close(run(x, grad, "tanh"), expected, rtol=0, atol=0)


def test_negative_views(any_kernels, half, form):
    x, grad = torch.randn(2, 9).to(half)
    torch.testing.assert_close(run(x._neg_view(), grad, form), run(-x, grad, form))
    torch.testing.assert_close(run(x, grad._neg_view(), form), run(x, -grad, form))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_no_dimensions_or_no_elements(any_kernels, shape):
    x = torch.zeros(shape).half()
    torch.testing.assert_close(run(x, x + 2, "none"), (x, x + 1), rtol=0, atol=0)


def test_bad_arguments(any_kernels):
    x = torch.randn(3, 4).half()
    with pytest.raises(TypeError, match="float16 or bfloat16"):
        gelu(x.float(), "none")
    with pytest.raises(ValueError, match="'none' or 'tanh', not 'Tanh'"):
        gelu(x, "Tanh")
    for grad in x[:1], x.bfloat16():
        with pytest.raises(ValueError, match="shape and type"):
            gelu(x, "none", grad)


def test_thread_count(same_on_any_threads, form):
    x, grad = torch.randn(2, 100_003).bfloat16()
    same_on_any_threads(lambda: run(x, grad, form))
