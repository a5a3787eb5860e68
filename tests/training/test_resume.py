"""Saving and loading a run."""

import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from toys import Weight, assert_same, network, prepared, snapshot, step

import halfwise as hw
from halfwise.training import LossScale, float32_state_dict

SAMPLE = Path(__file__).parents[1] / "fixtures" / "optimizer-v1.pt"


def start(policy, kind, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 8), network())
    optimizer = kind(model.parameters(), lr=1e-3)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    scale = LossScale(initial=64, growth_interval=2) if policy.dtype == torch.float16 else None
    return hw.prepare(model, optimizer, scheduler, policy=policy, loss_scale=scale)


def train(run, seeds):
    model, optimizer, scheduler = run
    for seed in seeds:
        step(model, optimizer, seed, gain=torch.nan if seed == 1 else 1)
        scheduler.step()


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "model last"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam])
def test_resume_is_bit_exact(kind, order, policy, device):
    run, file = start(policy, kind, seed=0), io.BytesIO()
    train(run, range(4))
    torch.save([part.state_dict() for part in run], file)
    train(run, range(4, 8))

    resumed = start(policy, kind, seed=1)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")
    for part, state in list(zip(resumed, states, strict=True))[::order]:
        part.load_state_dict(state)
    train(resumed, range(4, 8))
    assert_same(snapshot(*resumed[:2]), snapshot(*run[:2]))
    assert resumed[1].last_step == run[1].last_step


def test_format_1_opens():
    # Saved after one Adam step of 0.001 up from 1.0, which float16 cannot hold exactly.
    model, optimizer = prepared(Weight(2), hw.Policy("float16", weights="master"), optim.Adam)
    optimizer.load_state_dict(torch.load(SAMPLE, weights_only=True))
    assert float32_state_dict(model)["weight"].tolist() == pytest.approx([1.001] * 2, abs=2e-7)
    optimizer.backward(model(-1.0))
    optimizer.step()
    assert optimizer.last_step.scale == 1024
    assert float32_state_dict(model)["weight"].tolist() == pytest.approx([1.002] * 2, abs=2e-7)


def test_a_stock_state_loads_without_rounding(half):
    model = network()
    stock = optim.AdamW(model.parameters())
    step(model, stock)
    model, optimizer = prepared(network(), hw.Policy(half, weights="master"))
    optimizer.load_state_dict(stock.state_dict())
    assert_same(optimizer.state_dict()["state"], stock.state_dict()["state"])


def test_a_stock_optimizer_loads_our_state(policy):
    model, optimizer = prepared(network(), policy)
    step(model, optimizer)
    plain = network()
    plain.load_state_dict(float32_state_dict(model))
    stock = optim.AdamW(plain.parameters())
    stock.load_state_dict(optimizer.state_dict())
    step(plain, stock)
    assert stock.state[plain[0].weight]["step"] == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "Upgrade halfwise"),
        ({"masters": {0: torch.ones(3)}}, r"has shape \(3,\), but in this optimizer it is \(2,\)"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, cause):
    model, optimizer = prepared(Weight(2), hw.Policy("float16", weights="master"), optim.Adam)
    state = torch.load(SAMPLE, weights_only=True)
    state["halfwise"].update(change)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(state)
    assert not optimizer.state
    assert model.weight.tolist() == [1, 1]


def test_the_optimizer_that_was_given_saves_and_loads_the_scale_too(policy):
    run, resumed = start(policy, optim.AdamW, seed=0), start(policy, optim.AdamW, seed=1)
    train(run, range(4))
    resumed[1]._optimizer.load_state_dict(run[1]._optimizer.state_dict())
    assert resumed[1].state_dict()["halfwise"] == run[1].state_dict()["halfwise"]
    assert resumed[1].state_dict()["halfwise"]["steps"] == 3


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
def test_a_distributed_checkpoint_needs_no_process_group(kind, is_flat, policy, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    run, resumed = start(policy, kind, seed=0), start(policy, kind, seed=1)
    train(run, range(4))
    run[1].zero_grad()
    saved, state = (
        dict(zip("mo", get_state_dict(*r[:2], options=options), strict=True))
        for r in (run, resumed)
    )
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(
        *resumed[:2], model_state_dict=state["m"], optim_state_dict=state["o"], options=options
    )
    resumed[2].load_state_dict(run[2].state_dict())
    for each in run, resumed:
        train(each, range(4, 8))
    assert_same(resumed[0].state_dict(), run[0].state_dict())
    assert resumed[1].state_dict()["halfwise"] == run[1].state_dict()["halfwise"]
