"""A half-finished move from `torch.amp` is right, or an error before any harm."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings
from torch import nn, optim
from torch.optim import lr_scheduler
from toys import Weight, assert_same, batch, network, prepared, snapshot, step

import halfwise as hw
from halfwise.training import PreparedScheduler


def by_hand(model, optimizer):
    grads = torch.autograd.grad(model(batch()[0]).mean(), list(model.parameters()))
    for weight, grad in zip(model.parameters(), grads, strict=True):
        weight.grad = grad


def plainly(model, optimizer):
    model(batch()[0]).mean().backward()


def rightly(model, optimizer):
    optimizer.backward(model(batch()[0]).mean())


UNSCALED = {
    "plain": [plainly],
    "by hand": [by_hand],
    "plain first": [plainly, rightly],
    "plain last": [rightly, plainly],
    "a part": [lambda model, optimizer: plainly(model[0], optimizer)],
    "compiled": [lambda model, _: plainly(torch.compile(lambda x: model(x), backend="eager"), _)],
}


@pytest.mark.parametrize("has_closure", [False, True])
@pytest.mark.parametrize("actions", UNSCALED.values(), ids=UNSCALED)
def test_float16_gradients_without_the_scale_are_refused(actions, has_closure, device):
    model, optimizer = prepared(nn.Sequential(nn.Linear(8, 2)), "float16")
    before = snapshot(model, optimizer)

    def closure():
        for action in actions:
            action(model, optimizer)

    arguments = [closure] if has_closure else closure() or []
    with pytest.raises(hw.PrecisionError, match=r"test_from_amp.py:\d+ .*optimizer.backward\(loss"):
        optimizer.step(*arguments)
    assert_same(snapshot(model, optimizer), before)
    step(model, optimizer)
    assert optimizer.last_step.applied


@pytest.mark.parametrize("set_to_none", [False, True])
def test_plain_derivatives_that_no_step_uses_are_fine(set_to_none, device):
    model, optimizer = prepared(nn.Linear(8, 2), "float16")
    x = batch()[0].requires_grad_()
    model(x).mean().backward()
    model.zero_grad(set_to_none)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    optimizer.backward(slope.square().mean())
    model.weight.abs().sum().backward()
    optimizer.step()
    assert optimizer.last_step.applied


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("which", [0, 1], ids=["given", "returned"])
def test_a_grad_scaler_of_ones_own_works_without_our_scale(which, is_fused, device):
    model = nn.Linear(1, 1, bias=False)
    before, given = model.weight.item(), optim.SGD(model.parameters(), 2.0**28, fused=is_fused)
    optimizer = (given, hw.prepare(model, given, policy="float16", loss_scale=None)[1])[which]
    scaler = torch.amp.GradScaler(device)
    scaler.scale(model(torch.ones(1)) * 2.0**-30).backward()
    scaler.step(optimizer)
    assert before - model.weight.item() == pytest.approx(0.25)


# The rows of the table in docs/migrating.md: what `prepare` is given, backward, step, the error.
HALF_DONE = [
    ("float16", "nothing", "scaler", "scaler", None),
    ("float16", "model", "scaler", "scaler", None),
    ("float16", "both", "ours", "ours", None),
    ("bfloat16", "both", "plain", "ours", None),
    ("bfloat16", "both", "scaler", "scaler", None),
    ("float16", "both", "scaler", "scaler", hw.PrecisionError),
    ("float16", "both", "scaler", "ours", hw.PrecisionError),
    ("float16", "both", "ours", "scaler", AssertionError),
]


@pytest.mark.parametrize("is_our_block", [False, True])
@pytest.mark.parametrize(("dtype", "given", "backward", "stepper", "error"), HALF_DONE)
def test_a_half_done_move(dtype, given, backward, stepper, error, is_our_block, device):
    model, x, y = nn.Linear(8, 4), torch.randn(16, 8), torch.randint(4, (16,))
    twin, before = copy.deepcopy(model).double(), model.weight.detach().clone()
    (1e-7 * F.cross_entropy(twin(x.double()), y)).backward()  # Unscaled, float16 would lose it.
    optimizer, scaler = optim.SGD(model.parameters(), 1e7), torch.amp.GradScaler(device)
    if given == "model":
        hw.prepare(model, policy=dtype)
    elif given == "both":
        model, optimizer = hw.prepare(model, optimizer, policy=dtype)
    with hw.autocast(dtype) if is_our_block else torch.autocast(device, getattr(torch, dtype)):
        loss = 1e-7 * F.cross_entropy(model(x), y)
    if backward == "ours":
        optimizer.backward(loss)
    else:
        (scaler.scale(loss) if backward == "scaler" else loss).backward()
    with pytest.raises(error) if error else contextlib.nullcontext():
        scaler.step(optimizer) if stepper == "scaler" else optimizer.step()
    if error:
        assert torch.equal(model.weight, before)
    else:
        assert roundings(before - model.weight, 1e7 * twin.weight.grad, getattr(torch, dtype)) < 4


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_the_optimizer_that_was_given_steps_as_the_prepared_one(kind, policy, device):
    model = network()
    twin, given = prepared(copy.deepcopy(model), policy, kind), kind(model.parameters(), 1e-2)
    model, optimizer = hw.prepare(model, given, policy=policy)
    for gain in 1, 1e38, torch.nan, 1:
        step(*twin, gain=gain)
        given.zero_grad()
        optimizer.backward(F.mse_loss(model(batch()[0]), batch()[1]) * gain)
        given.step()
    assert_same(snapshot(model, optimizer), snapshot(*twin))


def test_it_does_so_when_what_prepare_returns_is_dropped(device):
    model = network()
    given = optim.AdamW(model.parameters())
    hw.prepare(model, given)
    step(model, given)  # On a GPU, even a skipped first step makes the state.
    before = snapshot(model, given)
    step(model, given, gain=torch.nan)
    assert_same(snapshot(model, given), before)


@pytest.mark.parametrize("block", ["ours", "torch's", "loss alone", "compiled"])
def test_float16_around_a_bfloat16_model_gets_a_scale(block, device):
    def loss_of(features):
        features = F.normalize(features, dim=-1)
        return 1e-4 * F.cross_entropy(features @ features.T, torch.arange(256).roll(1))

    def whole():
        with (
            torch.autocast(device, torch.float16) if block == "torch's" else hw.autocast("float16")
        ):
            return loss_of(model(x))

    model, x = nn.Linear(32, 32), torch.randn(256, 32)
    twin = copy.deepcopy(model).double()
    loss_of(twin(x.double())).backward()
    model, optimizer = prepared(model, "bfloat16")
    if block == "loss alone":
        optimizer.backward(hw.autocast("float16")(loss_of)(model(x)))
    else:
        optimizer.backward(
            (torch.compile(whole, backend="aot_eager") if block == "compiled" else whole)()
        )
    assert roundings(model.weight.grad, twin.weight.grad, torch.bfloat16) < 4


def test_an_overflow_in_grad_changes_no_scale(device):
    model, optimizer = prepared(nn.Linear(1, 1, bias=False), "float16")
    output = model(torch.ones(1))
    for gain in 2.0**20, 2.0**-30:
        assert optimizer.grad(output * gain, model.weight, retain_graph=True)[0] == gain
    assert optimizer.state_dict()["halfwise"]["scale"] == 2**15


def test_a_loop_that_drops_overflows_itself_gets_a_lower_scale(device):
    model, optimizer = prepared(nn.Linear(2, 1, bias=False), "float16")
    finite = []
    for _ in range(4):
        optimizer.zero_grad()
        optimizer.backward(model(torch.full((2,), 6.0)))
        finite.append(bool(model.weight.grad.isfinite().all()))
    assert finite == [False, False, True, True]


class Sharp(optim.Optimizer):
    """Sharpness-aware steps, by a closure or by two methods of its own."""

    def __init__(self, weights, lr):
        super().__init__(weights, {})
        self.inner, self.radius = optim.SGD(self.param_groups, lr), 0.5

    def climb(self):
        (weight,) = self.param_groups[0]["params"]
        self.saved = weight.data.clone()
        weight.data.add_(self.radius * weight.grad.sign())

    def descend(self):
        self.param_groups[0]["params"][0].data.copy_(self.saved)
        self.inner.step()

    def step(self, closure):
        self.climb()
        with torch.enable_grad():
            closure()
        self.descend()


@pytest.mark.parametrize("has_closure", [False, True])
def test_an_optimizer_inside_another_skips_and_keeps_small_updates(has_closure, policy, device):
    model, optimizer = prepared(Weight(1000), policy.replace(modules={"": "half"}), Sharp, 1e-4)
    optimizer.radius = 0.25

    def gradient(gain=1.0):
        optimizer.zero_grad()
        optimizer.backward(model(gain))

    for gain in [1.0] * 50 + [torch.inf] + [1.0] * 50:
        gradient()
        if has_closure:
            optimizer.step(lambda gain=gain: gradient(gain))
        else:
            optimizer.climb()
            gradient(gain)
            optimizer.descend()
    assert optimizer._optimizer.radius == 0.25
    assert model.weight.float().mean().item() == pytest.approx(0.99, abs=6e-4)


class UpdateScheduler:
    """As timm's: no `LRScheduler`, and told the step's number."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        optimizer.param_groups[0].setdefault("initial_lr", 1.0)

    def step(self, epoch):
        pass

    def step_update(self, count):
        self.optimizer.param_groups[0]["lr"] = 0.5**count


@pytest.mark.parametrize("made", ["given", "left out", "after", "after, on the given", "later"])
@pytest.mark.parametrize("is_torchs", [True, False])
@pytest.mark.filterwarnings("error")
def test_any_scheduler_keeps_its_type_and_stands_still_on_a_skip(is_torchs, made, device):
    make = (lambda o: lr_scheduler.ExponentialLR(o, 0.5)) if is_torchs else UpdateScheduler
    model = network()
    given = optim.SGD(model.parameters(), 1.0)
    scheduler = make(given) if made in ("given", "left out") else None
    model, optimizer, *same = hw.prepare(model, given, *[scheduler] * (made == "given"))
    if made == "later":
        step(model, optimizer)
    scheduler = scheduler or make(given if made.endswith("given") else optimizer)
    rates = []
    for count, gain in enumerate([torch.nan, 1, torch.nan], 1):
        step(model, optimizer, gain=gain)
        scheduler.step() if is_torchs else scheduler.step_update(count // 2)
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == [1, 0.5, 0.5]
    assert same in ([], [scheduler])
    assert type(scheduler) is (lr_scheduler.ExponentialLR if is_torchs else UpdateScheduler)
    assert isinstance(scheduler, PreparedScheduler)


def test_a_second_scheduler_is_held_too_and_an_epoch_that_ends_in_a_skip_counts(device):
    model, optimizer = prepared(network(), "bfloat16", lr=1.0)
    for _ in range(2):
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        for gains in [1, torch.nan], [torch.nan]:
            for gain in gains:
                step(model, optimizer, gain=gain)
            scheduler.step()
        assert scheduler.last_epoch == 1


def test_a_patched_scheduler_and_a_wrapper_of_the_users_keep_working():
    class OptimizerWithSchedule:
        def step(self):
            self.optimizer.step()
            scheduler.step()

    model, optimizer = prepared(network(), "bfloat16")
    scheduler, calls, both = lr_scheduler.StepLR(optimizer, 1), [], OptimizerWithSchedule()
    scheduler.step, both.optimizer = lambda: calls.append(None), optimizer
    for gain in 1, torch.nan, 1:
        optimizer.zero_grad()
        optimizer.backward(model(batch()[0]).mean() * gain)
        both.step()
    assert len(calls) == optimizer.state_dict()["halfwise"]["steps"] == 2
    assert "closure" in inspect.signature(optimizer.step).parameters


def test_an_unrelated_plain_derivative_does_not_stop_a_step_by_hand(device):
    model, optimizer = prepared(nn.Linear(8, 2), "float16")
    x = batch()[0].requires_grad_()
    torch.autograd.grad(model(x).sum(), x)
    (model.weight.grad,) = optimizer.grad(model(x).mean(), [model.weight])
    optimizer.step()
    assert optimizer.last_step.applied


def test_a_schedulers_state_is_the_stock_one():
    def made():
        optimizer = optim.SGD(model.parameters())
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
        return optimizer, lr_scheduler.SequentialLR(optimizer, parts, [1])

    model = network()
    (stock, theirs), (_, optimizer, ours) = made(), hw.prepare(model, *made())
    for each, scheduler in [(stock, theirs), (optimizer, ours)] * 3:
        step(model, each)
        scheduler.step()
    assert pickle.dumps(ours.state_dict()) == pickle.dumps(theirs.state_dict())
