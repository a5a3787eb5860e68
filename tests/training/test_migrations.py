"""What release 0.1.0 stored opens with every digit, and what is stored now names stable paths."""

import copy
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import set_state_dict
from toys import assert_same, snapshot, step

import halfwise as hw
from halfwise.training import LossScale, PreparedScheduler, float32_state_dict

FOLDER = Path(__file__).parents[1] / "fixtures" / "0.1.0"
FROZEN = ("3.weight", "3.bias")


def stored(policy, what):
    name = f"{str(policy.dtype).removeprefix('torch.')}-{policy.weights}.{what}.pt"
    return torch.load(FOLDER / name, weights_only=what in ("states", "distributed"))


def fresh(policy, order=1):
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4), nn.Linear(4, 2)
    model = nn.Sequential(*layers)
    model[3].requires_grad_(False)
    nn.utils.spectral_norm(model[4])
    optimizer = optim.AdamW(list(model.named_parameters())[::order])
    scale = LossScale(growth_interval=2) if policy.dtype == torch.float16 else None
    return hw.prepare(model, optimizer, policy=policy, loss_scale=scale)


def assert_trains_on(model, optimizer, policy):
    before = model[0].weight.clone()
    step(model, optimizer)
    assert optimizer.last_step.applied
    assert optimizer.last_step.scale == (512 if policy.dtype == torch.float16 else 1)
    assert optimizer.state[model[0].weight]["step"] == 4
    assert not torch.equal(model[0].weight, before)


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "model last"])
@pytest.mark.parametrize("weights", [None, "float32"])
def test_states_load_in_any_order(weights, order, policy):
    states = stored(policy, "states")
    model, optimizer = fresh(policy.replace(weights=weights or policy.weights))
    for part, name in [(model, "model"), (optimizer, "optimizer")][::order]:
        part.load_state_dict(states[name])
    assert_same(float32_state_dict(model), states["exact"])
    copy.deepcopy(model).load_state_dict(states["model"])
    assert_trains_on(model, optimizer, policy)
    assert not model[0]._load_state_dict_post_hooks


def test_other_weights_that_are_loaded_afterwards_stay():
    policy = hw.Policy(weights="master")
    (model, optimizer), (other, _) = fresh(policy), fresh(policy)
    optimizer.load_state_dict(stored(policy, "states")["optimizer"])
    model.load_state_dict(other.state_dict())
    assert_same(model.state_dict(), other.state_dict())


def test_masters_follow_a_hook_that_reorders_the_state():
    def by_name(optimizer, state):
        (group,), names = state["param_groups"], optimizer.param_groups[0]["param_names"]
        keys = [group["params"][group["param_names"].index(name)] for name in names]
        return {**state, "param_groups": [{**group, "params": keys, "param_names": names}]}

    policy = hw.Policy(weights="master")
    states, (model, optimizer) = stored(policy, "states"), fresh(policy, order=-1)
    optimizer.register_load_state_dict_pre_hook(by_name)
    model.load_state_dict(states["model"])
    optimizer.load_state_dict(states["optimizer"])
    assert_same(model.state_dict(), states["exact"])


def test_a_distributed_checkpoint_loads_as_one_file():
    policy = hw.Policy("float16", weights="master")
    states, (model, optimizer) = stored(policy, "distributed"), fresh(policy)
    set_state_dict(
        model, optimizer, model_state_dict=states["model"], optim_state_dict=states["optimizer"]
    )
    ours, exact = model.state_dict(), stored(policy, "states")["exact"]
    for name in exact.keys() - FROZEN:  # It never held the masters of frozen weights.
        assert_same(ours[name], exact[name])
    assert_trains_on(model, optimizer, policy)


def test_masters_that_a_stock_optimizer_carried_along_roll_nothing_back():
    policy = hw.Policy("float16", weights="master")
    state, (model, optimizer) = stored(policy, "states")["optimizer"], fresh(policy)
    for position, master in state.pop("halfwise")["masters"].items():
        state["state"].setdefault(position, {})["halfwise_master"] = master
    before = copy.deepcopy(model.state_dict())
    optimizer.load_state_dict(state)
    assert_same(model.state_dict(), before)
    assert not any("halfwise_master" in entry for entry in optimizer.state.values())


def test_a_pickle_loads_and_trains_on(policy):
    model, optimizer, scheduler, own = stored(policy, "objects")
    assert own == policy.replace(modules={"2": "float32"})
    assert_same(float32_state_dict(model), stored(policy, "states")["exact"])
    assert (model[0].weight.dtype == torch.float32) == (policy.weights != "stochastic")
    assert type(scheduler) is optim.lr_scheduler.ExponentialLR
    assert isinstance(scheduler, PreparedScheduler)
    before = snapshot(model, optimizer)
    step(model, optimizer, gain=torch.nan)
    scheduler.step()
    assert_same(snapshot(model, optimizer), before)
    assert_trains_on(model, optimizer, policy)
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 1e-3 / 16
    assert names_in(model, optimizer, scheduler) <= STABLE
    assert b"halfwise" not in pickle.dumps(hw.unprepare(model))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it holds classes of PyTorch 2.13's DDP")
def test_a_pickled_ddp_wrapper_loads():
    policy = hw.Policy("float16", weights="master")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp, optimizer = stored(policy, "ddp")
        assert_same(ddp.module.state_dict(), stored(policy, "states")["exact"])
        step(ddp.train(), optimizer)
        assert optimizer.last_step.applied
        del ddp, optimizer  # Dropping DDP after its group can deadlock with gloo's threads.
    finally:
        dist.destroy_process_group()


STABLE = {"halfwise", "halfwise.pickled", "halfwise.policy", "halfwise.training"}


def names_in(*objects):
    pickle.loads(pickled := pickle.dumps(objects, 2))
    names = [name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"]
    return {name.split()[0] for name in names if name.startswith("halfwise")}


def test_pickles_name_stable_paths(policy):
    model, optimizer = fresh(
        policy.replace(ops={"gelu": hw.policy.When("approximate", ["tanh"], "half")})
    )
    _, scheduler = hw.prepare(
        model, optim.lr_scheduler.StepLR(optimizer, 1), policy=model.forward.rules.policy
    )
    step(model, optimizer)
    optimizer.backward(model(torch.randn(4, 8)).mean())
    assert names_in(model, optimizer, scheduler, hw.autocast(policy)) == STABLE


def test_parameters_alone_load_with_weights_only(policy):
    model, optimizer = fresh(policy)
    step(model, optimizer)
    torch.save(dict(model.named_parameters()), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_same(loaded, dict(model.named_parameters()))
