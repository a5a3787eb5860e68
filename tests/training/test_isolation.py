"""Training one model touches no other, holds nothing alive, and survives Ctrl-C."""

import copy
import gc
import os
import sys
import threading
import weakref

import pytest
import torch
from torch import nn, optim
from toys import assert_same, batch, network, prepared, snapshot, step

import halfwise as hw


def test_models_in_two_threads_train_as_they_do_alone(policy):
    def train(run):
        for seed in range(40):
            step(*run, seed)

    runs = [prepared(network(), policy, kind) for kind in (optim.AdamW, optim.RMSprop)]
    twins = copy.deepcopy(runs)
    threads = [threading.Thread(target=train, args=(run,)) for run in runs]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for act in threading.Thread.start, threading.Thread.join:
            for thread in threads:
                act(thread)
    finally:
        sys.setswitchinterval(interval)
    for run, twin in zip(runs, twins, strict=True):
        train(twin)
        assert_same(snapshot(*run), snapshot(*twin))


def test_backward_leaves_other_models_alone(policy, device):
    lazy, (other, its_own) = prepared(nn.LazyLinear(2), policy), prepared(network(), policy)
    its_own.backward(other(batch()[0]).mean())
    grad = other[0].weight.grad
    step(*prepared(network(), policy), gain=torch.nan)
    its_own.step()
    assert other[0].weight.grad is grad
    assert its_own.last_step.applied
    assert nn.parameter.is_lazy(lazy[0].weight)


@pytest.mark.parametrize("zeroes", ["to none", "in place", "never"])
def test_models_that_were_prepared_apart_skip_together(zeroes, policy, device):
    parts = [prepared(model, policy, loss_scale=8) for model in (nn.Linear(8, 8), network())]
    (first, for_first), (second, for_second) = copy.deepcopy(parts)
    for is_bad in False, True, False:
        for_first.zero_grad()
        if zeroes != "never":
            second.zero_grad(set_to_none=zeroes == "to none")
        before, hidden = snapshot(second, for_second), first(batch()[0])
        hidden.register_hook(lambda grad, gain=torch.inf if is_bad else 1: grad * gain)
        for_first.backward(second(hidden).square().mean())
        for_second.step()
        for_first.step()
        assert for_first.last_step.applied == for_second.last_step.applied == (not is_bad)
        if is_bad:
            assert_same(snapshot(second, for_second), before)


def test_the_stale_gradients_of_a_skipped_step_stop_no_other_optimizer(policy, device):
    generator, for_generator = prepared(nn.Linear(8, 8), policy, loss_scale=8)
    critic, for_critic = prepared(network(), policy, loss_scale=8)
    step(critic, for_critic, gain=torch.nan)
    step(nn.Sequential(generator, critic), for_generator)
    assert for_generator.last_step.applied


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_del_frees_the_weights_at_once(kind, policy, device):
    model = nn.Sequential(network(), nn.utils.spectral_norm(nn.Linear(2, 2)))
    optimizer = kind(model.parameters())
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    gc.collect()
    gc.disable()
    try:
        model, optimizer, scheduler = hw.prepare(model, optimizer, scheduler, policy=policy)
        for gain in 1, torch.nan, 1:
            step(model, optimizer, gain=gain)
            scheduler.step()
        optimizer.backward(model(batch()[0]).mean())
        storages = [weakref.ref(t.untyped_storage()) for t in model.state_dict().values()]
        del model, optimizer, scheduler
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


def test_a_forward_outlives_its_model():
    assert hw.prepare(network()).forward(batch()[0]).shape == (32, 2)


def interrupted(action, skips):
    """Run `action`, with Ctrl-C at the first line of halfwise's that is not in `skips`."""
    folders = tuple(os.path.join(hw.__path__[-1], name) for name in ("training", "runtime"))

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(folders):
            return None
        place = frame.f_code.co_filename, frame.f_lineno, frame.f_back.f_lineno
        if event == "line" and place not in skips:
            skips[place] = None
            raise KeyboardInterrupt
        return trace

    known = len(skips)
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
        torch.set_grad_enabled(True)
    # The action also goes on to its end if the interrupt came in a finaliser.
    return len(skips) > known


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("policy", "kind"),
    [
        (hw.Policy("float16", weights="master"), optim.AdamW),
        (hw.Policy(weights="stochastic"), optim.RMSprop),
    ],
    ids=["master", "stochastic"],
)
def test_training_and_saving_go_on_after_ctrl_c_at_any_line(policy, kind):
    model = network()
    optimizer = kind(model.parameters(), 1e-4)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 10**6)
    options = {"policy": policy, "max_grad_norm": 1.0, "loss_scale": 8}
    model, optimizer, scheduler = hw.prepare(model, optimizer, scheduler, **options)
    model[0].weight.register_hook(lambda grad: grad * 1)
    types, places = [weight.dtype for weight in model.parameters()], {}

    def busy():
        for gain in 1, torch.nan:
            step(model, optimizer, gain=gain)
            scheduler.step()
        optimizer.load_state_dict(optimizer.state_dict())

    step(model, optimizer)
    while interrupted(busy, places):
        where = next(reversed(places))
        assert [weight.dtype for weight in model.parameters()] == types, where
        assert len(optimizer.state_dict()["state"]) == 6, where
        twin, epoch = network(), scheduler.last_epoch
        twin.load_state_dict(model.state_dict())
        step(model, optimizer)
        scheduler.step()
        step(twin, optim.SGD(twin.parameters(), 0))
        assert optimizer.last_step.applied, where
        assert scheduler.last_epoch == epoch + 1, where
        assert not torch.equal(model[3].bias, twin[3].bias), where
        ours, exact = model[0].weight.grad, twin[0].weight.grad
        assert (ours - exact).norm() < 0.05 * exact.norm(), where
        assert not torch.is_autocast_enabled("cpu"), where
    assert len(places) > 500
