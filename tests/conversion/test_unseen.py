"""Inputs unlike the examples: padded, larger, or taking another branch."""

import onnx_models
import pytest
import torch
from onnx_models import convert, model, normal, weight
from torch import nn, randn

import halfwise as hw


class Attention(nn.Module):
    def __init__(self, scores):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))
        self.scores = scores
        self.eval()

    def forward(self, x, keep):
        return self.scores(self.q(x) / 6, self.k(x).mT, keep[:, None]).softmax(-1) @ self.v(x)


def error(result, module, *args):
    wanted = module(*args)
    return ((result.model(*args) - wanted).norm() / wanted.norm()).item()


def filled(keep, value):
    return torch.zeros_like(keep).masked_fill(keep == 0, value)


MASKS = {
    "divided": lambda q, k, keep: q @ k + (keep - 1) / 1e-9,
    "in two steps": lambda q, k, keep: q @ k - (1 - keep) * 1000 * 1000,
    "moderate": lambda q, k, keep: q @ k + (1 - keep) * -5000,
    "clamped": lambda q, k, keep: q @ k + filled(keep, -torch.inf).clamp(min=-1e9),
    "then scaled": lambda q, k, keep: (q @ k + (keep - 1) * 5000) * 20,
    "in the product": lambda q, k, keep: torch.baddbmm(filled(keep, -1e9), q, k),
    "computed, in the product": lambda q, k, keep: torch.baddbmm((keep - 1) / 1e-9, q, k),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_is_all_zeros_on_the_examples(name):
    torch.manual_seed(0)
    module, keep = Attention(MASKS[name]), torch.ones(3, 7)
    result = hw.convert(module, [(randn(3, 7, 32), keep)])
    keep[0, 3:], keep[1] = 0, 0
    assert error(result, module, randn(3, 7, 32), keep) < 1e-2
    assert result.half_share > 0.9


def test_a_mask_of_infinities_leaves_the_product_in_half():
    module = Attention(lambda q, k, keep: torch.baddbmm(filled(keep, -torch.inf), q, k))
    assert hw.convert(module, [(randn(3, 7, 32), torch.ones(3, 7))]).half_share == 1


def test_a_count_of_elements_that_half_cannot_hold():
    body = """
        h = MatMul(x, w)  s = Size(x)  f = Cast<to=1>(s)
        d = Div(h, f)  g = Mul(d, f)  y = MatMul(g, w)
    """
    original = model(body, w=weight())
    result = convert(original, (normal(4, 16),))
    assert onnx_models.error(result, original, x=normal(5000, 16)) < 1e-2


def test_headroom_covers_a_product_of_two_values_that_grow():
    torch.manual_seed(0)
    module, keep = Attention(lambda q, k, _: q @ k * 1e-4), torch.ones(2, 5)
    result = hw.convert(module, [(70 * randn(2, 5, 32), keep)])
    assert result.half_share == 1
    assert error(result, module, 400 * randn(2, 5, 32), keep) < 1e-2


def test_headroom_covers_a_gate_but_a_norm_stops_the_growth():
    gate = "a = MatMul(h, w)  b = MatMul(h, v)  g = Mul(a, b)  y = MatMul(g, w)"
    x, weights = normal(4, 16), {"w": 30 * weight(), "v": 30 * weight(2), "s": [1.0] * 16}
    original = model(f"h = Mul(x, s) {gate}", **weights)
    assert onnx_models.error(convert(original, (x,)), original, x=6 * x) < 1e-2
    assert "g" in onnx_models.half_nodes(
        convert(model(f"h = LayerNormalization(x, s) {gate}", **weights), (x,))
    )
