"""A gated activation saves its two inputs alone, and a norm's readers share one cast."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from rounding import derivatives
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise._compat import torch_dispatch

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "mish": F.mish,
}
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
with_and_without_hooks = pytest.mark.parametrize(
    "hooks",
    [contextlib.nullcontext, lambda: saved_tensors_hooks(torch.Tensor.detach, lambda t: t)],
    ids=["plain", "hooks"],
)


def inputs(half, size=64):
    return [torch.randn(size).to(half).requires_grad_() for _ in range(2)]


@every_activation
@with_and_without_hooks
@pytest.mark.parametrize("size", [64, 1 << 15])
@pytest.mark.parametrize("is_first", [False, True])
def test_the_result_is_freed_and_no_bit_changes(is_first, size, activation, hooks, half, device):
    storages = []

    def gated(gate, up):
        activated = activation(gate)
        with torch_dispatch.without_modes():  # A policy takes this call for a possible write.
            storages.append(weakref.ref(activated.untyped_storage()))
        product = activated * up if is_first else up * activated
        del activated
        assert storages[0]() is None, "It is saved."
        return product

    given = inputs(half, size)
    wanted = derivatives(lambda g, up: activation(g).clone() * up, given, half, hw.autocast(half))
    with hooks():
        found = derivatives(gated, given, half, hw.autocast(half))
    torch.testing.assert_close(found[:2], wanted[:2], rtol=0, atol=0)
    torch.testing.assert_close(found[2], wanted[2])


WRITES = {
    "in place": lambda t: t.detach().fill_(3),
    "data": lambda t: t.data.fill_(3),
    "new data": lambda t: setattr(t, "data", torch.full_like(t, 3)),
}


@with_and_without_hooks
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_result_that_was_changed_is_saved_as_it_is(write, hooks, half):
    gate, up = inputs(half)
    with hw.autocast(half), hooks():
        activated = F.silu(gate)
        write(activated)
        product = activated * up
    assert (torch.autograd.grad(product.sum(), up)[0] == 3).all()


@with_and_without_hooks
def test_so_is_one_whose_input_was_changed(hooks, half):
    gate, up = inputs(half)
    with hw.autocast(half), hooks():
        activated = F.silu(gate)
        gate.detach().zero_()
        product = activated * up
    assert torch.equal(torch.autograd.grad(product.sum(), up)[0], activated)


def test_the_activation_has_its_gradient(half):
    gate, up = inputs(half)
    with hw.autocast(half):
        activated = F.silu(gate)
        product = activated * up
    activated.retain_grad()
    product.sum().backward()
    assert torch.equal(activated.grad, up)


@with_and_without_hooks
def test_a_checkpoint_may_begin_at_the_product(hooks, half):
    gate, up = inputs(half)
    with hw.autocast(half), hooks():
        activated = F.silu(gate)
        product = checkpoint(torch.mul, activated, up, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(product.sum(), up)[0], activated)


class Projections(nn.Linear):
    def forward(self, x, between=lambda normed: None):
        normed = F.rms_norm(x, (8,))
        first = F.linear(normed, self.weight)
        between(normed)
        return normed, first, *(F.linear(normed, self.weight * 1) for _ in range(300))


def test_readers_of_a_norm_share_a_cast_and_sum_in_float32(half, device):
    model, saved = hw.prepare(Projections(8, 1), policy=hw.Policy(half, outputs="half")), set()
    nn.init.ones_(model.weight)

    def note(tensor):
        if tensor.shape == (5, 8) and tensor.dtype == half:
            saved.add(tensor.untyped_storage())
        return tensor.detach()

    with saved_tensors_hooks(note, lambda tensor: tensor):
        normed, *results = model(torch.randn(5, 8, requires_grad=True))
    assert len(saved) == 1
    assert (torch.autograd.grad(sum(results).sum(), normed)[0] == 301).all()


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_shared_cast_is_never_stale(write):
    model = hw.prepare(Projections(8, 1))
    nn.init.ones_(model.weight)
    assert (model(torch.randn(5, 8), write)[-1] == 24).all()
