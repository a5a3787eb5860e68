"""Large products on a CPU with half arithmetic, and weight normalisation."""

import pytest
import torch
import torch.nn.functional as F
from ops.stand_ins import HALF, assert_like_stock, assert_near, gradients, leaves, nodes
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import halfwise as hw
from halfwise._compat import torch_kernels
from halfwise.ops import _products

fuses = pytest.mark.skipif(
    not torch_kernels.fuses_bias(torch.ones(1, dtype=HALF)), reason="needs bfloat16 arithmetic"
)

BIASED = {
    "linear": (F.linear, (2, 260, 16), (512, 16)),
    "keywords": (lambda x, w, b: F.linear(input=x, weight=w, bias=b), (520, 16), (512, 16)),
    "transposed rows": (lambda x, w, b: F.linear(x.transpose(0, 1), w, b), (2, 260, 16), (512, 16)),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), (520, 16), (16, 512)),
    "method": (lambda x, w, b: b.addmm(x.t(), w), (16, 520), (16, 512)),
}


@fuses
@pytest.mark.parametrize(("fn", "x", "weight"), BIASED.values(), ids=BIASED)
def test_a_fused_bias(fn, x, weight):
    inputs = [torch.randn(x), torch.randn(weight), torch.randn(512)]
    assert_like_stock(fn, inputs, "_Linear")
    ours = leaves(inputs, HALF)
    with hw.autocast():
        output = fn(*ours)
    assert gradients([output], ours)[1].stride() == ours[1].stride()


@fuses
def test_a_flop_counter_sees_a_fused_bias():
    with FlopCounterMode(display=False) as counter, hw.autocast():
        nn.Linear(16, 512)(torch.randn(520, 16))
    assert counter.get_total_flops() == 2 * 520 * 16 * 512


@pytest.fixture
def head(monkeypatch):
    """Return the inputs of a linear layer that counts as large."""
    monkeypatch.setattr(_products, "LARGE", 1 << 12)
    return [torch.randn(4, 25, 16), torch.randn(256, 16), torch.randn(256)]


@pytest.mark.parametrize("products", ["stock", "widened"])
@pytest.mark.parametrize("live", [0, 1, 16, 70, 100])
def test_rows_of_zeros_in_a_gradient_are_skipped(head, live, products, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", products)
    seed = torch.randn(100, 256).to(HALF)
    seed[torch.randperm(100)[live:]] = 0
    seed[::2, 0] = 0  # A row may be live although it starts with a zero.
    ours, wide = leaves(head, HALF), leaves(head, torch.float64)
    with hw.autocast():
        output = F.linear(*ours)
    with FlopCounterMode(display=False) as counter:
        found = torch.autograd.grad(output, ours, seed.view_as(output))
    assert counter.get_total_flops() <= 4 * min(100, live + 16) * 16 * 256
    assert_near(found, torch.autograd.grad(F.linear(*wide), wide, seed.double().view_as(output)))
    assert found[1].stride() == ours[1].stride()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, -1.0, 1e-30])
def test_one_value_keeps_a_row_live(head, value):
    ours, seed = leaves(head, HALF), torch.zeros(4, 25, 256, dtype=HALF)
    seed[3, 20, 200] = value
    with hw.autocast():
        output = F.linear(*ours)
    for grad in torch.autograd.grad(output, ours, seed):
        assert grad.any()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_normalisation(wrap, dim):
    layer, x = wrap(nn.Conv1d(4, 6, 3), dim=dim), torch.randn(2, 4, 9)
    weights = list(layer.parameters())
    with hw.autocast(hw.Policy(ops={"conv1d": "float32"})):
        output = layer(x)
    assert ("_WeightNorm" in nodes(output)) == (dim == 0)
    found, expected = ([y, *gradients([y], weights)] for y in (output, layer(x)))
    assert_near(found, expected, torch.float32, roundings=16)
