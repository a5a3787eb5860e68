"""How weights are stored, edited, copied and exported."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn, optim
from toys import Weight, assert_same, batch, network, prepared, snapshot, step

import halfwise as hw
from halfwise.training import float32_state_dict

# The larger size gets the compact form of master.
SIZES = pytest.mark.parametrize("size", [1000, 1 << 18])


def descend(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.backward(model(1.0))
        optimizer.step()


@SIZES
def test_small_updates_add_up(size, policy, device):
    model, optimizer = prepared(Weight(size), policy, lr=1e-4)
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
    assert model[0].weight.dtype == (torch.float32 if policy.weights == "float32" else policy.dtype)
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


@SIZES
@pytest.mark.parametrize("kind", [optim.SGD, optim.ASGD])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits_between_steps_stick(edit, kind, size, policy, device):
    model, optimizer = prepared(Weight(size), policy, kind, lr=0.125)
    descend(model, optimizer)
    edit(model)
    descend(model, optimizer)
    torch.testing.assert_close(model.weight.float(), torch.full((size,), 0.375), rtol=0, atol=3e-3)


@SIZES
def test_masters_are_exact(size, half, device):
    model = Weight(size)
    nn.init.normal_(model.weight)
    original = copy.deepcopy(model.state_dict())
    hw.prepare(model, policy=hw.Policy(half, weights="master"))
    assert model.weight.dtype == half
    assert_same(float32_state_dict(model), original)
    model.load_state_dict(model.state_dict())
    assert_same(float32_state_dict(model), original)
    other = {"weight": torch.randn(size)}
    model.load_state_dict(other)
    assert_same(float32_state_dict(model), other)
    hw.prepare(model, policy=half)
    assert_same(model.state_dict(), other)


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
    hw.prepare(model, policy=hw.Policy(weights="master"))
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


def test_a_weight_too_large_for_float16_stays_float32(device):
    model = nn.ModuleDict({"large": Weight(2), "infinite": Weight(2), "largest": Weight(2)})
    for part, value in zip(model.values(), [-1e5, -torch.inf, 65_504], strict=True):
        part.weight.data[0] = value
    with pytest.warns(hw.PrecisionWarning, match=r"^large.weight will stay float32.*65504"):
        hw.prepare(model, policy=hw.Policy("float16", weights="master"))
    assert model["large"](1.0) == -99_999
    assert model["infinite"].weight.dtype == model["largest"].weight.dtype == torch.float16


def test_loading_a_weight_too_large_for_float16_warns(device):
    model = hw.prepare(Weight(), policy=hw.Policy("float16", weights="master"))
    with pytest.warns(hw.PrecisionWarning, match="weight becomes infinite"):
        model.load_state_dict({"weight": torch.tensor([1e5])})
