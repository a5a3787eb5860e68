"""Tuning leaves alone whatever the loss uses."""

import collections
import contextlib
import copy
import functools
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise._core import _snapshot

CRITIC = None


def tune(loss, **options):
    return hw.tune(nn.Linear(8, 8), [(torch.randn(16, 8) + 3,)], loss=loss, **options)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Average:
    def __init__(self):
        self.count, self.total = 0, np.zeros(1)


class Critic(nn.Module):
    """It changes everything about itself."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 1)
        self.register_buffer("center", torch.zeros(8))
        self.calls, self.average = 0, Average()
        self.history = {"losses": collections.deque(maxlen=3)}
        self.head.bias.grad = torch.ones(1)

    def forward(self, y):
        return self.score(y)

    def score(self, y):
        self.calls += 1
        self.average.count += 1
        self.average.total += 1
        self.history["losses"].append(1)
        self.cache = y.detach()
        self.center = self.center + y.detach().mean(0)
        self.head.eval().weight.requires_grad_(False).data.clamp_(-0.2, 0.2)
        self.head.bias.data = self.head.bias.data + 1
        self.head.bias.grad.zero_()
        self.head.register_forward_hook(lambda *_: None)
        self.norm.weight.register_hook(lambda grad: grad)
        self.norm.weight.grad = torch.ones(8)
        return (self.head(self.norm(y)) + y).square().mean()

    def state(self):
        attributes = [{k: repr(v) for k, v in vars(m).items()} for m in self.modules()]
        weights = [
            (id(w), w.data_ptr(), w.requires_grad, repr(w.grad), len(w._backward_hooks or ()))
            for w in self.parameters()
        ]
        values = [tensor.tolist() for tensor in self.state_dict().values()]
        return attributes, weights, values, repr(vars(self.average))


class Trainer:
    __slots__ = ("parts",)

    def __init__(self, critic):
        self.parts = types.SimpleNamespace(critics={"main": [critic]})

    def loss(self, y):
        return self.judge.score(y)

    @property
    def judge(self):
        return self.parts.critics["main"][0]


def by_global(y):
    return CRITIC.score(y)


def by_weak_proxy(critic):
    reference = weakref.proxy(critic)
    return lambda y: reference(y)


def by_weak_method(critic):
    reference = weakref.ref(critic)
    return lambda y: reference().score(y)


def by_cached_loader(critic):
    load = functools.cache([critic].pop)
    load()
    return lambda y: load().score(y)


WAYS = {
    "itself": lambda critic: critic,
    "closure": lambda critic: lambda y: critic.forward(y),
    "method": lambda critic: critic.score,
    "default": lambda critic: lambda y, judge=critic: judge.score(y),
    "partial": lambda critic: functools.partial(Critic.score, critic),
    "decorated global": lambda _: torch.enable_grad()(lambda y: by_global(y)),
    "module attribute": lambda _: lambda y: sys.modules[__name__].CRITIC(y),
    "trainer": lambda critic: Trainer(critic).loss,
    "weak proxy": by_weak_proxy,
    "method of a weak reference": by_weak_method,
    "cached loader": by_cached_loader,
}


@pytest.mark.parametrize("way", WAYS)
def test_however_the_loss_reaches_a_module(way, monkeypatch):
    monkeypatch.setitem(globals(), "CRITIC", critic := Critic())
    before = critic.state()
    assert tune(WAYS[way](critic)) == hw.Policy("float16")
    assert critic.state() == before
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
def test_every_run_starts_alike_however_it_ends(ending):
    critic, seen = Critic(), []
    before = critic.state()

    def loss(y):
        seen.append(critic.state() == before)
        value = critic(y)
        if ending and len(seen) == 2:
            raise ending
        return value

    with pytest.raises(ending) if ending else contextlib.nullcontext():
        tune(loss)
    assert len(seen) > 1
    assert all(seen)
    assert critic.state() == before


def test_an_interrupt_while_restoring(monkeypatch):
    critic, refill = Critic(), _snapshot._refill
    before = critic.state()

    def interrupted(holder, contents):
        if holder is vars(critic) and critic.calls and not hasattr(interrupted, "is_spent"):
            interrupted.is_spent = True
            raise KeyboardInterrupt
        refill(holder, contents)

    monkeypatch.setattr(_snapshot, "_refill", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune(critic)
    assert critic.state() == before


def test_free_tensors_and_generators():
    mean, bank, scale = torch.zeros(8), {"keys": torch.zeros(8)}, torch.ones(1, requires_grad=True)
    wide, sparse = mean.expand(10**9, 8), torch.eye(2).to_sparse()
    ema = first = torch.zeros(())
    streams = torch.Generator(), np.random.default_rng(0), random.Random(0)
    twins, draws = copy.deepcopy(streams), set()

    def draw(a, b, c):
        return torch.rand(1, generator=a).item(), b.random(), c.random()

    def loss(y):
        nonlocal ema
        ema = ema + 1
        mean.add_(1 + wide[0])
        sparse.mul_(2)
        bank["keys"] = y.detach()
        draws.add(draw(*streams))
        (2 * scale).sum().backward()
        return (y * scale).square().mean()

    tune(loss)
    assert (ema is first, mean.any(), bank["keys"].any(), scale.grad) == (True, False, False, None)
    assert_equal(sparse.to_dense(), torch.eye(2))
    assert draws == {draw(*streams)} == {draw(*twins)}


def test_a_critic_that_the_loss_trains():
    critic = nn.Linear(8, 1)
    optimizer = torch.optim.Adam(critic.parameters())

    def loss(y):
        critic(y.detach()).mean().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
        return (critic(y) + y).square().mean()

    before = copy.deepcopy((critic.state_dict(), optimizer.state_dict()))
    tune(loss)
    assert_equal(critic.state_dict(), before[0])
    assert optimizer.state_dict() == before[1]
    assert critic.weight.grad is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "made",
    [
        torch.jit.script,
        lambda critic: torch.compile(critic, backend="eager"),
        lambda critic: hw.prepare(critic, policy=hw.Policy("float16", weights="master")),
    ],
)
def test_a_critic_of_any_make_goes_on_as_if_untouched(made):
    plain = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8))
    critic, twin = made(copy.deepcopy(plain)), made(plain)
    tune(lambda y: (critic(y) + y).square().mean())
    assert_equal(critic.state_dict(), twin.state_dict())


@pytest.mark.parametrize("reference", [lambda critic: lambda: critic, weakref.ref])
def test_a_prepared_critic_in_the_middle_of_a_step(reference):
    class Checkpointed(nn.Linear):
        def forward(self, x):  # This kind of checkpoint sends backward to every weight.
            return checkpoint(torch.tanh, super().forward(x), use_reentrant=True)

    def trained(is_tuned):
        torch.manual_seed(0)
        critic, x = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1)), torch.randn(16, 8)
        optimizer = torch.optim.Adam(critic.parameters())
        critic, optimizer = hw.prepare(critic, optimizer, policy="float16")
        optimizer.backward(critic(x).square().mean() / 8)
        if is_tuned:
            get = reference(critic)
            hw.tune(Checkpointed(8, 8), [(x,)], loss=lambda y: (get()(y) + y).square().mean())
        optimizer.step()
        return critic.state_dict()

    assert_equal(trained(True), trained(False))


def test_a_graph_through_the_critic_stays_valid():
    critic = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1))
    pending = critic(torch.randn(4, 8)).sum()
    tune(lambda y: (critic(y) + y).square().mean())
    pending.backward()
    assert critic[1].bias.grad == 4


def test_a_lazy_critic_stays_lazy():
    critic = nn.LazyLinear(1)
    tune(lambda y: (critic(y) + y).square().mean())
    assert critic.has_uninitialized_params()
    assert critic(torch.ones(3)).shape == (1,)


def test_targets_and_the_random_stream():
    x, average = torch.randn(16, 8), Average()
    average.lock, average.y = threading.Lock(), torch.ones(8)  # So it cannot be copied.
    loader, model = torch.utils.data.DataLoader([(row,) for row in x], 16), nn.Linear(8, 8)

    def loss(y, target):
        target.count += 1
        return (y - target.y.mul_(2)).square().mean()

    state = torch.get_rng_state()
    hw.tune(model, loader, loss=loss, targets=[average])
    assert_equal(torch.get_rng_state(), state)
    assert (average.count, average.y.sum()) == (0, 8)


def test_data_that_the_loss_does_not_name_is_not_copied(monkeypatch):
    class Job:
        def loss(self, y):
            return (y - self.goal).square().mean()

    job, compared = Job(), set()
    job.goal, job.corpus = torch.ones(8), torch.ones(999)
    monkeypatch.setattr(_snapshot, "_refill_tensor", lambda t, _: compared.add(t.shape))
    tune(job.loss)
    assert compared == {(8,), (16, 8)}
