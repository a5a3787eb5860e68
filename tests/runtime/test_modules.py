"""Prepared models in company: hooks, fused modules and exporters."""

import contextlib
import copy
import math
import warnings
from collections import OrderedDict

import torch
from rounding import roundings
from torch import nn

import halfwise as hw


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


class QuickGELUActivation(nn.Module):
    __module__ = "transformers.activations"

    def forward(self, input):
        return input * torch.sigmoid(1.702 * input)


def test_quick_gelu_stays_half(half, device):
    x = (3 * torch.randn(1000)).to(half)
    with hw.autocast(half):
        result = hw.prepare(QuickGELUActivation(), policy=half)(x)
    assert result.dtype == half
    assert roundings(result, QuickGELUActivation()(x.double())) < 2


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


def types_in(model):
    types = []
    with contextlib.ExitStack() as hooks:
        for layer in (layer for layer in model.modules() if isinstance(layer, nn.Linear)):
            hooks.enter_context(layer.register_forward_hook(lambda *a: types.append(a[2].dtype)))
        with hw.autocast():
            model(torch.ones(4))
    return types


def test_preparing_a_wrapper_reaches_the_model_inside_and_keeps_its_patterns():
    policy = hw.Policy(modules={"head": "float32"}, outputs="half")
    inner = nn.Sequential(OrderedDict(body=nn.Linear(4, 4), head=nn.Linear(4, 4)))
    wrapper = nn.Sequential(hw.prepare(inner, policy=policy), nn.Linear(4, 4))
    hw.prepare(wrapper, policy=policy.replace(dtype="float16"))
    assert types_in(wrapper) == [torch.float16, torch.float32, torch.float16]
    assert types_in(hw.prepare(wrapper)) == [torch.bfloat16, torch.bfloat16, torch.float32]


def test_a_part_that_is_prepared_later_keeps_its_policy_until_the_wholes_changes():
    policy = hw.Policy(outputs="half")
    model = hw.prepare(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), policy=policy)
    hw.prepare(model[0], policy=hw.Policy("float16", outputs="half"))
    assert types_in(hw.prepare(model, policy=policy)) == [torch.float16, torch.bfloat16]
    assert types_in(hw.prepare(model, policy="float32")) == [torch.float32] * 2
