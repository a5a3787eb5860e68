"""Whatever feeds a discrete choice stays exact, and nothing else is held back for it."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx_models import F16, F32, convert, half_nodes, model, normal, stored, weight
from onnx_tools import in_real_half, run
from torch import nn

import halfwise as hw

X, MANY = normal(2, 16), normal(5000, 16, seed=9)
ALL_HALF = hw.Policy("float16", ops={"*": "half"})
ONNX_CHOICES = {
    "argmax": "i = ArgMax<axis=1>(h)  y = Cast<to=1>(i)",
    "code book": "i = ArgMin<axis=1, keepdims=0>(h)  y = Gather(codes, i)",
    "top k": "t, i = TopK(h, three)  y = Cast<to=1>(i)",
    "hardmax": "y = Hardmax(h)",
    "threshold": "c = Greater(h, half)  y = Where(c, half, zero)",
    "jump": "c = Greater(h, half)  y = Where(c, h, zero)",
    "gate": "c = Greater(h, zero)  n = Neg(x)  y = Where(c, x, n)",
    "sign": "y = Sign(h)",
    "one hot": "m = ReduceMax(h, last)  c = Equal(h, m)  y = Cast<to=1>(c)",
    "quantiser": "q = QuantizeLinear(h, half)  y = DequantizeLinear(q, half)",
    "two pieces that do not meet": "c = Greater(h, zero)  u = Add(h, half)  y = Where(c, u, h)",
    "learned threshold": "c = Greater(h, levels)  y = Where(c, h, zero)",
    "dead units": "r = Relu(h)  c = Equal(r, zero)  y = Cast<to=1>(c)",
    "hard shrink": "y = Shrink(h)",
    "after an unknown op": "u = com.microsoft.Gelu(h)  i = ArgMax<axis=1>(u)  y = Cast<to=1>(i)",
}
ONNX_SMOOTH = {
    "leaky": "c = Greater(h, zero)  s = Mul(h, half)  y = Where(c, h, s)",
    "ramp": "c = Greater(h, zero)  f = Cast<to=1>(c)  y = Mul(h, f)",
    "clamp": "c = Less(h, half)  n = Not(c)  y = Where(n, half, h)",
    "softplus": """s = Mul(h, half)  p = Softplus(s)  q = Div(p, half)  c = Greater(s, twenty)
        y = Where(c, h, q)""",
    "nan_to_num": "i = IsInf(h)  p = Greater(h, zero)  c = And(i, p)  y = Where(c, half, h)",
    "soft shrink": "y = Shrink<bias=0.5>(h)",
    "largest values": "y, i = TopK(h, three)",
    "guard": "c = IsNaN(h)  y = Where(c, zero, h)",
    "finite": "a = Abs(h)  c = Less(a, infinity)  y = Where(c, x, zero)",
}


def choosing(body):
    constants = {"zero": 0.0, "half": 0.5, "infinity": np.inf, "three": [3], "last": [-1]}
    constants |= {"twenty": 20.0, "levels": np.linspace(0.5, 1, 16)}
    weights = {"w": weight(), "v": weight(2), "codes": np.arange(256.0).reshape(16, 16)}
    text, outputs = f"h = MatMul(x, w) {body} z = MatMul(h, v)", "float[?,?] y, float[n,16] z"
    return model(text, outputs=outputs, **weights, **constants)


def changed(result, original, x):
    got, wanted = (run(m, {"x": x})[0] for m in (in_real_half(result.model), original))
    return np.count_nonzero(abs(got - wanted) > 0.01)


@pytest.mark.parametrize("name", ONNX_CHOICES)
def test_an_onnx_choice_is_the_same_on_unseen_inputs(name):
    original = choosing(ONNX_CHOICES[name])
    assert changed(convert(original, policy=ALL_HALF), original, MANY)
    result = convert(original, (X,))
    assert not changed(result, original, MANY)
    assert (stored(result)["w"], stored(result)["v"]) == (F32, F16)
    assert "z" in half_nodes(result)
    assert "All that feeds a choice" in str(result)


@pytest.mark.parametrize("name", ONNX_SMOOTH)
def test_a_test_that_makes_no_jump_holds_nothing_back(name):
    assert convert(choosing(ONNX_SMOOTH[name]), (X,)).half_share == 1


def test_a_policy_waives_a_choice_by_naming_it():
    policy = hw.Policy("float16", ops={"argmax": "follow"})
    counted = "i = ArgMax<axis=1>(h)  f = Cast<to=1>(i)  r = Floor(f)  y = Sign(r)"
    result = convert(choosing(counted), (X,), policy=policy)
    assert result.half_share == 1
    assert not result.notes


def test_the_condition_of_a_branch():
    body = """
        s = ReduceSum<keepdims=0>(h)  c = Greater(s, zero)
        y = If(c) <then_branch = a () => (float[n,16] t) { t = Relu(x) },
                   else_branch = b () => (float[n,16] e) { e = Neg(x) }>"""
    assert half_nodes(convert(choosing(body), (X,), (-X,))) == {"z"}


def test_large_weights_that_feed_rounding_keep_every_bit():
    shapes = "float[n,1200] x", "float[n,1200] y"
    original = model("h = MatMul(x, w)  y = Ceil(h)", *shapes, w=weight(size=1200))
    result = convert(original, (normal(1, 1200),))
    assert stored(result) == {"w": onnx.TensorProto.FLOAT}
    assert not changed(result, original, normal(200, 1200, seed=1))


class Choosing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(16, 16), nn.Linear(16, 16), function
        self.eval()

    def forward(self, x):
        h = self.a(x)
        return self.function(h, x).float(), self.b(h)


CHOICES = {
    "maximum": lambda h, x: h.max(1).indices,
    "median": lambda h, x: h.median(1).indices,
    "sort": lambda h, x: x.gather(1, h.sort(1).indices),
    "router": lambda h, x: x.gather(1, h.softmax(1).topk(2).indices),
    "buckets": lambda h, x: torch.bucketize(h, torch.linspace(-1, 1, 9)),
    "flag": lambda h, x: h.sigmoid() > 0.3,
    "masked": lambda h, x: x.masked_fill(h < 0, 9),
    "threshold": lambda h, x: F.threshold(h, 0.5, 9),
    "k-sparse": lambda h, x: h * (h >= h.topk(3).values[:, -1:]),
    "binarised": lambda h, x: h.sign() * h.abs().amax(),
    "opposite constant": lambda h, x: torch.where(h > 0.5, h, -0.5),
    "opposite pieces": lambda h, x: torch.where(h > 2, h - 1, 1 - h),
    "active units": lambda h, x: h.relu().bool(),
    "histogram": lambda h, x: h.histc(8, -2, 2),
    "nearest pixel": lambda h, x: F.grid_sample(
        torch.eye(4)[None, None], h.view(1, -1, 8, 2), "nearest", align_corners=False
    ),
}
SMOOTH = {
    "elu": lambda h, x: torch.where(h > 0, h, h.exp() - 1),
    "huber": lambda h, x: torch.where(h.abs() < 1, h * h / 2, h.abs() - 0.5),
    "signed log": lambda h, x: h.sign() * h.abs().log1p(),
    "clamp": lambda h, x: h.masked_fill(h > 1, 1),
    "relu": lambda h, x: torch.where(h > 0, h, torch.zeros_like(h)) + F.threshold(h, 0, 0),
    "learned slope": lambda h, x: torch.where(h > 0, h, h * x),
    "maximum": lambda h, x: torch.where(h > x, h, x),
    "clipped norm": lambda h, x: torch.where((n := h.norm()) > 1, h / n, h),
    "safe division": lambda h, x: torch.where((n := h.square().sum()) > 1e-8, x / n, 0),
    "values": lambda h, x: h.sort(1).values + h.max(1, keepdim=True).values,
    "of the input": lambda h, x: h * (x > 0.5),
    "infinite": lambda h, x: h.masked_fill(h == -torch.inf, 0),
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_pytorch_choice_is_the_same_on_unseen_inputs(name):
    module, x = Choosing(CHOICES[name]), torch.from_numpy(MANY)
    result = hw.convert(module, [(x[:2],)])
    assert torch.equal(result.model(x)[0], module(x)[0])
    assert result.model.b.weight.dtype == torch.float16


@pytest.mark.parametrize("name", SMOOTH)
def test_a_piecewise_function_holds_nothing_back(name):
    assert hw.convert(Choosing(SMOOTH[name]), [(X,)]).half_share == 1
