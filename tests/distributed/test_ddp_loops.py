"""Less usual models and loops under `DistributedDataParallel`."""

import contextlib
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
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.nn.functional import all_reduce
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise.distributed import Reducer, reduce_hook
from halfwise.training import LossScale, float32_state_dict

MASTER = hw.Policy("float16", weights="master")
STOCHASTIC = hw.Policy(weights="stochastic")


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


def train(model, optimizer, steps, gain=1.0):
    for step in range(steps):
        optimizer.zero_grad()
        optimizer.backward(gain * model(batch(step)).square().mean())
        optimizer.step()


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
    for policy in MASTER, STOCHASTIC:
        model, optimizer = build(policy)
        replicate(model)
        train(model, optimizer, 3)
        assert_same_bits(*model.parameters())


def test_the_composable_replicate_skips_together(two):
    two.run(composable)


def shared_optimizer(policy):
    model = Net()
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)
    model, optimizer = hw.prepare(model, zero, policy=policy, loss_scale=8, max_grad_norm=1)
    start = copy.deepcopy(model)
    train(DistributedDataParallel(model), optimizer, 2)
    assert optimizer.last_step.applied
    assert not any(map(torch.equal, model.parameters(), start.parameters()))
    assert_same_bits(*model.parameters())


@pytest.mark.parametrize("policy", [MASTER, STOCHASTIC], ids=["master", "stochastic"])
def test_zero_redundancy(two, policy):
    two.run(shared_optimizer, policy)


def local_steps(policy):
    model = Net()
    averager = PeriodicModelAverager(period=2, warmup_steps=0)
    local = PostLocalSGDOptimizer(torch.optim.SGD(model.parameters(), 0.1), averager)
    model, optimizer = hw.prepare(model, local, policy=policy, loss_scale=8)
    train(model, optimizer, 2)
    assert len({*from_all(model.head.bias.item())}) == 2
    train(model, optimizer, 1)
    assert_same_bits(*model.parameters())
    optimizer.load_state_dict(optimizer.state_dict())
    assert averager.step == 3


@pytest.mark.parametrize("policy", [MASTER, STOCHASTIC], ids=["master", "stochastic"])
def test_post_local_sgd(two, policy):
    two.run(local_steps, policy)


def stock_float16_hook():
    model, optimizer = build(scale=2.0**30)
    twin = Net().double()
    twin.load_state_dict(model.state_dict())
    (1e-8 * twin(torch.cat([batch(0, 0), batch(0, 1)]).double()).square().mean()).backward()
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(None, fp16_compress_hook)
    train(ddp, optimizer, 1, 1e-8)
    ours, exact = model.head.weight.grad, twin.head.weight.grad
    assert (ours - exact).norm() < 3e-3 * exact.norm()


def test_the_stock_float16_hook_keeps_small_gradients(two):
    two.run(stock_float16_hook)


def power_sgd():
    def run(gains):
        torch.manual_seed(0)
        model, optimizer = build()
        ddp = DistributedDataParallel(model)
        ddp.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
        for gain in gains:
            train(ddp, optimizer, 1, gain)
        assert optimizer.last_step.applied
        return list(model.parameters())

    assert all(map(torch.equal, run([1, 1, 1, 1, 1e9, 1, 1]), run([1] * 6)))


def test_power_sgd_forgets_an_overflow(two):
    two.run(power_sgd)


def mixing_penalty():
    model, optimizer = build(scale="auto")
    ddp, x = DistributedDataParallel(model), batch(0).requires_grad_()
    gains, twin = [1e-2, 1e3], Net().double()
    twin.load_state_dict(model.state_dict())
    (exact,) = torch.autograd.grad(twin(wide := x.double()).sum(), wide)
    # The sum stays finite on one rank, and only the other's own branch overflows.
    y = ddp(x)
    loss = 1e-2 * all_reduce(y).sum() + gains[dist.get_rank()] * y.sum()
    (ours,) = optimizer.grad(loss, x)
    exact = exact * (2e-2 + gains[dist.get_rank()])
    assert (ours - exact).norm() < 1e-2 * exact.norm()
    assert optimizer.state_dict()["halfwise"]["scale"] == 2**15


def test_ranks_repeat_together_a_derivative_that_mixes_them(two):
    two.run(mixing_penalty)


def long_sums(syncs):
    model = nn.Linear(1, 1, bias=False)
    model, optimizer = hw.prepare(model, torch.optim.SGD(model.parameters()), policy=STOCHASTIC)
    ddp = DistributedDataParallel(model)
    for part in range(384):
        with contextlib.nullcontext() if syncs or part == 383 else ddp.no_sync():
            optimizer.backward(ddp(torch.full((1,), 2.0 * dist.get_rank())).sum())
    assert model.weight.grad == 384


@pytest.mark.parametrize("syncs", [False, True])
def test_micro_batches_of_a_bfloat16_weight_sum_in_float32(two, syncs):
    two.run(long_sums, syncs)


def same_reducer():
    ddp = DistributedDataParallel(Net())
    reducer = ddp.reducer
    train(*hw.prepare(ddp, torch.optim.SGD(ddp.parameters()), policy=MASTER, loss_scale=8), 2)
    assert ddp.reducer is reducer


def test_master_weights_leave_the_wrapper_alone(two):
    two.run(same_reducer)


def other_group():
    rank, pairs = dist.get_rank(), [dist.new_group(pair) for pair in ([0, 1], [0, 2])]
    if rank < 2:
        ddp = DistributedDataParallel(build()[0], process_group=pairs[0])
        ddp.register_comm_hook(Reducer("float16", group=pairs[1]), reduce_hook)
        with pytest.raises(hw.PrecisionError, match="other ranks"):
            ddp(batch(0))


def test_a_reducer_on_as_many_other_ranks_is_refused(three):
    three.run(other_group)
