"""A rule reaches its op, however the op is spelled and wherever it runs."""

import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfwise as hw
from halfwise.policy import When

PRODUCTS = {
    "torch": torch.matmul,
    "method": lambda a, b: a.matmul(b),
    "operator": operator.matmul,
    "reflected": lambda a, b: b.__rmatmul__(a),
    "keywords": lambda a, b: torch.matmul(input=a, other=b),
    "linalg": torch.linalg.matmul,
    "aten": torch.ops.aten.matmul.default,
}
SOFTMAXES = {
    "torch": lambda x: torch.softmax(x, 1),
    "functional": lambda x: F.softmax(x, dim=1),
    "method": lambda x: x.softmax(1),
    "keywords": lambda x: torch.softmax(input=x, dim=1),
    "special": lambda x: torch.special.softmax(x, 1),
    "module": lambda x: nn.Softmax(1)(x),
    "aten": lambda x: torch.ops.aten._softmax(x, 1, False),
    "halfwise": hw.functional.softmax,
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_every_spelling_of_a_product(product, half, device):
    a, b = torch.randn(2, 8, 8)
    with hw.autocast(half):
        assert product(a, b).dtype == half
    with hw.autocast(hw.Policy(half, ops={"matmul": "float32"})):
        result = product(a.to(half), b)
    assert torch.equal(result, a.to(half).float() @ b)


@pytest.mark.parametrize("softmax", SOFTMAXES.values(), ids=SOFTMAXES)
def test_every_spelling_of_softmax(softmax, half, device):
    x = torch.randn(4, 8).to(half)
    with hw.autocast(half):
        result = softmax(x)
    with hw.autocast(hw.Policy(half, ops={"softmax": "follow"})):
        assert softmax(x).dtype == half
    torch.testing.assert_close(result, x.float().softmax(1))


@pytest.mark.parametrize(
    "power", [torch.pow, operator.pow, lambda x, n: x.pow(exponent=n), lambda x, n: x.square()]
)
def test_a_float32_op_does_not_overflow(power, device):
    with hw.autocast("float16"):
        assert power(torch.full((2,), 400.0).half(), 2).tolist() == [160_000] * 2


def test_in_place_keeps_the_target_and_its_type(half, device):
    target, a, b = torch.randn(3, 8, 8)
    expected = target + a.to(half).float() @ b.to(half).float()
    small = torch.ones(8, 8, dtype=half)
    with hw.autocast(half):
        assert target.addmm_(a, b) is target
        assert operator.iadd(small, a) is small
        assert small.exp_() is small
    torch.testing.assert_close(target, expected)
    assert small.dtype == half


def test_out_receives_the_result_of_the_rule(half, device):
    a, b = torch.randn(2, 8, 8)
    product, total = torch.empty(0), torch.empty(())
    with hw.autocast(half):
        assert torch.mm(a, b, out=product) is product
        assert torch.equal(product, torch.mm(a, b).float())
        torch.sum(torch.ones(70_001, dtype=half), 0, out=total)
        values, places = torch.empty(0), torch.empty(0, dtype=torch.long)
        assert torch.max(a.to(half), 0, out=(values, places)).values is values
    assert total == 70_001
    assert torch.equal(values, a.to(half).amax(0).float())


def test_rules_reach_inside_multihead_attention(half, device):
    attention, x = nn.MultiheadAttention(16, 2), torch.randn(5, 2, 16)
    attention = functools.partial(attention, average_attn_weights=False)
    with hw.autocast(half):
        assert [t.dtype for t in attention(x, x, x)] == [half, torch.float32]
    with hw.autocast(hw.Policy(half, ops={"softmax": "follow"})):
        assert [t.dtype for t in attention(x, x, x)] == [half, half]


@pytest.mark.parametrize(
    "condition",
    [
        When("mode", ["bicubic"], "follow"),
        {"argument": "mode", "values": ["bicubic"], "rule": "follow"},
        lambda *args, **kwargs: "follow" if kwargs["mode"] == "bicubic" else None,
    ],
)
def test_a_condition_reads_the_arguments(condition):
    x = torch.randn(1, 1, 4, 4).half()
    with hw.autocast(hw.Policy("fp16", ops={"interpolate": condition})):
        assert F.interpolate(x, 8, None, "bicubic").dtype == torch.float16
        assert F.interpolate(x, 8, mode="bilinear").dtype == torch.float32


def test_a_condition_sees_an_argument_by_position_or_name():
    x = torch.randn(4, 4).half()
    with hw.autocast(hw.Policy("fp16", ops={"softmax": When("dim", 0, "follow")})):
        assert {x.softmax(0).dtype, torch.softmax(x, dim=0).dtype} == {torch.float16}
        assert x.softmax(1).dtype == torch.float32


def test_numpy_names_for_arguments(half, device):
    x, index = torch.randn(3, 4).to(half), torch.tensor([1, 1, 0])
    with hw.autocast(half):
        assert torch.equal(x.softmax(axis=0), x.softmax(0))
        assert torch.equal(torch.log_softmax(x=x, axis=0), x.log_softmax(0))
        assert torch.equal(x.index_select(axis=1, index=index), x[:, index])
        added = x.clone().index_add_(axis=0, index=index, source=x)
        assert torch.equal(added, x.index_add(0, index, x))
    with hw.autocast(hw.Policy(half, ops={"softmax": When("dim", 0, "follow")})):
        assert x.softmax(axis=0).dtype == half


def test_the_most_specific_pattern_wins():
    x, w = torch.randn(1, 2, 4, 4), torch.randn(2, 2, 1, 1)
    with hw.autocast(hw.Policy(ops={"conv2d": "half", "conv*": "float32"})):
        assert F.conv2d(x, w).dtype == torch.bfloat16
        assert F.conv_transpose2d(x, w).dtype == torch.float32


@pytest.mark.parametrize("prepared", [False, True])
def test_modules_beat_ops(prepared):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    seen = []
    for layer in model[0], *model[1]:
        layer.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    policy = hw.Policy(ops={"linear": "half"}, modules={"1": "float32", "1.1": "half"})
    if prepared:
        hw.prepare(model, policy=policy)
    with hw.autocast("bf16" if prepared else policy):
        model(torch.randn(2, 4))
    assert seen == [torch.bfloat16, torch.float32, torch.bfloat16]


def test_a_pattern_that_matches_nothing_is_a_warning():
    model, policy = nn.ModuleDict({"head": nn.Linear(4, 4)}), hw.Policy(modules={"haed": "float32"})
    with pytest.warns(hw.PrecisionWarning, match="'haed' matches no module. Did you mean 'head'"):
        hw.prepare(model, policy=policy)
    with pytest.warns(hw.PrecisionWarning, match="'haed' matches no"), hw.autocast(policy):
        nn.Linear(4, 4)(torch.randn(4))


def test_float64_and_integers_are_left_alone():
    with hw.autocast():
        for dtype in torch.float64, torch.int64:
            x = torch.ones(4, 4, dtype=dtype)
            assert {(x @ x).dtype, x.sum().dtype, x.cumsum(0).dtype} == {dtype}


class Joiner(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return torch.cat([self.linear(x), x])


@pytest.mark.parametrize("prepared", [False, True])
def test_a_strict_error_says_what_where_and_how(prepared):
    model = nn.Sequential(nn.Identity(), nn.Sequential(Joiner()))
    policy = hw.Policy("fp16", strict=True)
    run = hw.prepare(model, policy=policy) if prepared else hw.autocast(policy)(model)
    with pytest.raises(hw.PrecisionError) as caught:
        run(torch.randn(3, 4))
    line = Joiner.forward.__code__.co_firstlineno + 1
    assert str(caught.value).splitlines() == [
        "torch.cat got float16 and float32, and the policy is strict.",
        f"  in 1.0, at {__file__}:{line}",
        "  argument 0[0] is float16, shape (3, 4)",
        "  argument 0[1] is float32, shape (3, 4)",
        'Cast one of them (halfwise.Cast), or allow it with Policy(ops={"cat": "follow"}).',
    ]


def test_both_fixes_of_a_strict_error_work():
    strict, x = hw.Policy("fp16", strict=True), torch.randn(3, 4)
    with hw.autocast(strict.replace(ops={"cat": "follow"})):
        assert Joiner()(x).dtype == torch.float32
    with hw.autocast(strict):
        assert nn.Sequential(hw.Cast("fp16"), Joiner(), nn.LayerNorm(4))(x).dtype == torch.float16


def test_cast_casts_gradients_back():
    x, ids = torch.randn(3, requires_grad=True), torch.arange(3)
    y, same = hw.Cast("fp16")(x, ids)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (torch.float16, torch.float32)
    assert same is ids
