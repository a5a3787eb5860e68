"""What no example measured computes in float32, and examples that measure nothing are refused."""

import numpy as np
import pytest
import torch
from onnx_models import F16, convert, error, half_nodes, model, normal, stored, weight
from torch import nn

import halfwise as hw

X, W = normal(4, 16), weight()
ALL_HALF = hw.Policy("float16", ops={"*": "half"})


def overflowing():
    module = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)).eval()
    module[0].weight.data *= 1e4
    return module, 100 * torch.randn(4, 16)


def is_right(result, module, x):
    with torch.no_grad():
        exact = module.double()(x.double())
        module.float()
        return (result.model(x) - exact).norm() < 3e-3 * exact.norm()


def test_without_examples_only_the_weights_are_half():
    original = model("h = MatMul(x, w)  y = Softsign(h)", w=1e3 * W)
    assert not error(convert(original, policy=ALL_HALF), original, x=100 * X) < 1
    result = convert(original)
    assert error(result, original, x=100 * X) < 1e-3
    assert (stored(result), half_nodes(result), result.error) == ({"w": F16}, set(), None)
    assert "nothing was validated" in str(result)
    assert "Give a few real inputs" in " ".join(result.notes)


def test_a_stored_sample_is_the_example(tmp_path):
    module, x = overflowing()
    torch.export.save(program := torch.export.export(module, (x,)), tmp_path / "m.pt2")
    for source in program, tmp_path / "m.pt2":
        result = hw.convert(source)
        assert is_right(result, module, x)
        assert result.half_share == 1
        assert 0 < result.error < 3e-3
        assert "stored in the program" in str(result)


@pytest.mark.parametrize("filling", [0.0, torch.nan, None])
def test_a_stored_sample_that_shows_nothing(filling):
    module, x = overflowing()
    program = torch.export.export(module, (torch.full_like(x, filling or 0),))
    if filling is None:
        program.example_inputs = None
    result = hw.convert(program)
    assert is_right(result, module, x)
    assert result.half_share == 0


def test_the_blank_sample_of_a_saved_file_is_not_an_example(tmp_path):
    module = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16)).eval()
    hw.convert(module, [(torch.arange(9),)], policy="float32").save(tmp_path / "m.pt2")
    result = hw.convert(tmp_path / "m.pt2")
    assert (result.error, result.half_share) == (None, 0)


@pytest.mark.parametrize("x", [X[:0], X * np.nan, X * np.inf], ids=["empty", "NaN", "infinite"])
def test_examples_that_validate_nothing_are_refused(x):
    labelled = "h = MatMul(x, w)  y = ArgMax<axis=1>(h)", "float[n,16] x"
    for source in (
        overflowing()[0],
        model("y = MatMul(x, w)", w=W),
        model(*labelled, "int64[n,1] y, float[n,16] h", w=W),
    ):
        with pytest.raises(ValueError, match="can validate nothing"):
            hw.convert(source, [(x,), (x,)])


@pytest.mark.parametrize("x", [X[:0], X * np.nan], ids=["empty", "NaN"])
def test_such_examples_are_refused_though_the_result_is_finite(x):
    body = """
        h = MatMul(x, w)  c = IsNaN(h)  z = Where(c, zero, h)  s = ReduceSum(z)  y = Add(s, k)"""
    original = model(body, "float[n,16] x, float k", "float[1,1] y", w=W, zero=0.0)
    with pytest.raises(ValueError, match="can validate nothing"):
        hw.convert(original, [(x, 2.0)])


def test_a_row_that_no_example_looks_up():
    table, ids = W.copy(), np.arange(16)
    table[9] *= 1e4
    original = model("h = Gather(table, x)  y = MatMul(h, w)", "int64[n] x", table=table, w=40 * W)
    assert error(convert(original, (ids[:4],)), original, x=ids) < 3e-3
    layers = nn.Embedding.from_pretrained(torch.from_numpy(table)), nn.Linear(16, 16)
    layers[1].weight.data *= 100
    got = hw.convert(module := nn.Sequential(*layers), [(ids[:4],)]).model(torch.arange(16))
    torch.testing.assert_close(got, module(torch.arange(16)), atol=500, rtol=0)


def test_what_follows_a_new_adapter_is_half():
    body = "off = MatMul(x, zeros)  up = MatMul(off, w)  a = Add(x, up)  y = MatMul(a, w)"
    result = convert(model(body, w=W, zeros=0 * W), (X,))
    assert (result.half_share, result.notes) == (1, ())


def test_an_empty_example_beside_a_real_one():
    assert convert(model("y = MatMul(x, w)", w=W), (X[:0],), (X,)).half_share == 1


def test_zeros_measure_nothing_even_behind_a_bias():
    body = "a = Add(x, b)  h = MatMul(a, w)  y = Softsign(h)"
    original = model(body, w=1e2 * W, b=normal(16))
    result = convert(original, (0 * X,))
    assert error(result, original, x=1e3 * X) < 1e-3
    assert "give h only zeros" in " ".join(result.notes)


def test_a_state_or_a_weight_of_zeros_is_no_fault():
    body = "a = Add(x, state)  h = MatMul(a, w)  off = MatMul(h, zeros)  y = Add(h, off)"
    original = model(body, "float[n,16] x, float[n,16] state", w=W, zeros=0 * W)
    assert convert(original, (X, 0 * X)).half_share == 1


@pytest.mark.filterwarnings("ignore::halfwise.PrecisionWarning")
def test_one_output_that_is_only_nan():
    body = "h = MatMul(x, w)  y = Log(h)  z = MatMul(x, v)"
    original = model(body, outputs="float[n,16] y, float[n,16] z", w=abs(W), v=W)
    assert half_nodes(convert(original, (-abs(X),))) == {"z"}


BRANCHED = """
    h = MatMul(x, w)
    r = If(c) <then_branch = a () => (float[n,16] t) { t = MatMul(h, w) },
               else_branch = b () => (float[n,16] e) { %s }>
    p = MatMul(r, w)  n = LayerNormalization(p, ones)  y = MatMul(n, w)
"""


def branched(other):
    inputs = "float[n,16] x, bool c, float[n,16] far"
    return model(BRANCHED % other, inputs, w=W, large=3e4 * W, ones=np.ones(16))


@pytest.mark.parametrize("policy", ["float16", ALL_HALF], ids=["default", "all half"])
@pytest.mark.parametrize("other", ["e = MatMul(h, large)", "i = Identity(far)  e = Neg(i)"])
def test_a_branch_that_no_example_takes(other, policy):
    original = branched(other)
    result = convert(original, (X, True, 1e6 * X), policy=policy)
    assert error(result, original, x=4 * X, c=np.array(False), far=1e6 * X) < 3e-3
    assert {"h", "t", "y"} <= half_nodes(result)
    assert "No example runs the branch or loop" in " ".join(result.notes)


def test_a_branch_that_only_passes_on_what_was_measured():
    original = branched("e = Identity(far)")
    result = convert(original, (X, True, X / 10))
    assert result.half_share == 1
    assert not result.notes


def test_a_loop_that_no_example_enters():
    body = """
        h = MatMul(x, w)
        y = Loop(count, , h) <body = b (int64 i, bool go, float[n,16] v) =>
            (bool on, float[n,16] next) { on = Identity(go)  next = MatMul(v, large) }>"""
    original = model(body, "float[n,16] x, int64 count", w=W, large=1e3 * W)
    assert error(convert(original, (X, 0)), original, x=X, count=np.array(3)) < 3e-3


class Branched(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, (self.rare, _) = nn.Linear(16, 16), overflowing()[0]

    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.relu, lambda h: self.rare(h) * 50, (self.first(x),))


def test_a_pytorch_branch_that_no_example_takes():
    module, x = Branched().eval(), torch.rand(4, 16)
    result = hw.convert(module, [(x,)])
    assert is_right(result, module, -9 * x)
    assert 0 < result.half_share < 1
    assert "false_graph_0/linear" in " ".join(result.notes)
    assert not hw.convert(module, [(x,), (-x,)]).notes


class Endless(nn.Module):
    def forward(self, x):
        return torch.while_loop(lambda h: h.sum() > 0, lambda h: (h.abs(),), (x,))[0]


def test_a_program_that_never_ends_is_stopped():
    program = torch.export.export(Endless(), (torch.ones(2),))
    with pytest.raises(ValueError, match=r"may never end.*time_limit"):
        hw.convert(program, time_limit=0.2)
