"""`hw.compare` measures what a user's own loop would, and leaves no trace."""

import copy
import io
import itertools
import math
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import assert_same

import halfwise as hw
from halfwise._core import peak_bytes
from halfwise.diagnosis._compare import _allowance, _contest, _settings

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(_contest, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(_contest, "_MOST_STEPS", 1)


def network():
    layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.5), nn.Linear(32, 4)
    return nn.Sequential(*layers)


def compare(model, *inputs, policies="bfloat16", loss=lambda y: y[..., 0].square().mean(), **more):
    return hw.compare(
        model, [inputs or (torch.randn(16, 8),)], policies=policies, loss=loss, **more
    )


def assert_rounded(comparison, most=0.05):
    float32, *others = comparison.rows
    assert (float32.error, float32.gradient_error) == pytest.approx((0, 0), abs=1e-5)
    for row in others:
        assert 0 < row.error < most
        assert 0 < row.gradient_error < most


def relative(got, wanted):
    got, wanted = (torch.cat([t.double().flatten() for t in side]) for side in (got, wanted))
    return ((got - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("gain", [1e-7, 1e3], ids=["underflows unscaled", "overflows at first"])
def test_errors_are_those_of_a_users_own_loop(half, gain, device):
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 4))
    xs, ys = [torch.randn(16, 8), torch.randn(24, 8)], [torch.randn(16, 4), torch.randn(24, 4)]

    def loss(output, target):
        return gain * F.mse_loss(output.float(), target.float())

    def errors(region, prepare, x, y):
        exact, rounded = copy.deepcopy(model).double(), prepare(copy.deepcopy(model))
        loss(wanted := exact(x.double()), y).backward()
        with region:
            value = loss(got := rounded(x), y)
        scale = 2**15 if gain < 1 else 8
        grads = [g / scale for g in torch.autograd.grad(value * scale, [*rounded.parameters()])]
        return relative([got], [wanted]), relative(grads, [w.grad for w in exact.parameters()])

    rows = hw.compare(model, xs, policies=[half], loss=loss, targets=ys).rows
    assert [row.policy for row in rows] == [None, None, hw.Policy(half)]
    sides = (
        (torch.autocast(device, half), lambda model: model),
        (hw.autocast(half), lambda model: hw.prepare(model, policy=half)),
    )
    for row, side in zip(rows[1:], sides, strict=True):
        found = [errors(*side, x, y) for x, y in zip(xs, ys, strict=True)]
        error, gradient_error = map(max, *found)
        assert row.error == pytest.approx(error, rel=0.01)
        assert row.gradient_error == pytest.approx(gradient_error, rel=0.1)


class Noisy(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(8, 8), reentrant
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5, activation="gelu")

    def forward(self, x):
        hidden = self.first(x)
        hidden = hidden + torch.randn_like(hidden) + F.gumbel_softmax(hidden)
        half = self.first(x)
        hidden = hidden + torch.bernoulli(torch.full_like(half, 0.5)) + torch.normal(half, 1.0)
        hidden = F.rrelu(hidden, lower=0.5, upper=1.5, training=True)
        return checkpoint(self.layer, hidden, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_every_setting_gets_the_same_noise(reentrant):
    assert_rounded(compare(Noisy(reentrant)))


def test_half_frozen_and_sparse_weights():
    assert_rounded(compare(network().half(), torch.randn(16, 8).half(), policies="float16"))
    model = nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.Linear(8, 8), nn.Linear(8, 4))
    model[1].bfloat16().requires_grad_(False)
    assert_rounded(compare(model, torch.arange(9)))
    assert compare(model.requires_grad_(False), torch.arange(9)).rows[2].gradient_error is None


def test_without_a_loss_a_step_is_a_forward_pass():
    model, modes = network().eval(), set()
    model.register_forward_hook(lambda *_: modes.add(torch.is_grad_enabled()))
    with torch.inference_mode(), torch.autocast("cpu"):
        comparison = compare(model, loss=None, policies=None)
    assert modes == {False}
    assert {row.gradient_error for row in comparison.rows} == {None}
    assert [row.error > 0 for row in comparison.rows[:3]] == [False, True, True]
    assert "stochastic" not in str(comparison)
    assert "pass loss=" in str(comparison)


def test_a_transformers_model_brings_its_own_loss():
    from frameworks import language_model

    model, ids, seen = language_model(dropout=0.3).train(), torch.randint(16, (2, 8)), []

    def worst(result, wanted):
        seen.append(result.logits.dtype)
        return abs(result.logits.numpy() - wanted.logits.numpy()).max()

    example = {"input_ids": ids, "labels": ids}
    assert_rounded(hw.compare(model, [example], policies="bfloat16", metric=worst))
    assert set(seen) == {torch.float32}


def test_a_setting_that_fails_gets_a_row_and_is_not_recommended():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    for layer in model[:2]:
        layer.weight.data *= 1e3

    def refuse(module, inputs, output):
        assert output.dtype != torch.bfloat16, "<not this>"

    model[0].register_forward_hook(refuse)
    comparison = compare(model, policies=["float16", "bfloat16"])
    assert [row.error for row in comparison.rows] == [0, *[math.inf] * 4]
    assert [row.seconds < math.inf for row in comparison.rows] == [True] * 3 + [False] * 2
    assert comparison.recommended.name == "float32"
    assert '"halfwise float16" gave inf or NaN' in comparison.notes[1]
    assert '"halfwise bfloat16" raised AssertionError: <not this>' in comparison.notes[2]
    assert "&lt;not this&gt;" in comparison._repr_html_()


@pytest.fixture
def timed(monkeypatch):
    """Return a model whose forward pass takes given times on a made-up clock, and its calls."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_contest, "time", clock)

    def timed(seconds):
        model, calls = nn.Linear(8, 4), []

        def wait(module, inputs):
            is_prepared, is_half = "forward" in vars(module), torch.is_autocast_enabled("cpu")
            calls.append(is_prepared + is_half)
            clock.now += seconds[calls[-1]]

        model.register_forward_pre_hook(wait)
        return model, calls

    return timed


@pytest.mark.parametrize(
    ("seconds", "winner"),
    [((1, 2, 2), 0), ((1, 0.98, 0.97), 0), ((1, 0.5, 0.8), 1), ((1, 0.5, 0.51), 2)],
)
def test_the_fastest_is_recommended_if_it_is_clearly_so(seconds, winner, timed):
    comparison = compare(timed(seconds)[0], policies=hw.Policy(modules={"": "half"}))
    assert [row.seconds for row in comparison.rows] == pytest.approx(seconds)
    assert comparison.recommended is comparison.rows[winner]
    assert f"\n* {comparison.recommended.name} " in str(comparison)
    assert comparison.notes[0].startswith(f"Recommended: {comparison.recommended.name}.")


@pytest.mark.parametrize(("seconds", "winner"), [(0.9, 0), (0.7, 2)])
def test_stochastic_weights_must_gain_more(seconds, winner, timed):
    comparison = compare(timed((1, 2, seconds))[0], policies=hw.Policy(weights="stochastic"))
    assert comparison.recommended is comparison.rows[winner]


def test_the_recommended_policy_is_shown_as_code(timed):
    comparison = compare(timed((3, 2, 1))[0], policies={"mine": hw.Policy(weights="master")})
    assert '\n    policy = hw.Policy("bfloat16", weights="master")\n' in str(comparison)
    assert max(map(len, str(comparison).splitlines())) <= 80


def test_a_fast_setting_that_is_far_off_is_not_recommended(timed):
    model = nn.Sequential(timed((2, 1, 1))[0], nn.LayerNorm(4))
    model[0].bias.data.fill_(300)
    comparison = compare(model, policies=hw.Policy(modules={"0": "half"}), metric=lambda *_: 0)
    assert comparison.recommended.name == "float32"
    assert "Every half setting erred by over 5%" in comparison.notes[1]


def test_a_few_changed_choices_are_normal():
    model = nn.Linear(8, 4)
    model.register_forward_hook(lambda _, inputs, y: (y, y * 50 // 1 % 2 > 0))
    comparison = compare(model, torch.randn(256, 8), loss=None)
    assert comparison.rows[1].error > 0.05
    assert "are normal" in comparison.notes[1]


def test_settings_take_turns_and_a_hopeless_one_is_timed_once(timed, monkeypatch):
    monkeypatch.setattr(_contest, "_MOST_ROUNDS", 3)
    model, calls = timed((1, 9, 1))
    assert compare(model).rows[1].seconds == 9
    assert calls.count(1) == 3
    assert calls[-12::2] == [0, 2, 2, 0, 2, 0]


def test_emulated_autocast_is_stopped(monkeypatch):
    monkeypatch.setattr(_contest, "has_arithmetic", lambda *_: False)
    clock = itertools.count(step=1000)
    monkeypatch.setattr(_allowance, "time", types.SimpleNamespace(perf_counter=clock.__next__))
    _, autocast, ours = compare(network(), policies="float16").rows
    assert "stopped after 1000 s" in autocast.failure
    assert ours.failure is None


def test_a_busy_machine_is_noticed(timed, monkeypatch):
    monkeypatch.setattr(_contest, "_MOST_ROUNDS", 3)
    model, calls = timed((1, 1, 1))
    assert "busy" not in str(compare(model, policies=[]))
    model.register_forward_hook(lambda *_: setattr(_contest.time, "now", 2.0 ** len(calls)))
    assert "busy" in str(compare(model, policies=[]))


def test_the_default_policies_suit_the_hardware(monkeypatch):
    def types_for(*native):
        monkeypatch.setattr(_settings, "has_arithmetic", lambda _, dtype: dtype in native)
        found = _settings.default_policies(nn.Linear(1, 1), torch.device("cpu"), True)
        return {policy.dtype for policy in found.values()}

    assert types_for() == {torch.bfloat16}
    assert types_for(torch.float16) == {torch.float16}
    assert types_for(torch.float16, torch.bfloat16) == {torch.float16, torch.bfloat16}


def test_wide_outputs_are_tried_where_they_differ():
    def rows(features):
        comparison = compare(nn.Linear(8, features), loss=None, policies=None)
        return {row.policy.outputs: row.error for row in comparison.rows[2:4]}

    assert [*rows(4)] == ["auto"]
    errors = rows(5000)
    assert errors["float32"] < errors["auto"]


def test_memory_has_the_weights_the_gradients_and_the_optimizer(device):
    rows = compare(
        nn.Linear(512, 512), torch.randn(1, 512), policies=hw.Policy(weights="stochastic")
    ).rows
    assert 4 * MIB <= rows[0].peak_bytes < 4.2 * MIB
    assert rows[2].peak_bytes < 0.8 * rows[0].peak_bytes


def test_peak_memory_is_the_works_own(device):
    def block(mebibytes):
        return torch.empty(mebibytes * MIB, dtype=torch.uint8)

    def work():
        first, _second = block(12), block(16)
        del first
        block(10)

    kept = []
    assert peak_bytes(lambda: kept.append(block(64)), torch.device(device)) >= 64 * MIB
    assert 28 * MIB <= peak_bytes(work, torch.device(device)) <= 30 * MIB


def test_only_the_reference_overrides_the_precision_of_float32(device):
    switch = torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul
    model, seen = nn.Linear(8, 4), []
    model.register_forward_hook(lambda *_: seen.append(switch.fp32_precision))
    try:
        switch.fp32_precision = "tf32"
        compare(model, policies=[])
        assert (seen.count("ieee"), switch.fp32_precision) == (1, "tf32")
    finally:
        switch.fp32_precision = "none"


@pytest.mark.parametrize("stop_at", [None, 0, 3, 5, 10, 15])
@pytest.mark.parametrize(
    "policy", [hw.Policy("float16"), hw.Policy(weights="stochastic")], ids=repr
)
def test_training_goes_on_as_if_nothing_had_happened(policy, stop_at):
    """The comparison comes between backward and the step, and its loss calls a prepared critic."""

    def train(compares):
        torch.manual_seed(0)
        x, models, calls = torch.randn(16, 8), (network(), nn.Linear(4, 1)), itertools.count()
        model, critic = models
        optimizers = [
            hw.prepare(m, torch.optim.Adam(m.parameters()), policy=policy)[1] for m in models
        ]

        def loss(output):
            value = critic(output).mean()
            if value.requires_grad and next(calls) == stop_at:
                value.register_hook(interrupt)
            return value

        def interrupt(_):
            raise KeyboardInterrupt

        for number in range(2):
            optimizers[0].backward(critic(model(x)).mean())
            if compares and not number:
                before = [(dict(vars(m)), [*m.parameters()]) for m in model.modules()]
                try:
                    compare(model, x, loss=loss, policies="float16")
                except KeyboardInterrupt:
                    assert next(calls) == stop_at + 1
                else:
                    assert stop_at is None
                for module, (attributes, weights) in zip(model.modules(), before, strict=True):
                    assert vars(module) == attributes
                    assert [*map(id, module.parameters())] == [*map(id, weights)]
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        states = [
            (m.state_dict(), o.state_dict()["state"])
            for m, o in zip(models, optimizers, strict=True)
        ]
        return states, x, torch.get_rng_state(), torch.is_autocast_enabled("cpu")

    assert_same(train(True), train(False))


def test_a_terminal_gets_a_bar_and_a_pipe_none(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    compare(nn.Linear(8, 4), progress=False)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    compare(nn.Linear(8, 4))
    assert "━" in sys.stderr.getvalue()
    assert "timing: autocast bfloat16" in sys.stderr.getvalue()


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"model": len}, TypeError, "nn.Module"),
        ({"examples": []}, ValueError, "at least one example"),
        ({"examples": [torch.ones(8), torch.ones(3)]}, RuntimeError, "example 1 in float32"),
        ({"examples": [torch.full([8], torch.nan)]}, hw.PrecisionError, "even in float32"),
        ({"policies": ["float61"]}, ValueError, "Did you mean"),
        ({"metric": "cosin"}, ValueError, "Did you mean 'cosine'"),
        ({"metric": 2}, TypeError, "or a function"),
        ({"loss": lambda output: output}, TypeError, "one element"),
        ({"targets": [torch.ones(8)]}, TypeError, "are for a loss"),
    ],
)
def test_misuse(changes, kind, message):
    with pytest.raises(kind, match=message):
        hw.compare(**{"model": nn.Linear(8, 8), "examples": [torch.ones(8)], **changes})


def test_it_does_not_disturb_a_profiler():
    with torch.autograd.profiler.profile(), pytest.raises(RuntimeError, match="inside a profiler"):
        compare(nn.Linear(8, 4))
