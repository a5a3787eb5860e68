"""Products that are not rounded to half: the rule "wide", outer products and fixed filters."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfwise as hw
from halfwise.ops import _wide

# Each takes an input of (rows, depth), a weight of (features, depth) and a bias.
PRODUCTS = {
    "linear": F.linear,
    "linear by name": lambda x, w, b: F.linear(input=x[None], weight=w, bias=b)[0],
    "matmul": lambda x, w, b: (x[None] @ w.T)[0] + b,
    "mm": lambda x, w, b: x.mm(w.T) + b,
    "addmm": lambda x, w, b: torch.addmm(b, x, w.T),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x[None], w.T[None])[0],
    "einsum": lambda x, w, b: torch.einsum("rd,fd->rf", x, w) + b,
    "conv1d": lambda x, w, b: F.conv1d(x[..., None], w[..., None], b)[..., 0],
}


def error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


def operands(rows, size):
    shapes = (rows, size), (size + 8, size), (size + 8,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("rows", "size"), [(3, 16), (64, 264)])
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_operands_are_half_and_the_result_is_not(product, rows, size, half, device):
    given = operands(rows, size)
    with hw.autocast(hw.Policy(half, ops={"*": "wide"})):
        result = product(*given)
    exact = [
        t.detach().double().requires_grad_() for t in (*(t.to(half) for t in given[:2]), given[2])
    ]
    wanted, grad = product(*exact), torch.randn_like(result)
    assert result.dtype == torch.float32
    assert error(result, wanted) < 1e-5
    pairs = (
        torch.autograd.grad(result, given, grad),
        torch.autograd.grad(wanted, exact, grad.double()),
    )
    assert all(error(*pair) < torch.finfo(half).eps for pair in zip(*pairs, strict=True))


def test_one_row_infinities_and_second_derivatives_in_two_passes(device):
    x, w, b = operands(1, 2048)
    with hw.autocast(hw.Policy(ops={"linear": "wide"})):
        result = F.linear(x, w, b)
        assert F.linear(torch.full_like(x, torch.inf), w.abs()).isposinf().all()
    narrow = [t.detach().bfloat16().double() for t in (x, w)]
    assert error(result, F.linear(*narrow, b.double())) < 1e-5
    (first,) = torch.autograd.grad(result.sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), w)[0].eq(1).all()


def test_a_wide_result_has_the_range_of_float32(device):
    with hw.autocast(hw.Policy("float16", ops={"mm": "wide"})):
        assert torch.full((1, 4), 512.0).mm(torch.full((4, 1), 512.0)).item() == 2**20


def test_the_product_for_cuda_has_both_gradients():
    x, w = (torch.empty(n, 8, dtype=torch.half, device="meta", requires_grad=True) for n in (3, 5))
    result = _wide._OnePass.apply(x, w)
    grads = torch.autograd.grad(result.sum(), (x, w))
    assert (result.dtype, result.shape) == (torch.float32, (3, 5))
    assert [(g.dtype, g.shape) for g in grads] == [(t.dtype, t.shape) for t in (x, w)]


def test_a_wide_module_changes_only_its_products():
    model = nn.Sequential(nn.Sequential(nn.ReLU(), nn.Identity()), nn.Sequential(nn.Linear(4, 4)))
    x = torch.randn(2, 4).bfloat16()
    hw.prepare(model, policy=hw.Policy(modules={"0": "wide", "1": "wide"}, outputs="half"))
    with hw.autocast():
        assert (model[0](x).dtype, model[1](x).dtype) == (torch.bfloat16, torch.float32)
    with pytest.raises(ValueError, match='"wide" is for products'):
        hw.Policy(ops={"softmax": "wide"})


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_output_layer_is_wide(backend):
    torch.compiler.reset()
    model, x = hw.prepare(nn.Sequential(nn.Linear(128, 256))), torch.randn(200, 128)
    for factor in x, model[0].weight.data:  # Inductor may skip their rounding.
        factor.copy_(factor.bfloat16())
    result = torch.compile(lambda x: model(x), backend=backend, fullgraph=True)(x)
    weight, bias = model[0].weight.bfloat16().double(), model[0].bias.double()
    assert error(result, F.linear(x.bfloat16().double(), weight, bias)) < 1e-5
    result.sum().backward()
    assert error(model[0].weight.grad[0], x.double().sum(0)) < 2**-7


@pytest.mark.parametrize(
    "layer",
    [
        lambda t, w, b: F.linear(t, w, b),
        lambda t, w, b: torch.addmm(b, t, w.T),
        lambda t, w, b: F.conv1d(t[..., None], w[..., None], b),
    ],
)
def test_a_layer_of_one_feature_keeps_its_digits(layer, half, device):
    given = torch.arange(1000.0)[:, None], *map(nn.Parameter, (torch.rand(8, 1), torch.rand(8)))
    with hw.autocast(half):
        result = layer(*given).sin()
    assert error(result, layer(*(t.double() for t in given)).sin()) < 1e-4


@pytest.mark.parametrize("frozen", [torch.clone, lambda w: nn.Parameter(w, requires_grad=False)])
def test_a_fixed_filter_follows_its_input(frozen, half, device):
    image, window = 0.9 + 0.02 * torch.rand(1, 3, 16, 16), frozen(torch.full((3, 1, 5, 5), 0.04))

    def variance(x, w):
        return F.conv2d(x * x, w, groups=3) - F.conv2d(x, w, groups=3) ** 2

    with hw.autocast(half):
        assert F.conv2d(image.to(half), window, groups=3).dtype == half
        assert F.conv2d(image, nn.Parameter(window.clone()), groups=3).dtype == half
        found = variance(image, window)
    assert error(found, variance(image.double(), window.double())) < 0.02


def test_a_strict_program_keeps_its_half_layers(device):
    x, weight = torch.ones(2, 1, 1), torch.ones(1, 1, 1)
    with hw.autocast(hw.Policy(strict=True)):
        assert F.linear(x, weight[0]).dtype == F.conv1d(x, weight).dtype == torch.bfloat16
