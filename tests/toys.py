"""Small models, and a training step, for the tests of training."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import halfwise as hw
from halfwise.training import float32_state_dict


class Weight(nn.Module):
    """A vector of ones. The gradient of `forward(x)` is `x`."""

    def __init__(self, size=1):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x):
        return (self.weight.float() * x).sum()


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2))


class Tagger(nn.Module):
    """It gives its own loss, and meets each family of GPU kernels but the 8-bit ones."""

    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(5000, 16), nn.LayerNorm(16)
        self.mix = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1, bias=False), nn.BatchNorm1d(16))
        self.head = nn.Linear(16, 5000)

    def forward(self, words):
        h = self.norm(self.mix(self.words(words).mT).mT)[:, None]
        h = F.gelu(F.scaled_dot_product_attention(h, h, h, is_causal=True))
        return F.cross_entropy(self.head(h).flatten(0, 2), words.flatten())


def prepared(model, policy, kind=torch.optim.AdamW, lr=1e-2, **options):
    return hw.prepare(model, kind(model.parameters(), lr=lr), policy=policy, **options)


def batch(seed=0):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(seed), device="cpu")
    x = x.to(torch.get_default_device())
    return x, x[:, :2] - x[:, 2:4]


def step(model, optimizer, seed=0, gain=1.0):
    """Train on one batch, with its loss multiplied by `gain`. Return the plain loss."""
    x, y = batch(seed)
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    getattr(optimizer, "backward", torch.Tensor.backward)(loss * gain)
    optimizer.step()
    return loss.detach()


def snapshot(model, optimizer):
    """Return everything that a step changes."""
    return copy.deepcopy([float32_state_dict(model), optimizer.state_dict()["state"]])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
