"""Less usual models and loops under `DistributedDataParallel`."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import assert_same_bits, from_all
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise.distributed import Reducer, reduce_hook
from halfwise.training import LossScale, float32_state_dict

MASTER = hw.Policy("float16", weights="master")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
        self.head = nn.Linear(8, 1)

    def forward(self, x, has_head=True, is_checkpointed=False):
        for part in (self.body, self.head) if has_head else (self.body,):
            x = checkpoint(part, x, use_reentrant=True) if is_checkpointed else part(x)
        return x


def batch(step, rank=None):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(seed))


def build(policy=MASTER, scale=8):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    return hw.prepare(model, optimizer, policy=policy, loss_scale=scale)


def static_and_checkpointed():
    model, optimizer = build()
    twin = Net().double()
    twin.load_state_dict(float32_state_dict(model))
    twin(torch.cat([batch(0, 0), batch(0, 1)]).double()).square().mean().backward()
    exact = torch.cat([weight.grad.flatten() for weight in twin.parameters()])
    ddp = DistributedDataParallel(model, static_graph=True)
    ddp.register_comm_hook(Reducer("float16"), reduce_hook)
    for _ in range(3):
        optimizer.zero_grad()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Grad strides")  # The head's bias is one element.
            optimizer.backward(ddp(batch(0).requires_grad_(), True, True).square().mean())
        ours = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        assert (ours - exact).norm() < 2e-3 * exact.norm()


def test_a_static_graph_with_every_weight_in_a_reentrant_checkpoint(two):
    two.run(static_and_checkpointed)


def optimizer_of_unused_weights(policy):
    model = Net()
    optimizers = [torch.optim.SGD(part.parameters(), 1e-4) for part in (model.body, model.head)]
    model, body, head = hw.prepare(model, *optimizers, policy=policy)
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    for step in range(8):
        model.zero_grad()
        body.backward(8 * ddp(batch(step), dist.get_rank() == 0).square().mean())
        head.step()
        body.step()
        assert head.last_step.applied == body.last_step.applied
        scales = [each.state_dict()["halfwise"]["scale"] for each in (body, head)]
        assert from_all(scales) == [scales] * 2
    assert body.last_step.applied
    assert scales[0] < scales[1] == 2**15
    assert_same_bits(*model.parameters())


@pytest.mark.parametrize("policy", ["float16", MASTER], ids=["float32", "master"])
def test_an_optimizer_whose_weights_one_rank_does_not_use(two, policy):
    two.run(optimizer_of_unused_weights, policy)


def stateless_resume(folder):
    scale = LossScale(initial=8, growth_interval=2)
    runs = [build(scale=scale) for _ in range(2)]
    run, fresh = [(DistributedDataParallel(model), optimizer) for model, optimizer in runs]
    run[1].backward(run[0](batch(0)).square().mean())
    run[1].step()
    run[1].zero_grad()
    dcp.save(dict(zip("mo", get_state_dict(*run), strict=True)), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(*fresh), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*fresh, model_state_dict=state["m"], optim_state_dict=state["o"])
    for ddp, optimizer in run, fresh:
        get_state_dict(ddp, optimizer)  # Saving is not a step.
        ours = optimizer.state_dict()["halfwise"]
        assert (ours["steps"], ours["good_steps"], ours["scale"]) == (1, 1, 8)
    weights = [float32_state_dict(ddp).values() for ddp, _ in (run, fresh)]
    assert all(map(torch.equal, *weights))


def test_sgd_without_momentum_resumes_from_a_distributed_checkpoint(two, tmp_path):
    two.run(stateless_resume, tmp_path)


def composable():
    model, optimizer = build("float16")
    replicate(model)
    before = copy.deepcopy(model.state_dict())
    optimizer.backward(model(batch(0)).mean() + (math.inf if dist.get_rank() else 0))
    optimizer.step()
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    with pytest.raises(hw.PrecisionError, match="replicate"):
        replicate(build()[0])(batch(0))


def test_the_composable_replicate_skips_together(two):
    two.run(composable)


def shared_optimizer():
    model = Net()
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    with pytest.raises(hw.PrecisionError, match="ZeroRedundancyOptimizer"):
        hw.prepare(model, zero, policy=hw.Policy(weights="master"))
    model, optimizer = hw.prepare(model, zero, policy="float16", loss_scale=8, max_grad_norm=1)
    ddp = DistributedDataParallel(model)
    optimizer.backward(ddp(batch(0)).mean())
    optimizer.step()
    assert optimizer.last_step.applied
    assert_same_bits(*model.parameters())


def test_zero_redundancy_needs_float32_weights(two):
    two.run(shared_optimizer)


def other_group():
    rank, pairs = dist.get_rank(), [dist.new_group(pair) for pair in ([0, 1], [0, 2])]
    if rank < 2:
        ddp = DistributedDataParallel(build()[0], process_group=pairs[0])
        ddp.register_comm_hook(Reducer("float16", group=pairs[1]), reduce_hook)
        with pytest.raises(hw.PrecisionError, match="other ranks"):
            ddp(batch(0))


def test_a_reducer_on_as_many_other_ranks_is_refused(three):
    three.run(other_group)
