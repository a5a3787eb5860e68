"""A bad step changes nothing, and says why."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from toys import Weight, assert_same, batch, network, prepared, snapshot, step

import halfwise as hw
from halfwise.training import LossScale


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
@pytest.mark.parametrize("fault", ["input", "gradient"])
def test_weights_state_and_statistics_are_untouched(fault, kind, policy, device):
    model, optimizer = prepared(network(), policy, kind)
    step(model, optimizer)
    before = snapshot(model, optimizer)
    x, y = batch(1)
    optimizer.zero_grad()
    output = model(x * torch.inf if fault == "input" else x)
    if fault == "gradient":
        output.register_hook(lambda grad: grad * torch.inf)
    optimizer.backward(F.mse_loss(output, y))
    optimizer.step()
    assert not optimizer.last_step.applied
    assert_same(snapshot(model, optimizer), before)
    step(model, optimizer)
    assert optimizer.last_step.applied
    assert model[1].num_batches_tracked == 2


def test_validating_with_gradients_on_leaves_the_next_batch_protected(policy, device):
    model, optimizer = prepared(network(), policy)
    step(model, optimizer)
    before = snapshot(model, optimizer)
    model.eval()(batch()[0])
    step(model.train(), optimizer, gain=torch.inf)
    assert_same(snapshot(model, optimizer), before)


@pytest.mark.parametrize("part", [slice(None), 1], ids=["model", "layer"])
def test_a_bad_step_keeps_statistics_loaded_after_a_trial_forward(part, device):
    trained = network()
    trained(batch(1)[0] + 5)
    model, optimizer = prepared(network(), "float16")
    model(batch()[0])
    model[part].load_state_dict(trained[part].state_dict())
    step(model, optimizer, gain=torch.inf)
    assert_same(model[1].state_dict(), trained[1].state_dict())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("overflows", [False, True])
def test_a_pass_without_gradients_counts_unless_it_overflows(overflows, context, device):
    model, optimizer = prepared(network(), "float16")
    step(model, optimizer)
    before = model[1].running_var.clone()
    with context():
        model(batch(1)[0] * (1e6 if overflows else 2))
    expected = before if overflows else model[1].running_var.clone()
    step(model, optimizer, gain=torch.inf)
    assert_same(model[1].running_var, expected)
    assert model[1].running_mean.isfinite().all()


def test_a_skipped_generator_step_does_not_ruin_the_critic(device):
    generator, for_generator = prepared(nn.Linear(8, 8), "float16")
    critic, for_critic = prepared(network(), "float16")
    step(critic, for_critic)
    for_generator.backward(critic(generator(batch()[0] * 1e6)).mean())
    for_generator.step()
    step(critic, for_critic)
    assert (for_generator.last_step.applied, for_critic.last_step.applied) == (False, True)
    assert all(buffer.isfinite().all() for buffer in critic.buffers())


def test_a_batch_that_the_loop_drops_does_not_ruin_statistics(device):
    model, optimizer = prepared(network(), "float16")
    assert not model(batch()[0] * 1e6).isfinite().all()
    step(model, optimizer)
    step(model, optimizer)
    assert all(buffer.isfinite().all() for buffer in model.buffers())
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize("is_first", [False, True])
def test_one_optimizer_for_two_models(is_first, policy, device):
    encoder, decoder = nn.Linear(8, 8), network()
    optimizer = optim.AdamW([*encoder.parameters(), *decoder.parameters()])
    if is_first:
        hw.prepare(decoder, policy=policy)
    _, optimizer = hw.prepare(encoder, optimizer, policy=policy)
    if not is_first:
        hw.prepare(decoder, policy=policy)
    both = nn.Sequential(encoder, decoder)
    step(both, optimizer)
    before = snapshot(both, optimizer)
    step(both, optimizer, gain=torch.inf)
    assert_same(snapshot(both, optimizer), before)
    assert "3.bias" in optimizer.last_step.reason


def test_an_overflow_names_its_parameter_and_halves_the_scale(device):
    model = nn.ModuleDict({"calm": nn.Linear(2, 1), "wild": nn.Linear(2, 1, bias=False)})
    model, optimizer = prepared(model, "float16")
    steps = []
    for _ in range(4):
        optimizer.zero_grad()
        optimizer.backward(model.calm(torch.ones(2)) + model.wild(torch.full((2,), 6.0)))
        optimizer.step()
        steps.append(optimizer.last_step)
    assert [(s.applied, s.scale) for s in steps] == [
        (False, 32768),
        (False, 16384),
        (True, 8192),
        (True, 8192),
    ]
    assert steps[0].reason == "the gradient of wild.weight overflowed at loss scale 32768"
    assert steps[-1].reason is None
    assert steps[-1].grad_norm == pytest.approx((3 + 72) ** 0.5)


def test_the_scale_grows_to_its_ceiling(device):
    scale = LossScale(initial=2, ceiling=8, growth_interval=2)
    model, optimizer = prepared(network(), "float16", loss_scale=scale)
    scales = []
    for _ in range(8):
        step(model, optimizer)
        scales.append(optimizer.last_step.scale)
    assert scales == [2, 2, 4, 4, 8, 8, 8, 8]


@pytest.mark.parametrize(
    ("gain", "diagnosis"),
    [(torch.nan, "The loss scale is not the cause"), (1e20, "can go no lower")],
)
def test_endless_skipping_warns_then_raises(gain, diagnosis, device):
    model, optimizer = prepared(network(), "float16")
    step(model, optimizer)
    before = snapshot(model, optimizer)

    def train():
        for _ in range(170):
            step(model, optimizer, gain=gain)

    with (
        pytest.warns(hw.PrecisionWarning, match=diagnosis),
        pytest.raises(hw.PrecisionError, match=diagnosis),
    ):
        train()
    assert_same(snapshot(model, optimizer), before)
    step(model, optimizer)
    assert optimizer.last_step.applied
    assert optimizer.last_step.scale >= LossScale().floor


def test_a_fixed_scale_that_is_too_high_is_named():
    model, optimizer = prepared(network(), "float16", loss_scale=1e9)
    for _ in range(9):
        step(model, optimizer)
    with pytest.warns(hw.PrecisionWarning, match="fixed loss scale is too high"):
        step(model, optimizer)


SCHEDULES = {
    "step": lambda o: optim.lr_scheduler.StepLR(o, 1, 0.5),
    "cycle": lambda o: optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "sequence": lambda o: optim.lr_scheduler.SequentialLR(
        o, [optim.lr_scheduler.LinearLR(o), optim.lr_scheduler.ExponentialLR(o, 0.9)], [2]
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_the_schedule_counts_only_applied_steps(schedule, device):
    def run(gains, policy):
        model = network()
        optimizer = optim.AdamW(model.parameters(), lr=0.1)
        parts = model, optimizer, schedule(optimizer)
        model, optimizer, scheduler = hw.prepare(*parts, policy=policy) if policy else parts
        for gain in gains:
            step(model, optimizer, gain=gain)
            scheduler.step()
        return scheduler.last_epoch, scheduler.get_last_lr(), optimizer.param_groups[0]["lr"]

    assert run([1e9, 1e9, torch.nan, 1], "float16") == run([1], None)


def test_clipping_by_value_does_not_hide_an_overflow(device):
    model, optimizer = prepared(nn.Linear(2, 1), hw.Policy("float16", outputs="half"))
    optimizer.backward(model(torch.full((2,), 100.0)))
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    optimizer.step()
    assert not optimizer.last_step.applied


@pytest.mark.parametrize("weights", ["float32", "master"])
def test_a_closure_repeats_the_batch_at_a_lower_scale(weights, device):
    def run(loss_scale):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), network())
        policy = hw.Policy("float16", weights=weights)
        model, optimizer = prepared(model, policy, loss_scale=loss_scale)
        x, y = batch()
        losses = []

        def closure():
            optimizer.zero_grad()
            losses.append(100 * F.mse_loss(model(x), y))
            optimizer.backward(losses[-1])
            return losses[-1]

        assert optimizer.step(closure) is losses[-1]
        assert optimizer.last_step.applied
        return len(losses), optimizer.last_step.scale, snapshot(model, optimizer)

    tries, scale, result = run("auto")
    assert tries > 1
    assert scale == 2 ** (16 - tries)
    assert_same(result, run(scale)[2])


def test_optimizers_that_share_a_backward_skip_together(device):
    model = nn.ModuleList([Weight(), Weight()])
    first, second = (optim.SGD(part.parameters(), lr=0.1) for part in model)
    model, first, second = hw.prepare(model, first, second, policy="float16")
    first.backward(model[0](1.0) + model[1](1e35))
    first.step()
    second.step()
    assert not first.last_step.applied
    assert "1.weight" in first.last_step.reason
    assert [part.weight.item() for part in model] == [1, 1]


def test_an_optimizer_without_gradients_does_nothing(policy, device):
    model = nn.ModuleList([Weight(), Weight()])
    first, second = (optim.AdamW(part.parameters(), lr=0.1) for part in model)
    model, first, second = hw.prepare(model, first, second, policy=policy)
    first.backward(model[0](1.0))
    second.step()
    first.step()
    assert (first.last_step.applied, second.last_step.applied) == (True, False)
    assert model[0].weight < 1
    assert model[1].weight == 1
    assert not second.state


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
def test_a_step_never_reads_a_value_from_the_device(kind, policy):
    # A meta tensor has no values, so any such read raises.
    with torch.device("meta"):
        model, x = network(), torch.empty(4, 8)
    model, optimizer = prepared(model, policy, kind, max_grad_norm=1.0)
    optimizer.param_groups[0]["lr"] = torch.empty(1, device="meta")
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.backward(model(x).sum())
        optimizer.step()
    assert model[0].weight.grad.is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_never_waits_for_the_gpu(policy):
    model = nn.Sequential(nn.Embedding(9, 8), network()).cuda()
    model, optimizer = prepared(model, policy, max_grad_norm=1.0)
    ids = torch.arange(8, device="cuda")
    try:
        for mode in "default", "error", "error":
            torch.cuda.set_sync_debug_mode(mode)
            optimizer.zero_grad()
            with hw.autocast(policy):
                loss = F.cross_entropy(model(ids), ids % 2)
            optimizer.backward(loss)
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.last_step.grad_norm > 0


@pytest.mark.parametrize("has_grad", [True, False])
def test_a_bad_first_batch_leaves_a_lazy_norm_as_new(has_grad, policy, device):
    model = nn.Sequential(nn.Linear(8, 2), nn.LazyBatchNorm1d())
    model, optimizer = prepared(model, policy)
    with torch.set_grad_enabled(has_grad):
        output = model(batch()[0] * torch.inf)
    if has_grad:
        optimizer.backward(output.sum())
        optimizer.step()
        assert_same(model[1].state_dict(), nn.BatchNorm1d(2).state_dict())
    step(model, optimizer)
    assert model[1].running_mean.isfinite().all()
    assert model[1].running_var.isfinite().all()
    assert not model[1]._forward_pre_hooks
