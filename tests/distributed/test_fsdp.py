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

import halfwise as hw
from halfwise.training import LossScale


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
    if variant == "prepared first":
        hw.prepare(model, policy=dtype)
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
    assert_near(whole(model.parameters()) - start, whole(twin.parameters()) - start, tolerance)


@pytest.mark.parametrize("variant", ["plain", "half", "prepared first", "stock"])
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


def refusals():
    for weights in "master", "stochastic":
        policy = hw.Policy(weights=weights)
        with pytest.raises(hw.PrecisionError, match="MixedPrecisionPolicy"):
            hw.prepare(shard(net()), policy=policy)
    model = fully_shard(hw.prepare(nn.Linear(8, 2), policy=policy))
    with pytest.raises(hw.PrecisionError, match="MixedPrecisionPolicy"):
        model(batch(0))
    with pytest.raises(hw.PrecisionError, match="fully_shard"):
        hw.prepare(FullyShardedDataParallel(net(), device_id=torch.device("cpu")))
    model = shard(net(), reduce_dtype=torch.float16)
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters()), policy="float16")
    with pytest.raises(hw.PrecisionError, match="reduce_dtype"):
        optimizer.backward(model(batch(0)).mean())


def test_what_cannot_be_right_is_refused(two):
    two.run(refusals)
