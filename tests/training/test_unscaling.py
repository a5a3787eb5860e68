"""Gradients are unscaled together when backward ends, unless anything could see them sooner."""

import threading

import pytest
import torch
from torch import nn

import halfwise as hw
from halfwise.training._unscaling import ScaledGradients


def prepared(count=2):
    weights = nn.ParameterList(torch.ones(4) for _ in range(count))
    optimizer = torch.optim.SGD(weights.parameters(), 1.0)
    return hw.prepare(weights, optimizer, policy="float16", loss_scale=1024.0)


def gradients(weights):
    return [weight.grad.tolist() for weight in weights]


def test_gradients_that_share_memory():
    (a, b, c), optimizer = prepared(3)
    joined = torch.cat([a.view(2, 2), c.view(2, 2)])
    optimizer.backward(((joined[:2] + b.view(2, 2)) * 3).sum() + (joined * 2).sum())
    assert gradients([a, b, c]) == [[5.0] * 4, [3.0] * 4, [2.0] * 4]
    optimizer.zero_grad()
    optimizer.backward(((a.view(2, 2) + b.view(2, 2)) * 3).sum())
    assert gradients([a, b]) == [[3.0] * 4] * 2


def test_an_earlier_sum_stays_in_place():
    (a, b), optimizer = prepared()
    flat = torch.ones(8)
    a.grad, b.grad = flat[:4], flat[4:]
    optimizer.backward((a * 2).sum())
    assert flat.tolist() == [3.0] * 4 + [1.0] * 4


def test_an_earlier_sum_that_two_weights_share():
    (a, b), optimizer = prepared()
    a.grad = torch.ones(4)
    b.grad = a.grad.view(4)
    optimizer.backward((a * 2 + b * 3).sum())
    assert gradients([a, b]) == [[6.0] * 4] * 2


@pytest.mark.parametrize("place", ["tensor", "leaf", "node"])
def test_a_hook_sees_the_true_gradient_of_another_weight(place, half):
    (a, b), optimizer = prepared()
    seen = []

    def look(*_):
        seen.append(b.grad.tolist())

    with hw.autocast(half):
        h = a * 2
        if place == "tensor":
            h.register_hook(look)
        elif place == "leaf":
            a.register_post_accumulate_grad_hook(look)
        else:
            h.grad_fn.next_functions[0][0].register_hook(look)
        loss = (h * b).sum()
    optimizer.backward(loss)
    assert seen == [[2.0] * 4]
    assert gradients([a, b]) == [[2.0] * 4] * 2


def test_gradients_that_were_left_scaled_are_never_applied(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (a, _), optimizer = prepared()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ScaledGradients, "unscale", interrupt), optimizer.backward(a.sum())
    optimizer.step()
    assert a.tolist() == [1.0] * 4
    optimizer.zero_grad()
    optimizer.backward(a.sum())
    optimizer.step()
    assert a.tolist() == [0.0] * 4


def test_threads_that_share_an_optimizer():
    (a, _), optimizer = prepared()

    def work():
        for _ in range(50):
            optimizer.backward(a.sum())

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert a.grad.tolist() == [150.0] * 4
