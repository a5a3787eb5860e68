"""`.grad` is always the true gradient, summed in float32."""

import copy

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings
from torch import nn, optim
from toys import Weight, assert_same, batch, network, prepared

import halfwise as hw
from halfwise.training import float32_state_dict


def test_every_leaf_gets_its_true_gradient(policy, device):
    model, other = nn.Linear(8, 8), nn.Linear(8, 2)
    twin, other_twin = copy.deepcopy(model).double(), copy.deepcopy(other).double()
    model, optimizer = prepared(model, policy)
    x, y = batch()
    x, x_twin = x.requires_grad_(), x.detach().double().requires_grad_()
    optimizer.backward(F.mse_loss(other(model(x)), y))
    F.mse_loss(other_twin(twin(x_twin)), y.double()).backward()
    for leaf, exact in (model.weight, twin.weight), (other.weight, other_twin.weight), (x, x_twin):
        assert roundings(leaf.grad, exact.grad, policy.dtype) < 4


def test_small_float16_gradients_survive(device):
    model, optimizer = prepared(nn.Linear(1, 1), "float16")
    optimizer.backward(model(torch.ones(1)) * 2.0**-30)
    assert model.weight.grad == 2.0**-30


def test_hooks_on_parameters_see_true_gradients(policy, device):
    model, optimizer = prepared(Weight(), policy)
    seen = []
    model.weight.register_hook(lambda grad: seen.append(grad.item()) or grad.clamp(max=0.25))
    model.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.item()))
    optimizer.backward(model(0.5))
    assert seen == [0.5, 0.25]


def test_clip_then_accumulate(device):
    model, optimizer = prepared(Weight(), "float16", optim.SGD, lr=0.1)
    optimizer.backward(model(1.5))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.backward(model(1.0))
    optimizer.step()
    assert model.weight.item() == pytest.approx(0.8)


@pytest.mark.parametrize("kind", [optim.SGD, optim.ASGD])
def test_max_grad_norm_clips_the_step_and_leaves_the_gradient(kind, policy, device):
    model, optimizer = prepared(Weight(2), policy, kind, lr=1.0, max_grad_norm=0.625)
    optimizer.backward(model(torch.tensor([0.75, 1.0])))
    optimizer.step()
    assert optimizer.last_step.grad_norm == 1.25
    assert model.weight.grad.tolist() == [0.75, 1.0]
    assert model.weight.tolist() == pytest.approx([0.625, 0.5], abs=1e-3)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_micro_batches_sum_in_float32(set_to_none, policy, device):
    model, optimizer = prepared(nn.Linear(64, 1, bias=False), policy)
    optimizer.backward(model(torch.ones(64)))
    optimizer.zero_grad(set_to_none)
    xs = torch.rand(512, 64).to(policy.dtype)
    for x in xs:
        optimizer.backward(model(x))
    assert roundings(model.weight.grad[0], xs.double().sum(0), policy.dtype) < 0.1


def test_plain_backward_sums_in_float32_too(device):
    model, optimizer = prepared(nn.Linear(1, 1), hw.Policy(weights="stochastic"))
    for _ in range(300):
        model(torch.ones(1)).backward()
    optimizer.step()
    assert optimizer.last_step.applied
    assert model.weight.grad == 300


def test_a_weight_used_many_times_sums_in_float32(policy, device):
    model, optimizer = prepared(nn.Linear(1, 1), policy, loss_scale=None)
    optimizer.backward(sum(model(torch.ones(1)) for _ in range(2100)))
    assert model.weight.grad == 2100


def test_backward_passes_its_arguments_on(device):
    model, optimizer = prepared(nn.Linear(1, 2), "float16")
    output = model(torch.ones(1))
    optimizer.backward(output, gradient=torch.tensor([1.0, 0.5]), retain_graph=True)
    optimizer.backward(output.sum(), inputs=[model.bias])
    assert model.weight.grad.tolist() == [[1], [0.5]]
    assert model.bias.grad.tolist() == [2, 1.5]


def test_a_gradient_penalty(policy, device):
    def penalised(model, x, grad, backward):
        x = x.clone().requires_grad_()
        (slope,) = grad(model(x).square().sum(), x, create_graph=True)
        backward((slope.norm(dim=1) - 1).square().mean())
        return slope, model[0].weight.grad

    model, optimizer = prepared(network(), policy, loss_scale=hw.training.LossScale(initial=256))
    twin = network().double()
    twin.load_state_dict(float32_state_dict(model))
    x, _ = batch()
    actual = penalised(model, x, optimizer.grad, optimizer.backward)
    exact = penalised(twin, x.double(), torch.autograd.grad, torch.Tensor.backward)
    for ours, theirs in zip(actual, exact, strict=True):
        assert roundings(ours, theirs, policy.dtype) < 8


def test_the_whole_loop_may_sit_in_one_block(policy, device):
    def train(inside):
        torch.manual_seed(0)
        model, optimizer = prepared(network(), policy, max_grad_norm=1.0)
        x, y = batch()
        losses = []
        with hw.autocast(policy if inside else "float32"):
            for _ in range(30):
                optimizer.zero_grad()
                losses.append(F.mse_loss(model(x), y))
                optimizer.backward(losses[-1])
                optimizer.step()
        return losses

    losses = train(inside=True)
    assert losses[-1] < losses[0] / 4
    assert_same(losses, train(inside=False))


def test_a_stock_optimizer_learns_inside_one_block(half, device):
    model, (x, y) = network(), batch()
    optimizer, losses = optim.SGD(model.parameters(), lr=0.1), []
    with hw.autocast(half):
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(F.mse_loss(model(x), y))
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < losses[0] / 4


@pytest.mark.skipif(torch.__version__ < "2.13", reason="autograd.grad takes no dict")
def test_gradients_by_name(policy, device):
    model, optimizer = prepared(Weight(), policy)
    grads = optimizer.grad(model(0.25), dict(model.named_parameters()))
    assert {name: grad.item() for name, grad in grads.items()} == {"weight": 0.25}
