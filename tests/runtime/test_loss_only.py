"""Under `outputs="loss"`, a head gives the values of `outputs="float32"`, whatever it does."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw

WORDS = 37


class Model(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.table, self.body = nn.Embedding(WORDS, 16), nn.Linear(16, 16)
        self.head, self.tail = nn.Linear(16, WORDS), tail
        self.head.weight = self.table.weight

    def forward(self, ids, labels=None):
        logits = self.head(self.body(self.table(ids)))
        return logits, None if labels is None else self.tail(logits, labels)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def flat(z, y, **options):
    return F.cross_entropy(z.reshape(-1, WORDS), y.reshape(-1), **options)


def written_through_a_view(z, y):
    rows, doubled = z.view(-1, WORDS), z * 2
    z[..., 0] = -9.0
    return flat(rows, y) + flat(doubled, y)


def hooked(z, y):
    z.register_hook(lambda grad: grad * 2)
    return flat(z, y)


def partly_without_gradient(z, y):
    with torch.no_grad():
        fixed = z * 0.5
    return flat(z, y) + flat(fixed, y)


def scripted(z, y):
    return torch.jit.CompilationUnit("def f(z):\n    return (z * z).mean()\n").f(z) + flat(z, y)


FOLLOWED = {
    "flat": flat,
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous().float(), y[:, 1:]),
    "turned": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, label_smoothing=0.1),
    "permuted": lambda z, y: F.cross_entropy(z.permute(0, 2, 1), y, reduction="none").sum(),
    "capped": lambda z, y: flat(3 * torch.tanh(z / 3) / 0.5, y),
    "masked": lambda z, y: F.cross_entropy(z[y > 5], y[y > 5]),
    "last": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1].abs() % WORDS),
    "biased": lambda z, y: flat(z + torch.linspace(0, 1, WORDS)[None], y),
    "twice": lambda z, y: flat(z, y) + flat(z.flatten(0, 1).to(z.device) * 2, y),
}
ORDINARY = {
    "z-loss": lambda z, y: flat(z, y) + z.logsumexp(-1).square().mean(),
    "fewer words": lambda z, y: F.cross_entropy(z[:, 0, :9], y[:, 0].abs() % 9),
    "fewer words, by dots": lambda z, y: F.cross_entropy(z[..., :9][0], y[0].abs() % 9),
    "over time": lambda z, y: F.cross_entropy(z, torch.zeros(3, WORDS).long()),
    "soft labels": lambda z, y: F.cross_entropy(z[0], torch.full((7, WORDS), 1 / WORDS)),
    "rounded": lambda z, y: flat(z.to(torch.float16), y),
    "detached": lambda z, y: flat(z, y) + flat(z.detach() * 2, y),
    "in place": written_through_a_view,
    "scaled in place": lambda z, y: (z.mul_(3), flat(z, y))[1],
    "capped in place": lambda z, y: (z.view(-1, WORDS).tanh_(), flat(z, y))[1],
    "hooked": hooked,
    "no_grad": partly_without_gradient,
    "function": lambda z, y: flat(Reversed.apply(z), y),
    "function and loss": lambda z, y: flat(Doubled.apply(z), y) + flat(z, y),
    "function, then in place": lambda z, y: flat(Doubled.apply(z), y) + flat(z.mul_(3), y),
    "in place, then function": lambda z, y: (z.mul_(3), flat(Doubled.apply(z), y))[1],
    "checkpoint": lambda z, y: checkpoint(flat, z * 2, y, use_reentrant=False),
    "reentrant": lambda z, y: checkpoint(flat, z, y, use_reentrant=True),
    "scripted": scripted,
}


def batch():
    ids = torch.randint(WORDS, (3, 7))
    return ids, ids.roll(1).masked_fill(ids % 4 == 0, -100)


def step(model, policy, *inputs):
    model = copy.deepcopy(model)
    model, optimizer = hw.prepare(
        model, torch.optim.SGD(model.parameters()), policy=policy, loss_scale=8.0
    )
    logits, loss = model(*inputs)
    optimizer.backward(loss)
    return logits, loss, torch.cat([p.grad.flatten().float() for p in model.parameters()])


def check(model, half, keeps_logits, **fields):
    inputs = batch()
    logits, loss, grad = step(model, hw.Policy(half, outputs="loss", **fields), *inputs)
    wanted = step(model, hw.Policy(half, outputs="float32", **fields), *inputs)
    if keeps_logits:
        assert type(logits) is torch.Tensor
        assert torch.equal(logits, wanted[0])
    else:
        assert logits is None
    torch.testing.assert_close(loss, wanted[1], rtol=1e-5, atol=0)
    assert (grad - wanted[2]).norm() < torch.finfo(half).eps * wanted[2].norm()


@pytest.mark.parametrize("name", FOLLOWED | ORDINARY)
def test_every_head_has_the_same_loss_and_gradient(name, half):
    check(Model((FOLLOWED | ORDINARY)[name]), half, name in ORDINARY)


@pytest.mark.parametrize("weights", ["master", "stochastic"])
def test_weight_modes(weights):
    check(Model(flat), torch.bfloat16, False, weights=weights)


@pytest.mark.parametrize(
    "fields",
    [
        {"modules": {"head": "float32"}},
        {"modules": {"head": "wide"}},
        {"ops": {"linear": "float32"}},
    ],
    ids=str,
)
def test_a_rule_on_the_head_is_kept(fields):
    check(Model(flat), torch.bfloat16, True, **fields)


def test_a_hook_on_the_head_is_given_logits():
    model, seen = Model(flat), []
    model.head.register_forward_hook(lambda module, args, output: seen.append(type(output)))
    check(model, torch.bfloat16, True)
    assert set(seen) == {torch.Tensor}


def test_without_labels_there_are_logits_and_a_classifier_keeps_its_own():
    policy, (ids, labels) = hw.Policy(outputs="loss"), batch()
    with torch.inference_mode():
        model = hw.prepare(Model(flat), policy=policy)
        assert type(model(ids)[0]) is torch.Tensor
        assert model(ids, labels)[0] is None
    classifier = Model(lambda z, y: F.cross_entropy(z[:, 0], y[:, 0] % 3))
    classifier.head = nn.Linear(16, 3)
    assert hw.prepare(classifier, policy=policy)(ids, labels)[0].shape == (3, 7, 3)


def test_logits_that_the_model_keeps_are_those_of_its_pass():
    kept, (ids, labels) = [], batch()
    model = Model(lambda z, y: (kept.append(z), flat(z, y))[1]).bfloat16()
    hw.prepare(model.requires_grad_(False), policy=hw.Policy(outputs="loss"))
    wanted = model(ids)[0]
    model(ids, labels)
    model.head.weight.zero_()
    assert torch.equal(kept[0], wanted)


def test_no_logits_are_made_as_the_pass_ends(monkeypatch):
    from halfwise.runtime import _loss_only

    monkeypatch.setattr(_loss_only, "wide_linear", None)
    gc.disable()
    try:
        logits, _, _ = step(Model(FOLLOWED["capped"]), hw.Policy(outputs="loss"), *batch())
    finally:
        gc.enable()
    assert logits is None
