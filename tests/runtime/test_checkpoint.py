"""Checkpointing gives the gradients of a run without it."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw

pytestmark = pytest.mark.parametrize("reentrant", [False, True], ids=["modern", "reentrant"])


class Model(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.part, self.wrap = part, None
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 4)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1)
        self.recurrent = nn.GRU(16, 16)
        self.matrix = nn.Parameter(torch.randn(16, 16) / 4)

    def run(self, function, x):
        return function(x) if self.wrap is None else self.wrap(function, x)

    def method(self, x):
        return self.recurrent((x @ self.matrix).softmax(-1))[0].exp()

    def island(self, x):
        with torch.autocast(x.device.type, enabled=False):
            y = x.float() @ self.matrix.float()
        return self.block(y)

    def nested(self, x):
        return self.run(self.method, self.block(x))

    def forward(self, x):
        return self.last(self.run(getattr(self, self.part), self.first(x)))


def gradients(model, x, backward=torch.Tensor.backward):
    torch.manual_seed(1)
    model.zero_grad()
    backward(model(x).float().square().mean())
    return {name: w.grad for name, w in model.named_parameters() if w.grad is not None}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("weights", ["float32", "master"])
@pytest.mark.parametrize("part", ["block", "method", "island", "nested"])
def test_any_part_of_a_prepared_model(part, weights, reentrant, half, device):
    policy = hw.Policy(
        half, weights=weights, ops={"softmax": "float32"}, modules={"block.linear1": "float32"}
    )
    model, x = Model(part), torch.randn(5, 3, 8)
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters()), policy=policy)
    expected = gradients(model, x, optimizer.backward)
    model.wrap = functools.partial(checkpoint, use_reentrant=reentrant)
    actual = gradients(model, x, optimizer.backward)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("part", ["block", "method", "island"])
def test_under_autocast_alone(part, reentrant, half, device):
    model, x = Model(part), torch.randn(5, 3, 8)
    policy = hw.Policy(half, modules={"block.linear1": "float32"})
    model.forward = hw.autocast(policy)(model.forward)
    expected = gradients(model, x)
    model.wrap = functools.partial(checkpoint, use_reentrant=reentrant)
    torch.testing.assert_close(gradients(model, x), expected, rtol=0, atol=0)


def test_around_a_whole_prepared_model(reentrant, half, device):
    model = hw.prepare(Model("block"), policy=half).eval()
    x = torch.randn(5, 3, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, expected)


def test_a_function_that_returns_its_loss(reentrant, half, device):
    weight, target = torch.randn(8, 8, requires_grad=True), torch.arange(8)

    def loss(weight):
        return F.cross_entropy(F.layer_norm(weight @ weight, (8,)), target)

    with hw.autocast(half):
        plain, saved = loss(weight), checkpoint(loss, weight, use_reentrant=reentrant)
    saved.backward()
    assert torch.equal(weight.grad, torch.autograd.grad(plain, weight)[0])
