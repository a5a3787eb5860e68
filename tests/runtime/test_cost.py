"""What a call and a step cost the host, counted in Python calls of ours and in ATen ops."""

import collections
import copy
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfwise as hw
from halfwise import kernels
from halfwise._compat import torch_kernels
from halfwise.ops._handlers import General
from halfwise.runtime import _table
from halfwise.runtime._mode import current_mode

pytestmark = [
    pytest.mark.tiny,
    pytest.mark.skipif(
        not kernels.routine_kernels() or not torch_kernels.onednn_takes(torch.bfloat16),
        reason="These are the counts with the compiled kernels, and bfloat16 products.",
    ),
]
OURS = os.path.dirname(hw.__file__)


def python_calls(action):
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(OURS):
            calls.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


def aten_ops(action):
    """Count the outermost ops. A dispatch mode would change the path that they take."""
    with torch.profiler.profile() as profile:
        action()

    def is_outermost(event):
        parent = event.cpu_parent
        return parent is None or (not parent.name.startswith("aten::") and is_outermost(parent))

    ops = [e for e in profile.events() if e.name.startswith("aten::") and is_outermost(e)]
    return collections.Counter(event.name.removeprefix("aten::") for event in ops)


class Measured(nn.Module):
    """Runs its layer inside a pass, where `measure` can count it alone."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, measure):
        return measure(lambda: self.layer(x))


HALF = torch.randn(4, 8, 8).bfloat16().requires_grad_()
# The layer, the most Python calls, and the ops.
CALLS = {
    "linear": (lambda: nn.Linear(8, 8), 3, {"linear": 1}),
    "layer norm": (lambda: nn.LayerNorm(8), 13, {"empty_like": 2, "empty": 1}),
    "batch norm": (lambda: nn.BatchNorm1d(8), 15, {"add_": 1, "empty_like": 2, "empty": 1}),
    "add": (lambda: lambda x: x + x, 2, {"add": 1}),
    "view": (lambda: lambda x: x.view(-1), 1, {"view": 1}),
    "shape": (lambda: lambda x: x.shape, 1, {}),
    "an unchanged submodule": (nn.Identity, 1, {}),
}


@pytest.mark.parametrize("weights", ["float32", "master"])
@pytest.mark.parametrize("name", CALLS)
def test_one_call(name, weights):
    make, most_calls, ops = CALLS[name]
    model = hw.prepare(Measured(make()), policy=hw.Policy(weights=weights, outputs="half"))
    model(HALF, lambda action: action())
    calls = model(HALF, python_calls)
    assert len(calls) <= most_calls, calls
    assert model(HALF, aten_ops) == ops


def step_costs(layers, **options):
    blocks = [part for _ in range(layers) for part in (nn.Linear(8, 8), nn.BatchNorm1d(8))]
    model = nn.Sequential(*blocks)
    model, optimizer = hw.prepare(model, torch.optim.AdamW(model.parameters()), **options)
    x = torch.randn(4, 8)
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(x).square().sum()
        backward = aten_ops(lambda: optimizer.backward(loss))  # noqa: B023
        calls, ops = len(python_calls(optimizer.step)), aten_ops(optimizer.step)
    assert optimizer.last_step.applied
    return calls, ops.total(), backward


def test_a_step_costs_the_same_for_any_number_of_weights():
    few, many = (step_costs(n, policy="bfloat16", max_grad_norm=1.0)[:2] for n in (2, 12))
    assert few == many
    assert few <= (110, 30)


def test_unscaling_is_one_launch():
    backward = step_costs(12, policy="bfloat16", loss_scale=8.0)[2]
    assert backward["_foreach_div_"] == 1
    assert backward["div"] == 0


def test_running_statistics_are_saved_in_a_few_launches():
    def copies(layers):
        model = nn.Sequential(*(nn.BatchNorm1d(8) for _ in range(layers)))
        model, _ = hw.prepare(model, torch.optim.SGD(model.parameters()), policy="bfloat16")
        ops = aten_ops(lambda: model(torch.randn(4, 8)))
        return ops.total() - ops["batch_norm"] - ops["add_"]

    assert copies(2) == copies(12)


def test_equal_policies_share_their_table():
    def table(policy):
        with hw.autocast(policy):
            return current_mode().table

    ruled = hw.Policy("bfloat16", ops={"softmax": "float32"})
    assert table("bfloat16") is table(hw.Policy("bfloat16"))
    assert table(ruled) is table(copy.deepcopy(ruled)) is not table("bfloat16")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8)
        self.groups, self.rows, self.linear = nn.GroupNorm(2, 8), nn.LayerNorm(6), nn.Linear(6, 6)
        self.shared = nn.Linear(6, 6)

    def forward(self, x):
        h = F.dropout(self.linear(self.groups(self.norm(self.conv(x)).relu())), 0.2)
        heads = F.rms_norm(self.rows(h), (6,)).view(-1, 2, 4, 6)
        h = F.scaled_dot_product_attention(heads.float(), heads * 2, heads, dropout_p=0.1)
        return self.shared(self.shared(torch.cat([h, heads.float()]).softmax(-1)))


@pytest.mark.parametrize("scale", [None, 8.0])
@pytest.mark.parametrize("weights", ["float32", "master", "stochastic"])
@pytest.mark.skipif(not torch_kernels.cpu_multiplies(torch.bfloat16), reason="It widens these.")
def test_the_shortcuts_give_the_bits_of_the_long_way(weights, scale, monkeypatch):
    def trained():
        torch.manual_seed(0)
        model, policy = Block(), hw.Policy("bfloat16", weights=weights)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        model, optimizer = hw.prepare(model, optimizer, policy=policy, loss_scale=scale)
        for batch in 3, 3, 3, 5, 3:
            optimizer.zero_grad()
            for _ in range(2):
                optimizer.backward(model(torch.randn(batch, 8, 6)).square().mean())
            optimizer.step()
        return model.state_dict()

    with kernels.use(kernels.active()), monkeypatch.context() as patch:
        patch.setattr(_table, "handler_for", General)
        patch.setattr(_table, "_shared", _table.Table)
        wanted = trained()
    torch.testing.assert_close(trained(), wanted, rtol=0, atol=0)


def test_a_weight_that_was_read_once_may_be_read_many_times():
    class Repeats(nn.Linear):
        def forward(self, x, count):
            return sum(super(Repeats, self).forward(x).float().sum() for _ in range(count))

    model, x = hw.prepare(Repeats(8, 8), policy="bfloat16"), torch.ones(1, 8)
    for count in 1, 1, 600, 600, 1:
        model.zero_grad()
        model(x, count).backward()
        assert model.weight.grad.unique().tolist() == model.bias.grad.unique().tolist() == [count]


def test_a_weight_that_was_read_once_may_be_read_under_a_transform():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    model = hw.prepare(Measured(layer), policy="bfloat16")
    results = [model(x, lambda action: (torch.vmap(layer)(x), action())) for _ in range(2)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_weight_that_was_read_once_may_not_fit_float16():
    layer, x = nn.Linear(8, 8, bias=False), torch.full((1, 8), 2.0**-10)
    nn.init.constant_(layer.weight, 2.0**17)
    model = hw.prepare(Measured(layer), policy="bfloat16")
    for half in torch.bfloat16, torch.float16:

        def run(action, half=half):
            with torch.autocast("cpu", half):
                return action()

        assert model(x, run).unique().tolist() == [1024.0]


def test_a_convolution_sums_in_float32_once_onednn_is_turned_off(monkeypatch):
    model = hw.prepare(nn.Conv1d(2, 2, 1), policy="bfloat16")
    for is_on in True, False:
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_on)
        model.zero_grad()
        model(torch.ones(512, 2, 1)).sum().backward()
        assert model.weight.grad.unique().tolist() == [512.0]


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_cell_on_the_cpu_casts_no_weight_and_rounds_once(kind):
    cell, x = kind(8, 8), HALF[0]
    exact = copy.deepcopy(cell).double()(x.double())
    model = hw.prepare(Measured(cell), policy="bfloat16")
    assert model(x, aten_ops)["to"] <= 5
    result = model(x, lambda action: action())
    torch.testing.assert_close(result, exact, rtol=2**-8, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.softmax(1),
        lambda x: x.mean((0, 2), keepdim=True),
        lambda x: F.interpolate(x, scale_factor=2.5),
        lambda x: F.avg_pool1d(x, 3, 1),
    ],
)
def test_a_tiny_sum_is_cheap_and_rounds_once(op):
    model = hw.prepare(Measured(op), policy="bfloat16")
    result, wide = model(HALF, lambda action: action()), HALF.double()
    assert len(model(HALF, python_calls)) <= 14
    exact, grad = op(wide), torch.randn_like(result).bfloat16().float()
    found, wanted = (torch.autograd.grad(y, x, grad)[0] for y, x in [(result, HALF), (exact, wide)])
    for pair in (result, exact), (found, wanted):
        torch.testing.assert_close(*pair, rtol=2**-8, atol=1e-6, check_dtype=False)
