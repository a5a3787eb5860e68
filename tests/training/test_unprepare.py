"""A trained model goes to PyTorch's other tools, with `hw.unprepare` or without."""

import copy
import pickle

import pytest
import torch
from rounding import roundings
from torch import nn
from torch.ao import quantization
from toys import assert_same, batch, network, prepared

import halfwise as hw
from halfwise.training import float32_state_dict

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.net = nn.Conv1d(1, 1, 1), network()

    def forward(self, x):
        return self.net(self.conv(x[:, None]).flatten(1).relu() + x)


def trained(policy, make=lambda: nn.Sequential(Block(), nn.Linear(2, 2))):
    model, optimizer = prepared(make(), policy, loss_scale=8)
    for seed in range(2):
        optimizer.backward(model(batch(seed)[0]).square().mean())
    optimizer.step()
    return model.eval()


def in_float64(model):
    return hw.unprepare(copy.deepcopy(model)).double()


def test_nothing_of_ours_is_left(policy, device):
    def make():
        return nn.Sequential(Block(), nn.utils.weight_norm(nn.Linear(2, 2)))

    model, plain = trained(policy, make), make().eval()
    plain.load_state_dict(float32_state_dict(model))
    assert hw.unprepare(model.requires_grad_(False)) is model
    assert_same(model(batch()[0]), plain(batch()[0]))
    for ours, theirs in zip(model.modules(), plain.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
    for weight in model.parameters():
        assert not vars(weight)
        assert not vars(weight.untyped_storage())
    assert b"halfwise" not in pickle.dumps(model)


def test_a_frozen_copy_of_stochastic_weights_is_widened():
    model = copy.deepcopy(trained(hw.Policy(weights="stochastic"))).requires_grad_(False)
    assert {weight.dtype for weight in hw.unprepare(model).parameters()} == {torch.float32}


TOOLS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "quantised": lambda model, x: quantization.quantize_dynamic(model, {nn.Linear}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("unprepares", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_tools_take_a_trained_model(tool, unprepares, policy):
    model, x = trained(policy), batch()[0]
    exact = in_float64(model)(x.double())
    result = TOOLS[tool](hw.unprepare(model) if unprepares else model, x)(x)
    assert (result - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("tool", ["export", "fx"])
@pytest.mark.parametrize("is_part", [False, True])
def test_a_graph_module_trains(is_part, tool, policy):
    def make():
        graph = TOOLS[tool](nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)), x)
        return nn.Sequential(graph) if is_part else graph

    x = batch()[0]
    model, optimizer = prepared(make(), policy, loss_scale=8)
    optimizer.backward(before := model(x).square().mean())
    optimizer.step()
    assert model(x).square().mean() < before
    assert (
        0.1 < roundings(model(x), hw.unprepare(copy.deepcopy(model))(x).double(), policy.dtype) < 4
    )
    assert_same(copy.deepcopy(model)(x), model(x))
    if tool == "fx":
        assert_same(pickle.loads(pickle.dumps(model))(x), model(x))
