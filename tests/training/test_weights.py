"""How weights are stored, edited, copied and exported."""

import copy
import io
import itertools
import multiprocessing
import pickle

import pytest
import torch
from rounding import roundings
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from toys import Weight, assert_same, batch, network, prepared, snapshot, step

import halfwise as hw
from halfwise.runtime import _copies
from halfwise.training import float32_state_dict


def descend(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.backward(model(1.0))
        optimizer.step()


def test_small_updates_add_up(policy, device):
    model, optimizer = prepared(Weight(1000), policy.replace(modules={"": "half"}), lr=1e-4)
    descend(model, optimizer, 200)
    assert float32_state_dict(model)["weight"].mean().item() == pytest.approx(0.9798, abs=1e-3)
    assert model.weight.float().mean().item() == pytest.approx(0.98, abs=2e-3)


def test_a_float16_model_trains(policy, device):
    model, optimizer = prepared(network().half(), policy, optim.Adam)
    losses = [step(model, optimizer) for _ in range(30)]
    assert losses[-1] < losses[0] / 4


class LlamaRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("inv_freq", 1e4 ** -torch.linspace(0, 1, 32), persistent=False)


def test_norms_and_buffers_stay_float32(policy):
    norms = [nn.LayerNorm(4), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.RMSNorm(4), LlamaRMSNorm()]
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), *norms)
    hw.prepare(model, policy=policy.replace(modules={"1": "float32"}))
    assert model[0].weight.dtype == (
        policy.dtype if policy.weights == "stochastic" else torch.float32
    )
    assert {weight.dtype for weight in model[1:].parameters()} == {torch.float32}
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32, torch.int64}
    assert torch.equal(model[-1].inv_freq, LlamaRMSNorm().inv_freq)


def test_tied_and_frozen_weights(policy, device):
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8, bias=False))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    twin = copy.deepcopy(model)
    model, optimizer = prepared(model, policy, optim.SGD, lr=1.0)
    frozen = model[1].weight.clone()
    optimizer.backward(model(torch.arange(8)).square().mean())
    optimizer.step()
    twin(torch.arange(8)).square().mean().backward()
    assert model[2].weight is model[0].weight
    assert torch.equal(model[1].weight, frozen)
    expected = twin[0].weight - twin[0].weight.grad
    torch.testing.assert_close(model[0].weight.float(), expected, rtol=0.02, atol=0.02)
    model[1].requires_grad_(True)
    optimizer.backward(model(torch.arange(8)).square().mean())
    optimizer.step()
    assert not torch.equal(model[1].weight, frozen)


EDITS = {
    "in place": lambda model: nn.init.constant_(model.weight, 0.5),
    "data": lambda model: model.weight.data.clamp_(max=0.5),
    "new data": lambda model: setattr(model.weight, "data", torch.full_like(model.weight, 0.5)),
    "load": lambda model: model.load_state_dict({"weight": torch.full(model.weight.shape, 0.5)}),
}


@pytest.mark.parametrize("kind", [optim.SGD, optim.ASGD])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits_between_steps_stick(edit, kind, policy, device):
    model, optimizer = prepared(Weight(1000), policy.replace(modules={"": "half"}), kind, lr=0.125)
    descend(model, optimizer)
    edit(model)
    descend(model, optimizer)
    torch.testing.assert_close(model.weight.float(), torch.full((1000,), 0.375), rtol=0, atol=3e-3)


@pytest.mark.parametrize("weights", ["float32", "master"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_parameters_and_gradients_are_float32_in_both_modes(kind, weights, half, device):
    runs = [
        prepared(copy.deepcopy(start), hw.Policy(half, weights=w), kind)
        for start in [network()]
        for w in (weights, "float32")
    ]
    for run, seed in itertools.product(runs, range(4)):
        step(*run, seed)
    (model, optimizer), (default, _) = runs
    assert {t.dtype for w in model.parameters() for t in (w, w.grad)} == {torch.float32}
    assert all(a is b for a, b in zip(optimizer.state, model.parameters(), strict=True))
    assert_same(model.state_dict(), default.state_dict())


def test_a_moving_average_follows_as_in_float32(half, device):
    def moved(policy):
        torch.manual_seed(0)
        model, optimizer = prepared(nn.Linear(8, 2), policy, lr=1e-4)
        start = model.weight.detach().double()
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
        for _ in range(30):
            step(model, optimizer)
            average.update_parameters(model)
        return average.module.weight - start

    ours, exact = moved(hw.Policy(half, weights="master")), moved("float32")
    assert (ours - exact).norm() < 0.02 * exact.norm()


class Odd(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.poles = nn.Parameter(torch.randn(4, 4))


def test_stochastic_weights_are_the_trained_matrices_of_known_layers():
    parts = {
        "linear": nn.Linear(4, 4),
        "conv": nn.ConvTranspose2d(2, 2, 1),
        "table": nn.Embedding(4, 4),
        "lstm": nn.LSTM(2, 2),
        "attention": nn.MultiheadAttention(4, 1),
        "odd": Odd(),
        "named": Odd(),
        "frozen": nn.Linear(4, 4).requires_grad_(False),
        "ruled": nn.Conv1d(2, 2, 1),
        "tied": nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4)),
        "shared": nn.Linear(4, 4).share_memory(),
    }
    parts["tied"][1].weight.data = parts["tied"][0].weight.data.t()
    policy = hw.Policy(weights="stochastic", ops={"conv1d": "float32"}, modules={"named": "half"})
    model = hw.prepare(nn.ModuleDict(parts), policy=policy)
    narrow = {name for name, weight in model.named_parameters() if weight.dtype != torch.float32}
    assert narrow == {
        *("linear.weight", "conv.weight", "table.weight", "lstm.weight_ih_l0", "lstm.weight_hh_l0"),
        *("attention.in_proj_weight", "attention.out_proj.weight", "odd.weight"),
        *("named.weight", "named.bias", "named.poles"),
    }


class Packed(nn.Parameter):
    pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_frozen_and_packed_weights_keep_their_types(dtype, policy):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Module()).to(dtype)
    model[:2].requires_grad_(False)
    model[2].weight = Packed(model[2].weight.data)
    model[3].register_buffer("codes", torch.zeros(4, 4, dtype=torch.int32))
    model[3].register_buffer("scales", torch.ones(4, dtype=dtype))
    kept = [*model[:2].parameters(), model[2].weight, model[3].scales]
    hw.prepare(model, policy=policy)
    assert {tensor.dtype for tensor in kept} == {dtype}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_tie_by_storage_holds(dtype, policy, device):
    model = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8), nn.Linear(8, 2)).to(dtype)
    model[1].weight.data = model[0].weight.data.t()
    model, optimizer = prepared(model, policy, loss_scale=None)
    before = model[0].weight.clone()
    for seed in range(3):
        step(model, optimizer, seed)
    assert torch.equal(model[0].weight, model[1].weight.t())
    assert not torch.equal(model[0].weight, before)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam, optim.RMSprop])
@pytest.mark.parametrize("other", ["bfloat16", "float32"])
def test_leaving_stochastic_weights_widens_them_and_their_state(other, kind, device):
    model, optimizer = prepared(network(), hw.Policy(weights="stochastic"), kind)
    step(model, optimizer)
    model, optimizer = hw.prepare(model, optimizer, policy=other)
    step(model, optimizer)
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    assert {tensor.dtype for tensor in (*model.parameters(), *state)} == {torch.float32}


def test_a_half_weight_that_is_added_later_keeps_small_updates(policy, device):
    model, optimizer = prepared(nn.ModuleList([Weight()]), policy, lr=1e-4)
    model.append(Weight(1000).to(policy.dtype))
    optimizer.add_param_group({"params": model[1].parameters()})
    descend(model[1], optimizer, 200)
    assert model[1].weight.float().mean().item() == pytest.approx(0.9798, abs=1e-3)


def test_weights_that_the_prepared_optimizer_leaves_out_stay_float32(device):
    model = network()
    hw.prepare(model, optim.SGD(model[0].parameters()), policy=hw.Policy(weights="stochastic"))
    assert (model[0].weight.dtype, model[3].weight.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_stochastic_weights_with_no_prepared_optimizer_get_no_gradient(duplicate, device):
    model = duplicate(hw.prepare(network(), policy=hw.Policy(weights="stochastic")))
    with pytest.raises(hw.PrecisionError, match=r"test_weights.py:\d+ would give 0.weight"):
        model(batch()[0]).sum().backward()
    assert model[0].weight.grad is None


def hogwild_worker(model, policy):
    torch.set_num_threads(1)
    model, optimizer = prepared(model, policy, optim.SGD, lr=0.1)
    for _ in range(30):
        step(model, optimizer)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_trains_a_model_in_shared_memory(policy):
    model, (x, y) = nn.Linear(8, 2).share_memory(), batch()
    hw.prepare(model, policy=policy)
    before = (model(x) - y).norm()
    worker = multiprocessing.get_context("fork").Process(
        target=hogwild_worker, args=(model, policy)
    )
    worker.start()
    worker.join(60)
    assert (model(x) - y).norm() < before / 4


def test_half_weights_in_shared_memory_are_refused():
    with pytest.raises(hw.PrecisionError, match=r"model.float\(\) before share_memory"):
        hw.prepare(nn.Linear(2, 2).bfloat16().share_memory())


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), saved_and_loaded]


@pytest.mark.parametrize("duplicate", COPIES, ids=["deepcopy", "pickle", "save"])
def test_a_copy_has_the_policy_and_a_life_of_its_own(duplicate, policy, device):
    model, optimizer = prepared(network(), policy)
    step(model, optimizer)
    twin, (x, _) = duplicate(model), batch()
    assert_same(twin(x), model(x))
    assert_same(float32_state_dict(twin), float32_state_dict(model))
    before = twin(x)
    step(model, optimizer)
    assert_same(twin(x), before)


@pytest.mark.parametrize("duplicate", COPIES, ids=["deepcopy", "pickle", "save"])
def test_a_copy_of_model_and_optimizer_trains_alike(duplicate, policy, device):
    run = prepared(network(), policy)
    step(*run)
    twin = duplicate(run)
    for pair in run, twin:
        for gain in 1, torch.nan, 1:
            step(*pair, gain=gain)
    assert_same(snapshot(*twin), snapshot(*run))


def test_a_lazy_module_trains(policy, device):
    model = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.Linear(16, 2))
    model, optimizer = prepared(model, policy)
    losses = [step(model, optimizer) for _ in range(30)]
    assert losses[-1] < losses[0] / 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_can_move_after_prepare(policy):
    model, optimizer = prepared(nn.Linear(512, 512), policy)
    before = float32_state_dict(model)
    model.cuda()
    torch.testing.assert_close(
        float32_state_dict(model), before, rtol=0, atol=0, check_device=False
    )
    optimizer.backward(model(torch.ones(512, device="cuda")).mean())
    optimizer.step()
    assert optimizer.last_step.applied


def test_half_weights_let_go_of_a_mapped_checkpoint(tmp_path):
    torch.save(network().state_dict(), tmp_path / "weights.pt")
    state, model = torch.load(tmp_path / "weights.pt", mmap=True), network()
    model.load_state_dict(state, assign=True)
    mapped = {tensor.data_ptr() for tensor in state.values()}
    hw.prepare(model, policy=hw.Policy(weights="stochastic"))
    assert mapped.isdisjoint(tensor.data_ptr() for tensor in model.state_dict().values())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_part_keeps_its_weights(policy):
    class Part(nn.Linear):  # A new class, since TorchScript keeps the first half type it meets.
        pass

    model = nn.Sequential(torch.jit.script(Part(8, 2)), nn.Linear(2, 2))
    model, optimizer = prepared(model, policy, loss_scale=None)
    step(model, optimizer)
    assert optimizer.last_step.applied
    assert {weight.dtype for weight in model[0].parameters()} == {torch.float32}


@pytest.mark.parametrize("weights", ["float32", "master"])
@pytest.mark.parametrize("when", ["before", "loaded", "block", "compiled", "unread"])
def test_a_weight_beyond_float16_gives_the_right_result(when, weights, monkeypatch):
    policy, x = hw.Policy("float16", weights=weights), torch.full((1, 2), 1e-3)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    large = copy.deepcopy(model)
    large[0].weight.data[0] = 1e5
    exact = copy.deepcopy(large).double()(x.double())
    if when == "unread":  # As on a GPU, where no cast is looked at.
        monkeypatch.setattr(_copies, "_fits", lambda _: True)
    if when == "block":
        model = hw.autocast(policy)(large)
    elif when in ("loaded", "unread"):
        hw.prepare(model, policy=policy)(x)
        model.load_state_dict(large.state_dict())
    else:
        model = hw.prepare(large, policy=policy)
        model = torch.compile(model, backend="eager") if when == "compiled" else model
    with torch.no_grad():
        assert roundings(model(x), exact, torch.float16) < 3


def test_a_weight_that_outgrows_float16_trains_on(monkeypatch):
    monkeypatch.setattr(_copies, "_fits", lambda _: True)
    model, optimizer = prepared(nn.Linear(2, 1), "float16", optim.SGD, lr=1e8, loss_scale=None)
    applied = []
    for _ in range(4):
        optimizer.zero_grad()
        optimizer.backward(model(torch.full((2,), 1e-3)) - model.bias)
        optimizer.step()
        applied.append(optimizer.last_step.applied)
    assert applied == [True, False, True, True]
    assert model.weight[0, 0].item() == pytest.approx(-3e5, rel=1e-3)
