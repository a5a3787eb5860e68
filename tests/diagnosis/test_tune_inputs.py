"""What tuning takes, what it refuses, and that it leaves all of it as it was."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import halfwise as hw
from halfwise._core import _progress

RULES = {"1": "wide"}


def overflowing():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    model[0].weight.data *= 1e3
    model[1].weight.data *= 1e3
    return model


class Restless(nn.Module):
    """It changes its weights, buffers, attributes and input, and draws from every stream."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 8, max_norm=1.0)
        self.body, self.norm, self.drop = overflowing(), nn.BatchNorm1d(8), nn.Dropout().eval()
        self.calls, self.history, self.lock = 0, [], threading.Lock()

    def forward(self, x):
        self.calls += 1
        self.history.append(random.random() + np.random.rand() + torch.rand(()))
        return self.drop(self.norm(self.body(x.mul_(2) + self.table(torch.arange(4)))))


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_changed(fails):
    model, x = Restless(), torch.randn(4, 8)
    model.body[0].weight.grad = grad = torch.ones(8, 8)
    model.register_forward_hook(lambda *_: None)

    def state():
        attributes = [
            {name: (id(value), repr(value)) for name, value in vars(module).items()}
            for module in model.modules()
        ]
        tensors = [
            t.tolist() for t in (x, grad, torch.get_rng_state(), *model.state_dict().values())
        ]
        grads = [id(weight.grad) for weight in model.parameters()]
        return attributes, tensors, grads, random.getstate(), np.random.get_state()[2]

    def loss(output):
        return output if fails else output.tanh().square().mean()

    before, policy = state(), hw.Policy("float16", weights="master")
    if fails:
        with pytest.raises(TypeError, match="one element"):
            hw.tune(model, [(x,)], policy=policy, loss=loss)
    else:
        assert hw.tune(model, [(x,)], policy=policy, loss=loss, tolerance=0.1) != policy
    assert state() == before
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("weights", ["float32", "master"])
def test_a_prepared_model_is_tuned_as_if_it_were_not(weights):
    model, x = overflowing(), torch.randn(4, 8)
    exact = copy.deepcopy(model).double()(x.double())
    model, optimizer = hw.prepare(
        model, torch.optim.SGD(model.parameters()), policy=hw.Policy("float16", weights=weights)
    )
    policy = hw.tune(model, [(x,)], loss=torch.sum)
    assert policy.modules == RULES
    assert model(x).isnan().any()
    model, optimizer = hw.prepare(model, optimizer, policy=policy)
    assert (model(x) - exact).norm() < 1e-2 * exact.norm()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_compiled_and_parametrised_parts():
    model = overflowing()
    model.append(nn.utils.weight_norm(nn.Linear(8, 8)))
    model.append(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))
    model.append(torch.compile(nn.Linear(8, 8), backend="eager"))
    model.append(torch.jit.script(nn.BatchNorm1d(8)))
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    before = copy.deepcopy(model.state_dict())
    policy = hw.tune(model, [(torch.randn(32, 8),)], loss=lambda y: y.exp().mean(), tolerance=0.05)
    assert policy.modules == RULES
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all((weight.grad == 1).all() for weight in model.parameters())


def test_a_part_that_was_prepared_alone_keeps_its_policy():
    model = nn.Sequential(nn.Linear(8, 8), hw.prepare(overflowing(), policy="float16"))
    with pytest.raises(hw.PrecisionError, match=r"alone: 1\.[01], inf"):
        hw.tune(model, [(torch.randn(4, 8),)])


def test_a_half_model_is_compared_with_its_weights_in_float32():
    model, x = overflowing().half(), torch.randn(4, 8).half()
    exact = copy.deepcopy(model).double()(x.double())
    assert model(x).isnan().any()
    policy = hw.tune(model, [(x,)])
    assert policy.modules == RULES
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}
    with hw.autocast(policy):
        assert (model(x) - exact).norm() < 1e-2 * exact.norm()


@pytest.mark.parametrize(
    "around", [torch.inference_mode, torch.no_grad, hw.autocast, lambda: torch.autocast("cpu")]
)
def test_the_block_around_it_does_not_matter(around):
    model = overflowing()
    with around():
        assert hw.tune(model, [(torch.randn(4, 8),)], loss=torch.sum).modules == RULES


def test_the_forms_of_examples(tmp_path):
    model, x = overflowing(), torch.randn(4, 8)
    np.savez(tmp_path / "examples.npz", input=x.numpy())
    for examples in [x], (x,), {"input": x}, iter([(x.numpy(),)]), tmp_path / "examples.npz":
        assert hw.tune(model, examples).modules == RULES


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"model": len}, TypeError, "nn.Module"),
        ({"model": nn.LazyLinear(8)}, ValueError, "Run it once"),
        ({"examples": []}, ValueError, "at least one example"),
        ({"examples": [(torch.ones(8),), (torch.ones(3),)]}, RuntimeError, "example 1"),
        ({"examples": [(torch.full([8], torch.nan),)]}, hw.PrecisionError, "even in float32"),
        ({"tolerance": 0}, ValueError, "above 0"),
        ({"tolerance": "1%"}, TypeError, "a number"),
        ({"headroom": 0.5}, ValueError, "at least 1"),
        ({"loss": "mse"}, TypeError, "a function"),
        ({"loss": torch.sum, "loss_fn": torch.sum}, TypeError, "Give one"),
        ({"loss": lambda output: output.detach().sum()}, ValueError, "no gradient"),
        ({"loss": nn.MSELoss()}, AttributeError, "pass targets"),
        ({"targets": [torch.ones(8)]}, TypeError, "are for a loss"),
        ({"loss": nn.MSELoss(), "targets": torch.ones(8)}, TypeError, r"write \[y\]"),
        ({"loss": nn.MSELoss(), "targets": []}, ValueError, "0 targets for 1"),
    ],
)
def test_misuse(changes, kind, message):
    with pytest.raises(kind, match=message):
        hw.tune(**{"model": nn.Linear(8, 8), "examples": [(torch.ones(8),)], **changes})


def test_a_long_run_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0.001)
    for progress in True, False:
        hw.tune(overflowing(), [(torch.randn(4, 8),)] * 8, progress=progress)
        assert (", run " in capsys.readouterr().err) == progress
