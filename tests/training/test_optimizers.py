"""Every optimizer, in every weight mode, does what it does in float32."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from toys import Weight, assert_same, batch, network, prepared, step

import halfwise as hw
from halfwise import kernels
from halfwise.training import float32_state_dict

KINDS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
} | {
    "momentum": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampening": functools.partial(optim.SGD, momentum=0.9, dampening=0.5),
    "amsgrad": functools.partial(optim.Adam, amsgrad=True),
    "decay": functools.partial(optim.Adam, weight_decay=0.1, maximize=True, betas=(0.5, 0.9)),
    "foreach": functools.partial(optim.RAdam, foreach=True),
    "fused": functools.partial(optim.AdamW, fused=True),
    "fused amsgrad": functools.partial(optim.AdamW, fused=True, amsgrad=True),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_follows_float32(kind, policy, device):
    policy = policy.replace(modules={"": "half"})  # So that a stochastic one narrows it.
    model, optimizer = prepared(Weight((32, 32)), policy, kind, lr=0.05)
    twin = Weight((32, 32))
    stock = kind(twin.parameters(), lr=0.05)
    for _ in range(6):
        grad = torch.randint(-16, 48, (32, 32)) / 32  # exact in both half types
        optimizer.zero_grad()
        optimizer.backward(model(grad))
        optimizer.step()
        twin.weight.grad = grad
        stock.step()
    error = float32_state_dict(model)["weight"] - twin.weight
    if policy.weights == "stochastic":
        assert error.abs().max() < 0.05
        assert error.mean().abs() < 1e-3
        large = [t for t in optimizer.state[model.weight].values() if t.numel() == 1024]
        assert all(t.dtype == torch.bfloat16 for t in large)
    else:
        assert error.abs().max() < 1e-5


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD, optim.RMSprop])
def test_a_float32_policy_trains_to_stock_bits(kind, device):
    model, twin = network(), network()
    twin.load_state_dict(model.state_dict())
    model, optimizer = prepared(model, "float32", kind)
    stock = kind(twin.parameters(), lr=1e-2)
    for seed in range(5):
        step(model, optimizer, seed)
        step(twin, stock, seed)
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.SGD])
def test_the_common_optimizers_run_on_our_kernels(kind, policy):
    model, optimizer = prepared(network(), policy, kind)
    optimizer.backward(model(batch()[0]).mean())
    before = kernels.native_calls()
    optimizer.step()
    assert kernels.native_calls() - before == 2  # the norms, then the update


def test_lbfgs(policy, device):
    model, optimizer = prepared(nn.Linear(8, 2), policy, optim.LBFGS, lr=1.0)
    x, y = batch()

    def closure():
        optimizer.zero_grad()
        with hw.autocast(policy):
            loss = F.mse_loss(model(x), y)
        optimizer.backward(loss)
        return loss

    assert optimizer.step(closure) > 1
    assert optimizer.last_step.applied
    assert closure() < 1e-3


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.SGD, optim.Adagrad])
def test_sparse_gradients(kind, policy, device):
    model = nn.Embedding(4, 64, sparse=True)
    nn.init.ones_(model.weight)
    twin = nn.Embedding.from_pretrained(model.weight.detach().clone(), False, sparse=True)
    model, optimizer = prepared(model, policy, kind, lr=0.25)
    stock, ids = kind(twin.parameters(), lr=0.25), torch.zeros(4096, dtype=torch.long)
    optimizer.backward(model(ids).sum() / 4096)
    optimizer.step()
    (twin(ids).sum() / 4096).backward()
    stock.step()
    assert optimizer.last_step.grad_norm == 8
    assert model.weight.grad.is_sparse
    torch.testing.assert_close(float32_state_dict(model)["weight"], twin.weight, rtol=0, atol=4e-3)


SPARSE_READS = {
    "embedding": lambda w, ids: nn.functional.embedding(ids, w, sparse=True),
    "torch.embedding": lambda w, ids: torch.embedding(w, ids, -1, False, True),
    "bag": lambda w, ids: nn.functional.embedding_bag(ids, w, sparse=True),
    "gather": lambda w, ids: w.gather(0, ids, sparse_grad=True),
}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("read", SPARSE_READS.values(), ids=SPARSE_READS)
def test_every_sparse_gradient_sums_in_float32(read, is_tied, policy, device):
    model, optimizer = prepared(nn.Embedding(4, 1), policy, optim.SGD)
    with hw.autocast(policy):
        loss = read(model.weight, torch.zeros(4096, 1, dtype=torch.long)).sum() / 4096
        loss = loss + model.weight.sum() / 2 if is_tied else loss
    optimizer.backward(loss)
    assert model.weight.grad.to_dense()[0].item() == 1 + is_tied / 2


def test_groups_keep_their_settings_and_can_be_added(policy, device):
    model = nn.ModuleList([Weight(), Weight(), Weight()])
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.25}]
    model, optimizer = hw.prepare(model, optim.SGD(groups, lr=0.5), policy=policy)
    optimizer.add_param_group({"params": model[2].parameters()})
    optimizer.param_groups[2]["lr"] = 0.125
    optimizer.backward(sum(part(1.0) for part in model))
    optimizer.step()
    assert isinstance(optimizer, optim.Optimizer)
    assert [part.weight.item() for part in model] == [0.5, 0.75, 0.875]


def test_two_optimizers_with_a_loss_each(policy, device):
    model = nn.ModuleList([Weight(), Weight()])
    first, second = (optim.SGD(part.parameters(), lr=0.25) for part in model)
    model, first, second = hw.prepare(model, first, second, policy=policy)
    for optimizer in first, second:
        optimizer.zero_grad()
        optimizer.backward(model[0](1.0) * model[1](1.0))
        optimizer.step()
    assert [part.weight.item() for part in model] == [0.75, 1 - 0.25 * 0.75]


def test_step_hooks_run_once():
    model, calls = network(), []
    optimizer = optim.RMSprop(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    model, optimizer = hw.prepare(model, optimizer)
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    step(model, optimizer)
    assert calls == ["before", "after"]


def test_a_plateau_scheduler_takes_its_metric():
    model = network()
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    model, scheduler, optimizer = hw.prepare(model, scheduler, optimizer)
    for _ in range(3):
        step(model, optimizer)
        scheduler.step(1.0)
    assert optimizer.param_groups[0]["lr"] == 0.125


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda m, o: ((o, m), {}), "takes the model first"),
        (lambda m, o: ((m, o, "float16"), {}), "policy=..."),
        (lambda m, o: ((m, optim.lr_scheduler.StepLR(o, 1)), {}), "Pass that optimizer too"),
        (lambda m, o: ((m, o), {"loss_scale": 0}), "above zero"),
        (lambda m, o: ((m, o), {"loss_scale": "dynamic"}), "Choose from 'auto'"),
        (lambda m, o: ((m, o), {"max_grad_norm": -1}), "above zero"),
        (lambda m, o: ((m, o), {"policy": "policy.toml"}), "Policy.load"),
    ],
)
def test_wrong_arguments_leave_the_model_alone(arguments, cause):
    model = network()
    args, kwargs = arguments(model, optim.SGD(model.parameters()))
    with pytest.raises((TypeError, ValueError), match=cause):
        hw.prepare(*args, **kwargs)
    assert "forward" not in vars(model)
