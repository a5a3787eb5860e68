"""check_backward and check_double_backward: right ops pass, and wrong ones fail."""

import pytest
import torch
import torch.nn.functional as F
from testing.checker_cases import (
    OPS,
    Skew,
    conv_net,
    first_order_bug,
    inputs_for,
    second_order_bug,
    times,
)
from testing.sweep import trials
from torch import nn
from torch.autograd.function import once_differentiable

import halfwise as hw
from halfwise.testing import check_backward, check_double_backward

BF16 = torch.bfloat16
everywhere_or_in_half = pytest.mark.parametrize("in_float64", [True, False], ids=["all", "half"])


@pytest.mark.parametrize("name", OPS)
def test_right_ops_pass(name, device):
    check_backward(OPS[name][0], inputs_for(name, 40, BF16))


@pytest.mark.parametrize("name", ["saturated sigmoid", "tiny", "huge", "max pool", "scalar bias"])
def test_a_slice_of_the_sweep_has_no_wrong_verdict(name, device):
    seed = list(OPS).index(name)
    dtype = torch.float16 if name in ("tiny", "huge") else BF16
    verdicts = list(trials(name, (1, 3, 40)[seed % 3], dtype, seed))
    assert len(verdicts) >= 2
    assert [(kind, message) for kind, is_right, message in verdicts if not is_right] == []


@everywhere_or_in_half
def test_one_element_fails_at_each_seed(half, in_float64):
    for seed in range(4):
        x = torch.randn(1).to(half)
        check_backward(torch.sin, (x,), seed=seed)
        with pytest.raises(AssertionError, match=r"input 0 is [45]\.\d\d% off"):
            check_backward(first_order_bug(torch.sin, 0, times(1.05, in_float64)), (x,), seed=seed)


@everywhere_or_in_half
def test_a_scalar_bias_is_seen_beside_a_large_input(in_float64):
    inputs = torch.randn(200_000).to(BF16), torch.randn(()).to(BF16)
    with pytest.raises(AssertionError, match="input 1 is") as caught:
        check_backward(first_order_bug(torch.add, 1, times(0.95, in_float64)), inputs)
    assert "input 0" not in str(caught.value)


@everywhere_or_in_half
def test_a_forgotten_tail_is_seen(in_float64):
    def forget(grad):
        return grad if grad.dtype == torch.float64 and not in_float64 else F.pad(grad[:-1], (0, 1))

    with pytest.raises(AssertionError, match="gradient is"):
        check_backward(first_order_bug(torch.neg, 0, forget), (torch.randn(50_001).to(BF16),))


@everywhere_or_in_half
def test_a_small_output_is_seen_beside_a_large_one(in_float64):
    def fn(x):
        return {"large": x * 1000, "small": [Skew.apply(x, times(1.05, in_float64)).mean() / 1000]}

    with pytest.raises(AssertionError, match=r"from output\['small'\]\[0\]"):
        check_backward(fn, (torch.randn(500).to(BF16),))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@everywhere_or_in_half
def test_the_gradients_scale_does_not_matter(scale, in_float64):
    x = torch.randn(20).to(BF16)
    check_backward(lambda x: x.sin() * scale, (x,))
    with pytest.raises(AssertionError, match="% off"):
        check_backward(first_order_bug(lambda x: x.sin() * scale, 0, times(1.05, in_float64)), (x,))


def test_a_tiny_slope_on_a_large_output_is_seen():
    x = torch.randn(20).to(BF16)
    check_backward(lambda x: 1000 + x * 1e-6, (x,))
    with pytest.raises(AssertionError, match="% off"):
        check_backward(first_order_bug(lambda x: 1000 + x * 1e-6, 0, times(1.05)), (x,))


class Biased(nn.Linear):
    change = staticmethod(times(1.0))

    def forward(self, x):
        return F.linear(x, self.weight, Skew.apply(self.bias, self.change))


@everywhere_or_in_half
@pytest.mark.parametrize("is_prepared", [False, True])
def test_one_wrong_bias_in_a_relu_network_is_named(in_float64, is_prepared, device):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), Biased(64, 64), nn.ReLU(), nn.Linear(64, 1))
    x = torch.randn(64, 32)
    model, x = (hw.prepare(model), x) if is_prepared else (model.to(BF16), x.to(BF16))
    check_backward(model, (x,))
    model[2].change = times(1.05, in_float64)
    with pytest.raises(AssertionError, match=r"parameter '2\.bias'") as caught:
        check_backward(model, (x,))
    assert len(str(caught.value).splitlines()) == 2


def test_a_prepared_network_with_norms_passes(half, device):
    check_backward(hw.prepare(conv_net(), policy=half), (torch.randn(6, 2, 8, 8),))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.softmax(-1).sum(-1),
        lambda x: (x - x.mean()).sum(),
        lambda x: x.round(),
        lambda x: x * 0,
        lambda x: 3 * x + 1,
    ],
)
def test_derivatives_that_are_zero_pass(fn, half):
    check_double_backward(fn, (torch.randn(4, 9).to(half),))


def test_a_fused_op_may_lose_float32s_digits_to_cancellation():
    check_double_backward(
        lambda x: hw.functional.layer_norm(x, (2,)), (5 * torch.randn(2, 2).to(BF16),)
    )


def test_float32_steps_in_backward_earn_no_allowance():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, grad):
            y = ctx.saved_tensors[0].float().tanh()
            return (grad * (1 - y * y)).to(grad.dtype)

    inputs = (torch.tensor([2.7]).to(BF16),)
    check_backward(Tanh.apply, inputs)
    with pytest.raises(AssertionError, match="% off"):
        check_backward(first_order_bug(Tanh.apply, 0, times(1.05, in_float64=False)), inputs)


def test_a_gradient_that_should_be_zero_fails():
    with pytest.raises(AssertionError, match="should be zero"):
        check_backward(lambda x: x + (x.round() - x).detach(), (torch.tensor([0.25, 1.75]).half(),))


def test_a_sum_that_stalls_in_backward_fails():
    class Repeat(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.repeat(600, 1)

        @staticmethod
        def backward(ctx, grad):
            return sum(grad.unbind())

    with pytest.raises(AssertionError, match="right in float64, but wrong in bfloat16"):
        check_backward(Repeat.apply, (torch.randn(16).to(BF16),))


def cube(backward):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

    Cube.backward = staticmethod(backward)
    return Cube.apply


def right(ctx, grad):
    return 3 * ctx.saved_tensors[0] ** 2 * grad


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (cube(once_differentiable(right)), "missing"),
        (cube(torch.no_grad()(right)), "missing"),
        (cube(lambda ctx, grad: 3 * ctx.saved_tensors[0].detach() ** 2 * grad), "missing"),
        (cube(lambda ctx, grad: right(ctx, grad.detach())), "missing"),
        (second_order_bug(cube(right), 0, times(1.05)), r"5\.00% off"),
        (second_order_bug(cube(right), 0, times(torch.nan)), "NaN"),
        (second_order_bug(cube(right), 0, times(torch.nan, in_float64=False)), "NaN"),
        (second_order_bug(cube(right), 0, lambda grad: grad.no_such_method()), "missing"),
    ],
)
def test_only_the_second_derivative_is_wrong(fn, message, half):
    x = torch.randn(30).to(half)
    check_backward(fn, (x,))
    with pytest.raises(AssertionError, match=f"(?s)^The second derivative.*{message}"):
        check_double_backward(fn, (x,))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.detach().sin(), "missing"),
        (cube(lambda ctx, grad: None), "missing"),
        (cube(lambda ctx, grad: grad * torch.nan), "NaN"),
        (cube(lambda ctx, grad: right(ctx, grad).flip(0)), "% off"),
        (cube(lambda ctx, grad: 1 / 0), "Backward raised ZeroDivisionError"),
    ],
)
def test_other_wrong_gradients(fn, message):
    with pytest.raises(AssertionError, match=message):
        check_backward(fn, (torch.randn(30).half(),))


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (torch.relu, [0.0]),
        (torch.relu, [-1.37, 0.0, 2.113, 0.771]),
        (torch.abs, [0.0, 0.0, 0.0]),
        (torch.max, [1.0, 3.0, 3.0]),
        (torch.max, [0.3217, 0.3217]),
        (lambda x: x.clamp(max=1), [0.5, 1.0]),
        (torch.sign, [0.0, 1.0]),
        (torch.floor, [2.0]),
        (torch.sqrt, [0.0, 1.0]),
        (torch.log, [-1.0, 1.0]),
        (torch.linalg.vector_norm, [0.0, 0.0]),
    ],
)
def test_a_kink_is_reported_as_such(fn, values, half, device):
    with pytest.raises(AssertionError, match="not differentiable") as caught:
        check_backward(fn, (torch.tensor(values, dtype=half),))
    assert "wrong" not in str(caught.value)


def test_a_kink_in_the_gradient_is_reported_as_such():
    inputs = (torch.tensor([0.0, 1.0]).half(),)
    check_backward(lambda x: x * x.abs(), inputs)
    with pytest.raises(AssertionError, match="not twice differentiable"):
        check_double_backward(lambda x: x * x.abs(), inputs)


def test_ties_made_by_rounding_pass_and_hide_nothing(device):
    x = (torch.randn(100, 20) + 30).to(BF16)
    top = x.topk(2).values
    assert (top[:, 0] == top[:, 1]).sum() > 10
    for fn in (lambda x: x.amax(-1), lambda x: x.max(-1), lambda x: x.sort().values):
        check_backward(fn, (x,))
        with pytest.raises(AssertionError, match="% off"):
            check_backward(first_order_bug(fn, 0, times(1.05)), (x,))


def test_roundings_sets_the_tolerance():
    fn, inputs = first_order_bug(torch.neg, 0, times(1.05, False)), (torch.randn(9).to(BF16),)
    check_backward(fn, inputs, roundings=16)
    with pytest.raises(AssertionError, match=r"1[23]\.\d roundings of bfloat16"):
        check_backward(fn, inputs, roundings=8)
