"""The checks take functions as people write them, and leave everything as it was."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from testing.checker_cases import conv_net, first_order_bug, times
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise.testing import check_backward, check_consistency, check_double_backward

every_check = pytest.mark.parametrize(
    "check", [check_backward, check_double_backward, check_consistency]
)


def randn(*shape):
    return torch.randn(shape).bfloat16()


def closed_over():
    key, weight = randn(1, 5, 8), randn(8, 8)
    return lambda x: F.scaled_dot_product_attention(x @ weight / 4, key, key), (randn(1, 3, 8),)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).bfloat16()
    model[2].weight = model[0].weight
    return model, (randn(3, 4),)


def mixed():
    model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 2))
    return hw.prepare(model, policy=hw.Policy("bfloat16", weights="master")), (randn(5, 6),)


def under_autocast():
    fn = hw.autocast("float16")(lambda x, w, y: F.cross_entropy(F.linear(x, w), y))
    return fn, (torch.randn(6, 5), torch.randn(4, 5), torch.randint(4, (6,)))


def prepared_inside():
    model = hw.prepare(nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 2)))
    return lambda x: model(x).square(), (torch.randn(4, 5),)


def checkpointed():
    def fn(x, w):
        return checkpoint(lambda x: F.dropout(F.relu(x @ w)), x, use_reentrant=False)

    return fn, (randn(4, 6), randn(6, 6))


def with_numpy(x):
    return x * torch.from_numpy(np.random.rand(4).astype("float32")).to(x) * random.random()


SUBJECTS = {
    "other arguments": lambda: (
        lambda x, index, power, name, none: x[index] ** power,
        (randn(5), torch.tensor([0, 3, 3]), 2, "text", None),
    ),
    "nested arguments": lambda: (lambda xs: xs[0] * xs[1]["y"], ([randn(3), {"y": randn(3)}],)),
    "one tensor twice": lambda: (torch.mul, (randn(4),) * 2),
    "class weights": lambda: (
        lambda x, weight: F.nll_loss(x, torch.tensor([0, 2]), weight),
        (randn(2, 3), randn(3).abs()),
    ),
    "float labels": lambda: (F.hinge_embedding_loss, (randn(6), randn(6).sign())),
    "in place": lambda: (lambda x: x.mul_(2).sin_(), (randn(6),)),
    "several outputs": lambda: (
        lambda x: (x.sin(), {"index": x.argmax(), "seen": x.detach().sum()}, None, x.max(0)),
        (randn(6),),
    ),
    "casts": lambda: (lambda x: x.float().exp().half().type(torch.float32).sin(), (randn(6) / 2,)),
    "constants": lambda: (
        lambda x: torch.zeros(3).add_(x * torch.tensor([0.1, 0.2, 0.3])).cos(),
        (randn(3),),
    ),
    "masks": lambda: (
        lambda x, mask: (x + mask).log_softmax(-1),
        (randn(3), torch.tensor([0, -torch.inf, 0]).bfloat16()),
    ),
    "complex": lambda: (lambda x: torch.fft.rfft(x.float()), (randn(8),)),
    "strided": lambda: (torch.mul, (randn(4, 6)[:, ::2], randn(1, 3).expand(4, 3))),
    "empty": lambda: (F.linear, (randn(0, 3), randn(2, 3))),
    "all empty": lambda: (torch.sin, (randn(0),)),
    "dropout": lambda: (lambda x: F.dropout(x, 0.3).tanh(), (randn(40),)),
    "noise": lambda: (lambda x: x * torch.randn_like(x) * (torch.rand_like(x) < 0.5), (randn(40),)),
    "other generators": lambda: (with_numpy, (randn(4),)),
    "float32": lambda: (torch.tanh, (torch.randn(9),)),
    "float64": lambda: (torch.tanh, (torch.randn(9).double(),)),
    "tied": tied,
    "mixed": mixed,
    "under autocast": under_autocast,
    "prepared inside": prepared_inside,
    "checkpointed": checkpointed,
}


@pytest.mark.parametrize("check", [check_double_backward, check_consistency])
@pytest.mark.parametrize("name", SUBJECTS)
def test_right_functions_pass(name, check, device):
    check(*SUBJECTS[name]())


@pytest.mark.parametrize(
    "name", ["casts", "in place", "dropout", "under autocast", "prepared inside", "checkpointed"]
)
@pytest.mark.parametrize("in_float64", [True, False])
def test_they_fail_when_broken(name, in_float64, device):
    fn, inputs = SUBJECTS[name]()
    with pytest.raises(AssertionError, match=r"input 0 is \d\.\d\d% (off|too)"):
        check_backward(first_order_bug(fn, 0, times(1.05, in_float64)), inputs)


def test_closed_over_half_tensors(device):
    fn, inputs = closed_over()
    check_backward(fn, inputs)
    check_consistency(fn, inputs)
    with pytest.raises(AssertionError, match=r"5\.00% off"):
        check_backward(first_order_bug(fn, 0, times(1.05)), inputs)


def test_sparse_gradients():
    check_backward(nn.Embedding(6, 4, sparse=True).bfloat16(), (torch.tensor([1, 1, 4]),))


def test_only_marked_inputs_are_checked_if_there_are_any():
    fn, x, y = first_order_bug(torch.mul, 1, times(2)), randn(3), randn(3)
    with pytest.raises(AssertionError, match="input 1"):
        check_backward(fn, (x, y))
    check_backward(fn, (x.requires_grad_(), y))


@every_check
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, hw.autocast])
def test_the_callers_grad_mode_does_not_matter(check, context):
    with context():
        x = randn(5)
        check(torch.sin, (x,))
        with pytest.raises(AssertionError, match="% off"):
            check(first_order_bug(torch.sin, 0, times(1.05, in_float64=False)), (x,))


@every_check
@pytest.mark.parametrize("is_closed_over", [False, True])
def test_nothing_is_changed(check, is_closed_over, device):
    model = nn.Sequential(
        nn.ReLU(inplace=True),
        nn.utils.spectral_norm(nn.Linear(4, 4, bias=False)),
        nn.BatchNorm1d(4),
        nn.Dropout(),
    )
    model = hw.prepare(model)
    x = torch.randn(16, 4).requires_grad_()
    model[2].bias.grad = gradient = torch.ones(4)
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    weight, values = model[1].weight, x.detach().clone()

    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    def seed():
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(5)

    seed()
    expected = draws()
    seed()
    check((lambda x: model(x)) if is_closed_over else model, (x,))
    assert draws() == expected
    assert torch.equal(x, values)
    assert x.grad is None
    assert model[1].weight is weight
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert [p.grad for p in parameters if p.grad is not None] == [gradient]
    assert torch.equal(gradient, torch.ones(4))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_check_is_not_taken_for_a_training_batch():
    model = conv_net()
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    x = torch.randn(4, 2, 8, 8)
    check_backward(model, (x,))
    model[1].running_mean.fill_(7)
    optimizer.backward(model(x).sum() * torch.nan)
    optimizer.step()
    assert not optimizer.last_step.applied
    assert model[1].running_mean.tolist() == [7] * 4


@every_check
def test_wrong_calls_say_what_to_do(check):
    def half_only(x):
        if x.dtype == torch.float64:
            raise TypeError("half only")
        return x * 2

    calls = iter(range(1, 100))
    x = randn(3)
    for fn, inputs, error, message in [
        (x, (x,), TypeError, "function or a module"),
        (torch.sin, {"input": x}, TypeError, "tuple"),
        (torch.argmax, (x,), ValueError, "nothing to check"),
        (nn.LazyLinear(2), (x,), ValueError, "Call the module once"),
        (half_only, (x,), ValueError, "float64 path"),
        (lambda x: x * next(calls), (x,), ValueError, "same inputs and seed"),
        (torch.mm, (x, x), RuntimeError, "matrix"),
    ]:
        with pytest.raises(error, match=message):
            check(fn, inputs)
    with pytest.raises(ValueError, match="positive"):
        check(torch.sin, (x,), roundings=0)
