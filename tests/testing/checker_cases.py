"""Right ops to check, and ways to break them."""

import torch
import torch.nn.functional as F
from torch import nn


class Skew(torch.autograd.Function):
    """The identity, with `change` applied to its gradient."""

    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None


def times(factor, in_float64=True):
    """Return a change that scales a gradient: always, or only outside float64."""
    return lambda grad: grad * factor if in_float64 or grad.dtype != torch.float64 else grad


def first_order_bug(fn, position, change):
    """Break the gradient of one input."""
    return lambda *xs: fn(*xs[:position], Skew.apply(xs[position], change), *xs[position + 1 :])


def second_order_bug(fn, position, change):
    """Leave the gradient of one input right, and break that gradient's derivative."""
    return first_order_bug(fn, position, lambda grad: Skew.apply(grad, change))


def mlp(x, w1, b1, w2, b2, w3, b3):
    return F.linear(F.relu(F.linear(F.relu(F.linear(x, w1 / 4, b1)), w2 / 6, b2)), w3 / 6, b3)


def attention(q, k, v):
    return (q @ k.mT / 8**0.5).softmax(-1) @ v


def spelled_out_norm(x, weight):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * weight


# name: (function, the shapes of its inputs for a size n)
OPS = {
    "tanh": (torch.tanh, lambda n: [(n,)]),
    "saturated sigmoid": (lambda x: torch.sigmoid(3 * x), lambda n: [(n,)]),
    "gelu": (F.gelu, lambda n: [(n,)]),
    "exp": (torch.exp, lambda n: [(n,)]),
    "cube": (lambda x: x**3, lambda n: [(n,)]),
    "relu": (F.relu, lambda n: [(n,)]),
    "clamp": (lambda x: x.clamp(-1, 1), lambda n: [(n,)]),
    "product": (torch.mul, lambda n: [(n,), (n,)]),
    "maximum": (torch.maximum, lambda n: [(n,), (n,)]),
    "scalar bias": (lambda x, b: torch.sin(x + b), lambda n: [(n,), ()]),
    "mean square": (lambda x: (x * x).mean(), lambda n: [(n,)]),
    "tiny": (lambda x: torch.sin(x) * 2.0**-18, lambda n: [(n,)]),
    "huge": (lambda x: torch.sin(x) * 2.0**15, lambda n: [(n,)]),
    "amax": (lambda x: x.amax(-1), lambda n: [(n, 50)]),
    "max pool": (lambda x: F.max_pool1d(x, 4), lambda n: [(1, n, 8)]),
    "softmax": (lambda x: x.softmax(-1), lambda n: [(n, 10)]),
    "log softmax": (lambda x: x.log_softmax(-1), lambda n: [(n, 10)]),
    "linear": (F.linear, lambda n: [(n, 8), (1, 8), (1,)]),
    "conv": (F.conv1d, lambda n: [(2, 3, n + 2), (4, 3, 3), (4,)]),
    "layer norm": (
        lambda x, w, b: F.layer_norm(x.float(), (16,), w.float(), b.float()).to(x.dtype),
        lambda n: [(n, 16), (16,), (16,)],
    ),
    "spelled-out norm": (spelled_out_norm, lambda n: [(n, 16), (16,)]),
    "attention": (attention, lambda n: [(n, 4, 8)] * 3),
    "relu network": (mlp, lambda n: [(n, 16), (32, 16), (32,), (32, 32), (32,), (3, 32), (3,)]),
}


def inputs_for(name, size, dtype):
    return tuple(torch.randn(shape).to(dtype) for shape in OPS[name][1](size))


def conv_net():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(36, 3),
    )
