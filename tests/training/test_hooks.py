"""Code that runs inside backward or a step sees true gradients, and no bad ones."""

import copy

import pytest
import torch
from rounding import roundings
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook
from toys import assert_same, batch, network, prepared, step

import halfwise as hw


def clamp(grad):
    return grad.clamp(-2, 2)


def on_inner(model):
    model[0].register_forward_hook(lambda _, __, output: output.register_hook(clamp) and None)


CLAMPS = {
    "parameter": lambda model: model[0].weight.register_hook(clamp),
    "accumulated": lambda model: model[0].weight.register_post_accumulate_grad_hook(
        lambda weight: (weight.grad.clamp_(-2, 2), None)[1]
    ),
    "intermediate": on_inner,
    "module": lambda model: model[1].register_full_backward_hook(lambda _, i, o: (clamp(i[0]),)),
    "module, before": lambda model: model[0].register_full_backward_pre_hook(
        lambda _, outputs: (clamp(outputs[0]),)
    ),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("register", CLAMPS.values(), ids=CLAMPS)
def test_a_hook_that_clamps_hides_no_overflow_and_clamps_the_truth(register, device):
    model = nn.Sequential(nn.Linear(1, 2, bias=False), nn.Linear(2, 1, bias=False))
    model[1].requires_grad_(False).weight.copy_(torch.tensor([[3.0, 0.5]]))
    twin = copy.deepcopy(model).double()
    model, optimizer = prepared(model, "float16", optim.SGD, lr=0)
    for each in model, twin:
        register(each)
    twin(torch.ones(1, 1).double()).backward()
    applied = []
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.backward(model(torch.ones(1, 1)).sum())
        optimizer.step()
        applied.append(optimizer.last_step.applied)
    assert applied == [False, True]
    assert model[0].weight.grad.tolist() == twin[0].weight.grad.tolist() == [[2], [0.5]]


def test_a_hook_on_a_captured_activation_sees_the_true_gradient(device):
    model, optimizer = prepared(nn.Sequential(nn.Linear(1, 1), nn.Identity()), "float16")
    kept, seen = [], []
    model[0].register_forward_hook(lambda _, __, output: kept.append(output))
    loss = model(torch.ones(1)).sum() / 8
    kept[0].register_hook(lambda grad: seen.append(grad.item()))
    optimizer.backward(loss)
    assert seen == [0.125]


def test_a_hook_on_a_result_sees_the_true_gradient_of_its_latest_value(device):
    model, optimizer = prepared(nn.Linear(1, 1), "float16")
    with hw.autocast("float16"):
        output, seen = model(torch.ones(1)), []
        output *= 4
        output.register_hook(lambda grad: seen.append(grad.item()))
    optimizer.backward(output.sum() / 8)
    assert seen == [0.125]


@pytest.mark.parametrize(("value", "applied"), [(torch.inf, False), (torch.nan, True)])
def test_without_a_scale_a_hook_may_mend_nan_but_not_infinity(value, applied, device):
    model, optimizer = prepared(nn.Linear(1, 1, bias=False), "bfloat16")
    model.weight.register_hook(torch.nan_to_num)
    optimizer.backward(model(torch.ones(1)), gradient=torch.tensor([value]))
    optimizer.step()
    assert optimizer.last_step.applied == applied


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_per_sample_gradients_from_module_hooks_are_true(policy, device):
    model, (x, _) = network(), batch()
    twin, seen = copy.deepcopy(model).double(), {}
    for each in model, twin:
        each[0].register_full_backward_hook(lambda layer, _, grads: seen.update({layer: grads[0]}))
    model, optimizer = prepared(model, policy)
    optimizer.backward(1e-4 * model(x).square().mean())
    (1e-4 * twin(x.double()).square().mean()).backward()
    assert roundings(seen[model[0]], seen[twin[0]], policy.dtype) < 8


def stepping_in_backward(model, way):
    for weight in model.parameters():
        own = optim.SGD([weight], 0.5)

        def hook(*_, own=own):
            own.step()
            own.zero_grad()

        if way == "tensor":
            weight.register_post_accumulate_grad_hook(hook)
        else:
            weight.node = torch.autograd.graph.get_gradient_edge(weight).node
            weight.node.register_hook(hook)


@pytest.mark.parametrize("way", ["tensor", "node"])
def test_an_optimizer_inside_backward_takes_whole_good_steps(way, policy, device):
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2))
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    stepping_in_backward(model, way)
    model, optimizer = hw.prepare(model, optim.SGD([torch.zeros(1)]), policy=policy)
    for gain in torch.nan, *[1e3] * (policy.dtype == torch.float16):
        step(model, optimizer, gain=gain)
        assert not optimizer.last_step.applied
        assert_same(model.state_dict(), start)
    step(model, optimizer)
    step(twin, optim.SGD(twin.parameters(), 0.5))
    assert all(weight.grad is None for weight in model.parameters())
    assert roundings(model[0].weight, twin[0].weight.double(), policy.dtype) < 2
    assert optimizer.state_dict()["halfwise"]["scale"] in (None, 2**14)


def test_a_hook_that_updates_its_weight_gets_no_overflow(device):
    model = nn.Linear(8, 2, bias=False)
    model.weight.register_hook(lambda grad: (model.weight.data.sub_(grad), None)[1])
    model, optimizer = hw.prepare(model, optim.SGD([torch.zeros(1)]), policy="float16")
    step(model, optimizer, gain=1e3)
    assert model.weight.isfinite().all()


def test_a_stock_optimizer_beside_a_prepared_one_gets_no_overflow(device):
    model = network()
    stock, before = optim.AdamW(model[0].parameters()), model[0].weight.clone()
    model, optimizer = hw.prepare(model, optim.AdamW(model[1:].parameters()), policy="float16")
    step(model, optimizer, gain=1e6)
    stock.step()
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_a_skipped_step_runs_no_step_hooks(kind, policy, device):
    (model, optimizer), calls = prepared(network(), policy, kind), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda each, *_: calls.append(each.last_step.applied))
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        for gain in torch.nan, 1, torch.inf:
            step(model, optimizer, gain=gain)
    assert calls == ["before", True, "global"]


@pytest.mark.parametrize("kind", [optim.SGD, optim.ASGD])
def test_clipping_follows_a_hook_that_changes_the_gradients(kind, device):
    model, optimizer = prepared(nn.Linear(1, 1, False), "bfloat16", kind, 1.0, max_grad_norm=0.5)
    optimizer.register_step_pre_hook(lambda *_: (model.weight.grad.mul_(4), None)[1])
    before = model.weight.item()
    optimizer.backward(model(torch.full((1,), 0.25)))
    optimizer.step()
    assert before - model.weight.item() == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_step_that_was_patched_on_runs_and_sees_the_users_parameters(when, policy, device):
    model, seen = network(), []
    given = optim.AdamW(model.parameters())

    def patch():
        earlier = given.step
        given.step = lambda: (seen.append(given.param_groups[0]["params"][0]), earlier())

    if when == "before":
        patch()
    model, optimizer = hw.prepare(model, given, policy=policy)
    if when == "after":
        patch()
    for gain in 1, torch.nan, 1:
        step(model, optimizer, gain=gain)
    assert [weight is model[0].weight for weight in seen] == [True, True]
    assert given.state[model[0].weight]["step"] == 2
