"""Prepared models under `DistributedDataParallel`."""

import contextlib
import copy
import math
import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import Pool, assert_same_bits, from_all
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import (
    allreduce_hook,
    fp16_compress_wrapper,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise.distributed import Reducer, reduce_hook
from halfwise.training import LossScale, float32_state_dict

POLICIES = [
    hw.Policy(dtype, weights=weights)
    for dtype in ("float16", "bfloat16")
    for weights in ("float32", "master", "stochastic")
    if (dtype, weights) != ("float16", "stochastic")
]
each_policy = pytest.mark.parametrize("policy", POLICIES, ids=lambda p: f"{p.dtype}-{p.weights}")


class Net(nn.Module):
    def __init__(self, has_spares=False, reentrant=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh())
        self.head, self.reentrant = nn.Linear(16, 4), reentrant
        if has_spares:
            self.sometimes, self.never = nn.Linear(16, 16), nn.Linear(2, 2)

    def forward(self, x, detour=False):
        x = self.body(x)
        x = self.sometimes(x) if detour else x
        if self.reentrant is None:
            return self.head(x)
        return checkpoint(self.head, x, use_reentrant=self.reentrant)


def batch(step):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randn(16, 8, generator=generator)


def build(policy, order="after", wire=None, net=None, scale="auto", **options):
    """Return a wrapper that was made before or after `prepare`, and its optimizer."""

    def wrap(model):
        ddp = DistributedDataParallel(model, **options)
        if wire:
            ddp.register_comm_hook(Reducer(wire), reduce_hook)
        return ddp

    model = Net() if net is None else net
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    ddp = None if order == "after" else wrap(model)
    given = {"before": ddp, "nested": nn.ModuleList([ddp])}.get(order, model)
    same, optimizer = hw.prepare(given, optimizer, policy=policy, max_grad_norm=1, loss_scale=scale)
    assert same is given
    return wrap(model) if ddp is None else ddp, optimizer


def everything(ddp, optimizer):
    exact = float32_state_dict(ddp)
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    return [exact[name].clone() for name, _ in ddp.named_parameters()] + [t.clone() for t in state]


def train(ddp, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.backward(ddp(batch(step)).square().mean())
        optimizer.step()


def assert_mean_gradients(model, twin, tolerance):
    for (name, ours), own in zip(model.named_parameters(), twin.parameters(), strict=True):
        grads = [grad.double() for grad in from_all(own.grad) if grad is not None]
        if not grads:
            assert ours.grad is None, name
            continue
        exact = sum(grads) / dist.get_world_size()
        # A bfloat16 weight's gradient is rounded to be sent, and again once it is averaged.
        bound = max(tolerance, torch.finfo(ours.dtype).eps)
        assert ours.grad.dtype == ours.dtype
        assert (ours.grad - exact).norm() <= bound * sum(g.norm() for g in grads), name
        assert_same_bits(ours.grad)


def gradients(policy):
    # The gradients are far below float16's range, and only the loss scale lifts them.
    scale = 2.0**35 if policy.dtype == torch.float16 else None
    unused = {"find_unused_parameters": True}
    for order, wire, net, options in [
        ("after", None, Net(), {}),
        ("before", policy.dtype, Net(), {"bucket_cap_mb": 1e-4}),
        ("inside", None, Net(), {"gradient_as_bucket_view": True}),
        ("nested", "float32", Net(), {}),
        ("after", policy.dtype, Net(reentrant=True), {"bucket_cap_mb": 1e-4}),
        ("after", None, Net(reentrant=False), {}),
        ("after", policy.dtype, Net(), {"static_graph": True}),
        ("after", policy.dtype, Net(True), {**unused, "bucket_cap_mb": 1e-4}),
        ("before", None, Net(True), {**unused, "gradient_as_bucket_view": True}),
    ]:
        twin = copy.deepcopy(net)
        twin_optimizer = torch.optim.SGD(twin.parameters())
        twin, twin_optimizer = hw.prepare(twin, twin_optimizer, policy=policy, loss_scale=scale)
        ddp, optimizer = build(policy, order, wire, net, scale, **options)
        for step in range(4):
            parts = 1 if "static_graph" in options else 1 + step % 3
            for model, each in (ddp, optimizer), (twin, twin_optimizer):
                for part in range(parts):
                    waits = model is ddp and part < parts - 1
                    detour = hasattr(net, "never") and (part, dist.get_rank()) == (0, step)
                    with ddp.no_sync() if waits else contextlib.nullcontext():
                        loss = 1e-9 * model(batch(9 * step + part), detour).square().mean()
                        if part == 0:
                            each.zero_grad()
                        if scale is None and step == 3:
                            loss.backward()
                        else:
                            each.backward(loss)
            tolerance = torch.finfo(policy.dtype).eps if wire == policy.dtype else 1e-6
            assert_mean_gradients(net, twin, tolerance)


@each_policy
def test_gradients_are_the_true_mean(two, policy):
    two.run(gradients, policy)


def eight_bits():
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 4)), batch(0).repeat(32, 64)
    policy = hw.Policy(products="int8")
    twin = hw.prepare(copy.deepcopy(net), policy=policy)
    ddp, optimizer = build(policy, net=net)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PyTorch has no int8 arithmetic")
        optimizer.backward(ddp(x).square().mean())
    twin(x).square().mean().backward()
    assert_mean_gradients(net, twin, 1e-6)
    assert not torch.equal(twin[0].weight.grad, twin[0].weight.grad.bfloat16().float())


def test_eight_bit_products(two):
    two.run(eight_bits)


def replicas(policy):
    for order in "after", "before":
        torch.manual_seed(dist.get_rank())  # The wrapper has to make them the same.
        ddp, optimizer = build(policy, order, policy.dtype)
        before = ddp(batch(0)).square().mean()
        optimizer.backward(before)
        train(ddp, optimizer, range(12))
        assert ddp(batch(0)).square().mean() < before / 2
        assert_same_bits(*everything(ddp, optimizer))


@each_policy
def test_replicas_stay_identical(three, policy):
    three.run(replicas, policy)


def one_bad_rank(policy):
    is_bad = dist.get_rank() == 1
    ddp, optimizer = build(policy, wire=policy.dtype)
    train(ddp, optimizer, range(2))
    scale = optimizer.last_step.scale
    for spoil, is_loss in [
        (lambda out: out.mean() + math.inf, True),  # Its gradients are finite.
        (lambda out: out.mean() * math.nan, True),
        (lambda out: (out - out.detach()).sum().sqrt(), False),
    ]:
        before = everything(ddp, optimizer)
        optimizer.zero_grad()
        output = ddp(batch(3))
        optimizer.backward(spoil(output) if is_bad else output.mean())
        optimizer.step()
        step = optimizer.last_step
        assert (step.applied, step.scale) == (False, scale)
        assert step.reason.startswith("the loss is not finite") == is_loss
        assert all(map(torch.equal, before, everything(ddp, optimizer)))
        assert ddp.module.body[1].num_batches_tracked == 2
    train(ddp, optimizer, [4])
    assert optimizer.last_step.applied
    assert optimizer.last_step.scale == (scale / 2 if policy.dtype == torch.float16 else 1)
    assert_same_bits(*everything(ddp, optimizer))


@each_policy
def test_all_ranks_skip_when_one_is_bad(three, policy):
    three.run(one_bad_rank, policy)


def retries(policy):
    ddp, optimizer = build(policy, wire="float16")
    weight, tries = 1e3 if dist.get_rank() else 1.0, []

    def closure():
        tries.append(None)
        optimizer.zero_grad()
        optimizer.backward(weight * ddp(batch(0)).square().mean())

    optimizer.step(closure)
    first = optimizer.last_step
    assert first.applied
    assert from_all((len(tries), first)) == [(math.log2(2**16 / first.scale), first)] * 2
    assert len(tries) > 2

    # A penalty that overflows on one rank changes no scale.
    optimizer.zero_grad()
    output = ddp(batch(1))
    if dist.get_rank():
        optimizer.grad(1e6 * output.square().mean(), [ddp.module.head.bias])
    optimizer.backward(output.square().mean())
    optimizer.step()
    train(ddp, optimizer, [2])
    assert optimizer.last_step.scale == first.scale
    assert from_all(optimizer.last_step) == [optimizer.last_step] * 2
    assert_same_bits(*everything(ddp, optimizer))

    if dist.get_rank() == 0:  # The bare model needs no other rank.
        train(ddp.module, optimizer, [3])


@pytest.mark.parametrize("weights", ["float32", "master"])
def test_all_ranks_retry_and_keep_one_scale(two, weights):
    two.run(retries, hw.Policy("float16", weights=weights))


def resume(policy, folder):
    scale = LossScale(initial=64, growth_interval=2)
    (ddp, optimizer), fresh = build(policy, scale=scale), build(policy, scale=scale)
    train(ddp, optimizer, range(3))
    dcp.save(dict(zip("mo", get_state_dict(ddp, optimizer), strict=True)), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(*fresh), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*fresh, model_state_dict=state["m"], optim_state_dict=state["o"])
    plain = build(policy, scale=scale)
    for ours, theirs in zip(plain, (ddp, optimizer), strict=True):
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for run in (ddp, optimizer), fresh, plain:
        train(*run, range(3, 6))
        assert run[1].last_step == optimizer.last_step
        assert run[1].param_groups[0].keys() == optimizer.param_groups[0].keys()
        assert all(map(torch.equal, everything(*run), everything(ddp, optimizer)))

    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, state = get_state_dict(ddp, optimizer, options=flat)
    fresh = build(policy, scale=scale)
    set_state_dict(
        *fresh, model_state_dict=weights, optim_state_dict=copy.deepcopy(state), options=flat
    )
    for run in (ddp, optimizer), fresh:
        train(*run, range(6, 9))
    assert fresh[1].last_step == optimizer.last_step
    assert all(map(torch.equal, everything(*fresh), everything(ddp, optimizer)))


@each_policy
def test_a_run_resumes_bit_for_bit(two, policy, tmp_path):
    two.run(resume, policy, tmp_path)


def odd_models():
    policy = hw.Policy("float16", weights="master")
    conv = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Conv2d(3, 3, 1).requires_grad_(False))
    tied = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    tied[1].weight = tied[0].weight
    index = torch.tensor([dist.get_rank(), 3])
    for net, x, each in [
        (conv.to(memory_format=torch.channels_last), batch(0).view(4, 2, 4, 4), policy),
        (tied, index, policy),
        (nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 5)), index, policy),
        (nn.Linear(8, 2).half(), batch(0), hw.Policy("float16")),  # `prepare` widens it.
    ]:
        ddp, optimizer = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.1)
        for again in each, each.replace(dtype="bfloat16"):
            ddp, optimizer = hw.prepare(ddp, optimizer, policy=again, loss_scale=4)
            for _ in range(2):
                optimizer.zero_grad()
                optimizer.backward(ddp(x).square().mean())
                optimizer.step()
                assert optimizer.last_step.applied
            assert_same_bits(*everything(ddp, optimizer))

    skips = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    net = Net()
    net.body[0].never = nn.Linear(64, 64)
    train(*build(policy, wire="float16", net=net, bucket_cap_mb=1e-4, **skips), range(3))
    assert_same_bits(*net.parameters())

    ddp, optimizer = build(policy)
    train(ddp, optimizer, [0])
    ddp, optimizer = copy.deepcopy((ddp, optimizer))
    train(ddp, optimizer, [1, 2])
    assert_same_bits(*everything(ddp, optimizer))


def test_layouts_ties_sparse_gradients_copies_and_preparing_again(two):
    two.run(odd_models)


def refusals():
    ddp, _ = build("float16")
    with pytest.raises(hw.PrecisionError, match="Join"), Join([ddp]):
        ddp(batch(0))
    ddp, _ = build("float16", wire="float16", process_group=dist.new_subgroups(1)[0])
    with pytest.raises(hw.PrecisionError, match=r"group=ddp\.process_group"):
        ddp(batch(0))
    net = Net()
    late = {"delay_all_reduce_named_params": [("head.bias", net.head.bias)]}
    ddp, _ = build(POLICIES[-1], net=net, param_to_hook_all_reduce=net.head.weight, **late)
    with pytest.raises(hw.PrecisionError, match="delayed"):
        ddp(batch(0))
    ddp, _ = build("float16")
    ddp.register_comm_hook(None, fp16_compress_wrapper(allreduce_hook))
    with pytest.raises(hw.PrecisionError, match="fp16_compress_wrapper"):
        ddp(batch(0))


def test_what_cannot_be_right_is_refused(two):
    two.run(refusals)


def loses_a_rank(how):
    ddp, optimizer = build(hw.Policy("float16", weights="master"), wire="float16")
    train(ddp, optimizer, range(2))
    loss = ddp(batch(2)).mean()
    if dist.get_rank() == 1:
        time.sleep(4 if how == "hangs" else 0)
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="Timed out" if how == "hangs" else "Connection|Read"):
        optimizer.backward(loss)
    return time.monotonic() - start


@pytest.mark.parametrize("how", ["dies", "hangs"])
def test_a_lost_rank_is_an_error_for_the_others(how, tmp_path):
    pool = Pool(2, tmp_path, timeout=3)
    try:
        (is_fine, seconds), _ = pool.outcomes(loses_a_rank, how)
    finally:
        pool.close()
    assert is_fine, seconds
    assert seconds < 6
