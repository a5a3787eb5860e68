"""`torch.func` and batched gradients give right answers under a policy."""

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings
from torch import func

import halfwise as hw


def indices(count):
    return torch.arange(count) % 6


FUNCTIONS = {
    "embedding": lambda x: F.embedding(indices(9000), x),
    "getitem": lambda x: x[indices(9000)],
    "take": lambda x: hw.functional.take(x, indices(9000) + 6, mode="wrap"),
    "index_add": lambda x: x.index_add(0, indices(9000), x[indices(9000)]),
    "unfold": lambda x: x.flatten().unfold(0, 100, 1),
    "softmax": lambda x: x.softmax(1),
    "tempered": lambda x: hw.functional.log_softmax(x, temperature=0.3),
    "layer_norm": lambda x: F.layer_norm(x, (200,)),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "group_norm": lambda x: F.group_norm(x, 4),
    "cross_entropy": lambda x: F.cross_entropy(x, indices(6), reduction="none"),
    "linear": lambda x: F.linear(x, x.flip(0)),
}


def weighted(function):
    def total(x):
        y = function(x)
        return (y.double() * (torch.arange(y.numel()).view(y.shape) % 7)).sum() / 64

    return total


def batched_rows(function, x):
    x = x.detach().requires_grad_()
    y = weighted(function)(x)
    return torch.autograd.grad(y, x, y.new_tensor([1, 2]), is_grads_batched=True)[0]


TRANSFORMS = {
    "grad": lambda f, x: func.grad(weighted(f))(x),
    "vmap": lambda f, x: func.vmap(f)(torch.stack([x, -x])),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.flip(1),))[1],
    "vmap of grad": lambda f, x: func.vmap(func.grad(weighted(f)))(torch.stack([x, -x])),
    "grad of vmap": lambda f, x: func.grad(weighted(func.vmap(f)))(torch.stack([x, -x])),
    "batched gradients": batched_rows,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_matches_float64(function, transform, half, device):
    x = torch.randn(6, 200).to(half)
    with hw.autocast(half):
        actual = transform(function, x)
    assert roundings(actual, transform(function, x.double()), half) < 2.5
