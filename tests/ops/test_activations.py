"""Two derivatives of each activation function, at every value of each half type."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import halfwise as hw

NAMES = """gelu silu mish elu celu selu softplus softsign logsigmoid sigmoid tanh tanhshrink
    hardswish hardtanh relu relu6 leaky_relu rrelu softshrink hardshrink"""
FUNCTIONS = {
    **{name: getattr(F, name) for name in NAMES.split()},
    "tanh gelu": functools.partial(F.gelu, approximate="tanh"),
    "silu in place": lambda x: F.silu(x.clone(), inplace=True),
    "mish in a view": lambda x: F.mish(x.clone()[:], inplace=True),
    "silu in a view": lambda x: F.silu(x.clone()[:], inplace=True),
    "elu in place": lambda x: F.elu_(x.clone()),
    "glu": lambda x: F.glu(torch.cat([torch.ones_like(x), x])),
    "checkpointed gelu": lambda x: checkpoint(F.gelu, x, use_reentrant=False),
    **{name: getattr(torch, name) for name in ("erf", "erfc", "atan", "asinh")},
}


def exact(name, x):
    """Even in float64, the stock Mish's derivatives overflow."""
    function = (lambda x: x * F.softplus(x).tanh()) if "mish" in name else FUNCTIONS[name]
    return derivatives(function, x.double())


def every_value(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    return values[values.abs() < 1e38]


def derivatives(function, x):
    x = x.clone().requires_grad_()
    y = function(x).sum()
    (first,) = torch.autograd.grad(y, x, create_graph=True)
    return first, torch.autograd.grad((first.double() + 0 * x).sum(), x)[0]


def assert_right(got, want, dtype):
    """Each derivative is at most about 1, so the error is counted in roundings of that."""
    assert (got.double() - want).abs().max() <= 1.1 * torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("name", FUNCTIONS)
def test_over_the_whole_range(name, half):
    function, x = FUNCTIONS[name], every_value(half)
    for part in [x, x[::4]] if "gelu" in name else [x]:  # A large GELU has a kernel of its own.
        found = derivatives(hw.autocast(half)(function), part)
        for got, want in zip(found, exact(name, part), strict=True):
            assert_right(got, want, half)


@pytest.mark.parametrize("way", ["optimizer.grad", "autograd.grad", "after the model"])
@pytest.mark.parametrize("kind", [torch.nn.GELU, torch.nn.SiLU])
def test_with_a_prepared_model(kind, way, half):
    model = torch.nn.Sequential(torch.nn.PReLU(init=1.0), *[kind()][: way != "after the model"])
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer = hw.prepare(model, optimizer, policy=half, loss_scale=None)
    x = every_value(half)[::4].clone().requires_grad_()
    with hw.autocast(half):
        y = kind()(model(x).to(half)) if way == "after the model" else model[1](x)
    take = optimizer.grad if way == "optimizer.grad" else torch.autograd.grad
    (first,) = take(y.sum(), x, create_graph=True)
    found = first, torch.autograd.grad(first.sum(), x)[0]
    for got, want in zip(found, derivatives(kind(), x.detach().double()), strict=True):
        assert_right(got, want, half)


@pytest.mark.parametrize("name", ["gelu", "tanh gelu", "silu", "mish", "silu in place"])
def test_under_torch_func(name, half):
    function, x = FUNCTIONS[name], every_value(half)[::16]
    second = torch.vmap(torch.func.grad(torch.func.grad(hw.autocast(half)(function))))
    assert_right(second(x), exact(name, x)[1], half)


@pytest.mark.parametrize("name", ["gelu", "silu", "mish", "silu in place", "mish in a view", "glu"])
def test_the_result_and_the_gradient_are_the_stock_ones(name, half):
    function, x = FUNCTIONS[name], torch.randn(64).to(half).requires_grad_()
    results = hw.autocast(half)(function)(x), function(x)
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(y, x, x)[0] for y in results))
