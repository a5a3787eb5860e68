"""Prepared models under `fully_shard`, against one process that sees every rank's batch."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import from_all
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import halfwise as hw
from halfwise.training import LossScale, float32_state_dict


def net():
    # Shards are uneven, and the last layer leaves some empty.
    layers = nn.Linear(8, 17), nn.LayerNorm(17), nn.Tanh(), nn.Linear(17, 5), nn.Linear(5, 1)
    return nn.Sequential(*layers)


def shard(model, mesh=None, **types):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in model[0], model[3], model:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**types))
    return model


def batch(step, rank=None):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(seed))


def whole(tensors):
    return torch.cat([getattr(t, "full_tensor", t.clone)().detach().flatten() for t in tensors])


def assert_near(ours, theirs, tolerance):
    assert (ours - theirs).norm() <= tolerance * theirs.norm(), (ours - theirs).norm()


def matches_one_process(dtype, variant):
    ranks, model = dist.get_world_size(), net()
    twin, start = copy.deepcopy(model), whole(model.parameters())
    size = 1e-9 if dtype == torch.float16 else 1.0
    settings = {"policy": dtype, "max_grad_norm": 0.01, "loss_scale": 2.0**35 if size < 1 else None}
    kind, rate = (torch.optim.ASGD if variant == "stock" else torch.optim.SGD), 0.1 / size
    settings["max_grad_norm"] *= size
    if variant == "master":
        settings["policy"] = hw.Policy(dtype, weights="master")
    if variant == "prepared first":
        hw.prepare(model, policy=hw.Policy(dtype, weights="master"))
        settings["policy"] = hw.Policy(dtype, weights="master")
    names = "replicate", "shard"
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=names) if variant == "hybrid" else None
    types = {"param_dtype": dtype, "reduce_dtype": torch.float32} if variant == "half" else {}
    shard(model, mesh, **types)
    options = {"lambd": 0} if variant == "stock" else {"momentum": 0.5}
    if size < 1:
        rate *= 1e3  # Clipping adds 1e-6 to the norm.
    model, optimizer = hw.prepare(model, kind(model.parameters(), rate, **options), **settings)
    twin, twin_optimizer = hw.prepare(twin, kind(twin.parameters(), rate, **options), **settings)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
    for step in range(3):
        optimizer.zero_grad()
        twin_optimizer.zero_grad()
        for part in 2 * step, 2 * step + 1:
            model.set_requires_gradient_sync(step != 1 or part == 3)
            optimizer.backward(size * model(batch(part)).float().square().mean())
            for rank in range(ranks):
                twin_optimizer.backward(size * twin(batch(part, rank)).square().mean() / ranks)
        grads = [whole(weight.grad for weight in each.parameters()) for each in (model, twin)]
        assert_near(*grads, tolerance)
        optimizer.step()
        twin_optimizer.step()
        assert optimizer.last_step.grad_norm == pytest.approx(float(grads[0].norm()), 1e-5, 0)
        assert from_all(optimizer.last_step) == [optimizer.last_step] * ranks
    theirs = whole(float32_state_dict(twin).values())
    assert_near(whole(model.parameters()) - start, theirs - start, tolerance)


@pytest.mark.parametrize("variant", ["plain", "half", "master", "prepared first", "stock"])
def test_gradients_and_clipping_match_one_process(three, half, variant):
    three.run(matches_one_process, half, variant)


def test_float32_and_replicated_shards(two):
    two.run(matches_one_process, torch.float32, "plain")
    two.run(matches_one_process, torch.float16, "hybrid")


def build(**settings):
    model = shard(net())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    return hw.prepare(model, optimizer, policy="float16", max_grad_norm=1.0, **settings)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.backward(model(batch(step)).square().mean())
        optimizer.step()


def skips_and_retries():
    model, optimizer = build(loss_scale=LossScale(initial=1024))
    before, is_bad = whole(model.parameters()), dist.get_rank() == 1
    optimizer.backward(model(batch(0)).mean() + (math.inf if is_bad else 0))
    optimizer.step()
    assert optimizer.last_step.reason == "the loss is not finite"
    optimizer.zero_grad()
    optimizer.backward(model(batch(0)).mean())
    if is_bad:
        model[0].weight.grad.to_local()[0] = math.inf
    optimizer.step()
    assert ("0.weight" if is_bad else "another rank") in optimizer.last_step.reason
    assert torch.equal(before, whole(model.parameters()))

    def closure():
        optimizer.backward((1e4 if is_bad else 1) * model(batch(1)).square().mean())

    optimizer.zero_grad()
    optimizer.backward(1e3 * model(batch(2)).mean() / 1024)  # The retry must keep this.
    optimizer.step(closure)
    assert optimizer.last_step.applied
    assert optimizer.last_step.scale < 512
    assert from_all(optimizer.last_step) == [optimizer.last_step] * 2


def test_ranks_skip_and_retry_together(two):
    two.run(skips_and_retries)


def two_optimizers():
    model = shard(net())
    parts = [torch.optim.SGD(part.parameters()) for part in (model[:2], model[2:])]
    model, first, second = hw.prepare(model, *parts, policy="float16", loss_scale=8)
    for extra in 0, math.inf if dist.get_rank() else 0:
        model.zero_grad()
        first.backward(model(batch(0)).mean() + extra)
        first.step()
        second.step()
        assert first.last_step.applied == second.last_step.applied
    assert not second.last_step.applied


def test_two_optimizers_skip_together(two):
    two.run(two_optimizers)


def resume(folder):
    scale = LossScale(initial=64, growth_interval=2)
    run, fresh = build(loss_scale=scale), build(loss_scale=scale)
    train(*run, range(3))
    dcp.save(dict(zip("mo", get_state_dict(*run), strict=True)), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(*fresh), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*fresh, model_state_dict=state["m"], optim_state_dict=state["o"])
    for each in run, fresh:
        train(*each, range(3, 6))
    assert fresh[1].last_step == run[1].last_step
    assert run[1].last_step.scale == 256
    assert torch.equal(whole(fresh[0].parameters()), whole(run[0].parameters()))


def test_a_run_resumes_bit_for_bit(three, tmp_path):
    three.run(resume, tmp_path)


def resume_elsewhere(folder, saves):
    scale = LossScale(initial=64, growth_interval=2)
    model = shard(net())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    policy = hw.Policy("float16", weights="master")
    run = hw.prepare(model, optimizer, policy=policy, loss_scale=scale)
    train(*run, range(3 if saves else 0))
    state = dict(zip("mo", get_state_dict(*run), strict=True))
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=state["m"], optim_state_dict=state["o"])
    moments = [entry["exp_avg"] for entry in run[1].state.values()]
    return whole([*model.parameters(), *moments]).tolist(), run[1].state_dict()["halfwise"]


def test_a_run_resumes_on_another_number_of_ranks(two, three, tmp_path):
    saved = three.outcomes(resume_elsewhere, tmp_path, True)
    assert saved[0][0], saved[0][1]
    assert saved[0][1][1]["scale"] == 128
    assert two.outcomes(resume_elsewhere, tmp_path, False) == saved[:2]


def gathers_half(dtype):
    policy, seen = hw.Policy(dtype, weights="master", modules={"4": "float32"}), {}
    model = shard(net())
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters()), policy=policy)
    for name in "0134":
        model.get_submodule(name).register_forward_hook(
            lambda module, *_, name=name: seen.update({name: module.weight.dtype}), prepend=True
        )
    for backward in torch.Tensor.backward, optimizer.backward, torch.Tensor.backward:
        backward(model(batch(0)).mean())
    assert seen == {"0": dtype, "1": torch.float32, "3": dtype, "4": torch.float32}
    assert {w.grad.to_local().dtype for w in model.parameters()} == {torch.float32}


def test_master_weights_are_gathered_in_half_apart_from_norms(two, half):
    two.run(gathers_half, half)


def gathers_exactly():
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight, seen = model[0].weight, []
    model[2].weight.data[0, 0] = 1e5  # Only one rank holds it.
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    for module in model:
        module.register_forward_hook(lambda module, *_: seen.append(module.weight.dtype))
    hw.prepare(model, policy=hw.Policy("float16", weights="master"))(torch.arange(4))
    assert seen == [torch.float32] * 3 + [torch.float16]


def test_tables_and_weights_beyond_float16_are_gathered_in_float32(two):
    two.run(gathers_exactly)


def tensor_parallel():
    model, mesh = nn.Linear(8, 2), init_device_mesh("cpu", (2,))
    exact = copy.deepcopy(model).double()(batch(0, 0).double())[:, dist.get_rank()]
    hw.prepare(
        parallelize_module(model, mesh, ColwiseParallel()), policy=hw.Policy(weights="master")
    )
    assert_near(model(batch(0, 0))[:, 0], exact, 0.01)


def test_tensor_parallelism_takes_master_weights(two):
    two.run(tensor_parallel)


def half_shards(policy):
    model = net().to(policy.dtype)
    nn.init.ones_(model[4].bias)
    optimizer = torch.optim.SGD(shard(model).parameters(), 1e-5)
    model, optimizer = hw.prepare(model, optimizer, policy=policy, loss_scale=8)
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.backward(model(batch(0)).mean())
        optimizer.step()
    assert model[4].bias.full_tensor().item() == pytest.approx(1 - 2e-5, abs=2e-7)


@pytest.mark.parametrize("weights", ["float32", "master"])
def test_half_shards_are_widened_and_keep_small_updates(two, half, weights):
    two.run(half_shards, hw.Policy(half, weights=weights))


def shared_layer(reduce_dtype):
    again = nn.Linear(8, 8)
    model = nn.Sequential(nn.Linear(8, 8), again, again, again)
    twin = copy.deepcopy(model).double()
    types = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=types)
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters()))
    optimizer.backward(model(batch(0)).square().mean())
    twin(torch.cat([batch(0, 0), batch(0, 1)]).double()).square().mean().backward()
    ours, exact = (whole(weight.grad for weight in each.parameters()) for each in (model, twin))
    assert_near(ours, exact, 0.02)
    assert torch.equal(ours, ours.bfloat16().float()) == (reduce_dtype == torch.bfloat16)


@pytest.mark.parametrize("reduce_dtype", [None, torch.bfloat16, torch.float32])
def test_bfloat16_weights_used_once_and_often_share_a_module(two, reduce_dtype):
    two.run(shared_layer, reduce_dtype)


def retry_after_micro_batches(is_hybrid):
    model = net()
    twin = copy.deepcopy(model).double()
    names = "replicate", "shard"
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=names) if is_hybrid else None
    shard(model, mesh, param_dtype=torch.float16, reduce_dtype=torch.bfloat16)
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters()), policy="float16")
    sync = model.set_requires_all_reduce if is_hybrid else model.set_requires_gradient_sync
    sync(False)
    optimizer.backward(model(batch(0)).mean())
    sync(True)
    optimizer.step(lambda: optimizer.backward(4 * model(batch(1)).mean()))
    assert optimizer.last_step.applied
    assert optimizer.last_step.scale < 2**15
    for rank in 0, 1:
        (twin(batch(0, rank).double()) / 2 + 2 * twin(batch(1, rank).double())).mean().backward()
    assert_near(*(whole(w.grad for w in each.parameters()) for each in (model, twin)), 0.02)


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_a_retry_keeps_micro_batches_that_were_not_sent(two, is_hybrid):
    two.run(retry_after_micro_batches, is_hybrid)


def refusals():
    policy, mesh = hw.Policy(weights="master"), init_device_mesh("cpu", (2,))
    with pytest.raises(hw.PrecisionError, match='weights="master"'):
        hw.prepare(shard(net()), policy=policy.replace(weights="stochastic"))
    model = hw.prepare(nn.Linear(8, 2, bias=False), policy=policy.replace(weights="stochastic"))
    fully_shard(model, mesh=mesh)
    with pytest.raises(hw.PrecisionError, match="fully_shard first"):
        model(batch(0))
    with pytest.raises(hw.PrecisionError, match="param_dtype is float16"):
        hw.prepare(shard(net(), param_dtype=torch.float16), policy=policy)
    model = hw.prepare(shard(net()), policy=policy)
    model(batch(0))  # This leaves the outermost module's weights gathered.
    hw.prepare(model, policy=policy)
    for other in "bfloat16", policy.replace(dtype="float16"):
        with pytest.raises(hw.PrecisionError, match="already run"):
            hw.prepare(model, policy=other)
        assert model[0].forward.rules.policy == policy
    with pytest.raises(hw.PrecisionError, match="fully_shard"):
        hw.prepare(FullyShardedDataParallel(net(), device_id=torch.device("cpu")))
    model = shard(net(), reduce_dtype=torch.float16)
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters()), policy="float16")
    with pytest.raises(hw.PrecisionError, match="reduce_dtype"):
        optimizer.backward(model(batch(0)).mean())


def test_what_cannot_be_right_is_refused(two):
    two.run(refusals)
