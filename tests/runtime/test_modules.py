"""Prepared models in company: hooks, fused modules, the compiler and exporters."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings
from torch import nn

import halfwise as hw
from halfwise.runtime._eager import warn_uncompiled


def test_hooks_that_compute_a_weight_run_under_the_policy(half, device):
    layer, x = nn.utils.spectral_norm(nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    exact = copy.deepcopy(layer).double()(x.double())
    output = hw.prepare(layer, policy=hw.Policy(half, weights="master"))(x)
    assert output.dtype == torch.float32
    assert roundings(output, exact, half) < 20


class NewGELUActivation(nn.Module):
    __module__ = "transformers.activations"

    def forward(self, input):
        return input / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)))


def test_a_spelled_out_gelu_runs_as_one_op_unless_its_ops_have_rules(device):
    x = (3 * torch.randn(1000)).bfloat16()
    with hw.autocast():
        fused = hw.prepare(NewGELUActivation())(x)
        ruled = hw.prepare(NewGELUActivation(), policy=hw.Policy(ops={"tanh": "float32"}))(x)
    assert (fused.dtype, ruled.dtype) == (torch.bfloat16, torch.float32)
    assert roundings(fused, NewGELUActivation()(x.double())) < 1.2


class Island(nn.Linear):
    def forward(self, x):
        y = F.layer_norm(super().forward(x), (8,))
        with torch.autocast("cpu", enabled=False):
            return (y.float() @ self.weight).sum() * 1e6


@pytest.mark.parametrize("way", ["prepared", "autocast inside", "autocast outside"])
def test_compiled_code_equals_eager_and_says_that_it_is_not_compiled(way):
    model, x = Island(8, 8), torch.randn(4, 8) / 1000
    policy = hw.autocast("float16")

    def results(run):
        output = run(x)
        return output, torch.autograd.grad(output * 2.0**-24, model.weight)

    expected = results(policy(model))
    torch.compiler.reset()
    warn_uncompiled.cache_clear()
    if way == "autocast outside":
        run = policy(torch.compile(model, backend="aot_eager"))
    else:
        inner = hw.prepare(model, policy="float16") if way == "prepared" else policy(model)
        run = torch.compile(inner, backend="aot_eager")
    with pytest.warns(hw.PrecisionWarning, match="runs uncompiled"):
        torch.testing.assert_close(results(run), expected, rtol=0, atol=0)
    assert not torch.is_autocast_enabled("cpu")


def test_export_keeps_the_policy():
    model = hw.prepare(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)))
    x = torch.randn(4, 8)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 4))
        self.decoder = nn.Sequential(nn.Linear(4, 4))

    def generate(self, x):
        return self.encoder(x).dtype, self.decoder(x).dtype


def test_module_rules_reach_the_parts_that_a_method_calls():
    model, x = Translator(), torch.randn(2, 4)
    with hw.autocast(hw.Policy("float16", modules={"encoder.0": "float32"})):
        assert model.generate(x) == (torch.float32, torch.float16)
    with hw.autocast(hw.Policy("float16", modules={"0": "float32"})):
        assert model.generate(x) == (torch.float32, torch.float32)


def test_a_loss_module_beside_a_prepared_model_is_not_asked_to_match_its_patterns():
    policy = hw.Policy("float16", modules={"0": "float32"})
    model, x = hw.prepare(nn.Sequential(nn.Linear(4, 4)), policy=policy), torch.randn(2, 4)
    with warnings.catch_warnings(action="error"), hw.autocast(policy):
        nn.MSELoss()(model(x), x)
