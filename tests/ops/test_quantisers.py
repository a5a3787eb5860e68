"""Quantisation-aware training. The oracle is float32: these kernels take no float64."""

import contextlib
import copy

import pytest
import torch
import torch.ao.quantization as tq
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import halfwise as hw

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:Please use quant_min", "ignore:.*quantized tensor"
)


def learnable(**options):
    module = _LearnableFakeQuantize(**options)
    module(torch.randn(6, 50))
    module.enable_param_learning()
    return module


QUANTISERS = {
    "fused": tq.default_fused_act_fake_quant,
    "fused symmetric": tq.default_fused_wt_fake_quant,
    "fused per channel": tq.default_fused_per_channel_wt_fake_quant,
    "per tensor": tq.default_fake_quant,
    "per channel": tq.default_per_channel_weight_fake_quant,
    "float zero point": tq.default_embedding_fake_quant,
    "dynamic": tq.default_dynamic_fake_quant,
    "fixed": tq.default_fixed_qparams_range_0to1_fake_quant,
    "histogram": tq.default_histogram_fake_quant,
    "learnable": lambda: learnable(observer=tq.MovingAverageMinMaxObserver),
    "learnable per channel": lambda: learnable(
        observer=tq.MovingAveragePerChannelMinMaxObserver, channel_len=6
    ),
    "observer": tq.default_observer,
    "per-channel observer": tq.default_per_channel_weight_observer,
}
POLICIES = {
    "default": {},
    "native": {"accumulate": "native"},
    "float64": {"accumulate": "float64"},
    "half rule": {"ops": {"fake_quantize_*": "half", "fused_moving_avg_*": "half"}},
}


def trained(module, batches, context):
    """Return the last result and its input's gradient, then the module's state and gradients."""
    module = copy.deepcopy(module)
    for x, seed in batches:
        x = x.clone().requires_grad_()
        with context:
            y = module(x)
        y.backward(seed)
    return [y, x.grad], module.state_dict(), [p.grad for p in module.parameters()]


@pytest.mark.filterwarnings("ignore:accumulate='native'")
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", QUANTISERS)
def test_a_half_input_gives_float32s_state_and_its_result_rounded_once(device, half, name, policy):
    module = QUANTISERS[name]()
    batches = [(size * torch.randn(2, 6, 50)).to(half) for size in (1, 3, 2)]
    values, *state = trained(module, [b.float() for b in batches], contextlib.nullcontext())
    actual = trained(module, batches, hw.autocast(hw.Policy(half, **POLICIES[policy])))
    expected = [value.to(half) for value in values], *state
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["fused", "fused per channel"])
def test_half_buffers_are_updated(half, name):
    exact, module, x = QUANTISERS[name](), QUANTISERS[name]().to(half), torch.randn(6, 50).to(half)
    exact(x.float())
    with hw.autocast(half):
        module(x)
    torch.testing.assert_close(module.state_dict(), exact.to(half).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "quantise",
    [
        lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.qint8),
        lambda x: torch.quantize_per_tensor_dynamic(x, torch.qint8, False),
        lambda x: torch.quantize_per_channel(
            x, torch.full([4], 0.125).double(), torch.arange(4), 0, torch.qint8
        ),
    ],
)
def test_a_half_tensor_can_be_quantised(half, quantise):
    x = torch.randn(4, 9).to(half)
    with hw.autocast(half):
        actual = quantise(x)
    assert torch.equal(actual, quantise(x.float()))


@pytest.mark.parametrize("version", [0, 1], ids=["separate", "fused"])
@pytest.mark.parametrize("rule", [{}, {"*": "half"}], ids=["default", "half rule"])
def test_prepare_train_and_convert(half, version, rule):
    body = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4)
    model = nn.Sequential(tq.QuantStub(), *body, tq.DeQuantStub())
    model.qconfig = tq.get_default_qat_qconfig(torch.backends.quantized.engine, version)
    plain = tq.prepare_qat(tq.fuse_modules_qat(model, [["1", "2", "3"]]))
    x, target = torch.randn(32, 3, 6, 6), torch.randint(4, (32,))

    def train(model, optimizer, backward):
        for _ in range(20):
            optimizer.zero_grad()
            backward(F.cross_entropy(model(x), target))
            optimizer.step()
        return tq.convert(model.eval())(x)

    model = copy.deepcopy(plain)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    policy = hw.Policy(half, modules=rule)
    model, optimizer = hw.prepare(model, optimizer, policy=policy, loss_scale=128.0)
    actual = train(model, optimizer, optimizer.backward)
    expected = train(plain, torch.optim.SGD(plain.parameters(), lr=0.1), torch.Tensor.backward)
    assert F.cross_entropy(actual, target) < 0.75  # Guessing gives 1.39.
    # The runs' outputs drift 5% apart even in float32, if the input alone is rounded to half.
    assert abs(F.cross_entropy(actual, target) - F.cross_entropy(expected, target)) < 0.02
    simulated = model.apply(tq.disable_observer)(x)
    assert (actual - simulated).norm() < 0.02 * simulated.norm()
    for (name, got), want in zip(model.named_buffers(), plain.buffers(), strict=True):
        assert got.dtype == want.dtype
        if name.endswith(("scale", "min_val", "max_val")):
            assert (got - want).norm() <= 0.05 * want.norm(), name
