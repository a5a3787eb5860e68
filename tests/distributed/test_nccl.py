"""Reducing and training on one GPU: as one NCCL rank, and as two gloo ranks that share it.

NCCL takes one rank for each GPU, and with one rank halfwise sends nothing. So those tests also
drive the exchange and the agreement directly.
"""

import contextlib
import copy
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from graphs import no_waiting
from ranks import Pool, assert_same_bits, from_all
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import halfwise as hw
from halfwise.distributed import Reducer, _hook, all_reduce, reduce_hook
from halfwise.distributed._reduce import Reduction
from halfwise.training._step import Stepper

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

GPU = "cuda"
POLICIES = [
    hw.Policy("float16"),
    hw.Policy("float16", weights="master"),
    hw.Policy("bfloat16", weights="master"),
    hw.Policy("bfloat16", weights="stochastic"),
]


def each(policies):
    return pytest.mark.parametrize("policy", policies, ids=lambda p: f"{p.dtype}-{p.weights}")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    if not dist.is_nccl_available():
        pytest.skip("needs NCCL")
    pool = Pool(1, tmp_path_factory.mktemp("nccl"))
    yield pool
    pool.close()


def start_nccl():
    if dist.get_backend() != "nccl":
        dist.destroy_process_group()
        with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME=os.environ["GLOO_SOCKET_IFNAME"]):
            assert hw.distributed.init(timeout=60) == torch.device("cuda", 0)
            dist.all_reduce(torch.zeros(1, device=GPU))
    assert dist.get_backend() == "nccl"
    assert hw.distributed.init() == torch.device("cuda", 0)


@contextlib.contextmanager
def as_if_among_others():
    """Make a lone rank exchange its buckets and its verdicts, with itself."""
    peers = mock.Mock(wraps=dist, get_world_size=lambda group: 2)
    with (
        mock.patch.object(_hook, "dist", peers),
        mock.patch.object(Stepper, "groups", return_value=[dist.group.WORLD]),
    ):
        yield


def batch(step, rank=None):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    return torch.randn(64, 8, generator=torch.Generator().manual_seed(seed)).to(GPU)


def net():
    layers = nn.Linear(8, 33), nn.LayerNorm(33), nn.Tanh(), nn.Linear(33, 64), nn.Linear(64, 3)
    return nn.Sequential(*layers).to(GPU)


def whole(tensors):
    return torch.cat([getattr(t, "to_local", t.clone)().detach().cpu().flatten() for t in tensors])


def train(wrapped, optimizer, policy, twin):
    """Check the first gradients against float64, then that a bad loss on one rank skips all."""
    ranks = dist.get_world_size()
    twin(torch.cat([batch(0, rank) for rank in range(ranks)]).double()).square().mean().backward()
    exact = whole(weight.grad for weight in twin.parameters())
    for step in range(4):
        before = whole(wrapped.parameters())
        is_bad = step == 2 and dist.get_rank() == ranks - 1
        optimizer.zero_grad()
        optimizer.backward(wrapped(batch(step)).square().mean() + (math.inf if is_bad else 0))
        grads = whole(weight.grad for weight in wrapped.parameters())
        optimizer.step()
        if step == 0:
            assert (grads - exact).norm() < 4 * torch.finfo(policy.dtype).eps * exact.norm()
        assert optimizer.last_step.applied == (step != 2)
        assert optimizer.last_step.grad_norm == pytest.approx(float(grads.norm()), 1e-4)
        assert torch.equal(before, whole(wrapped.parameters())) == (step == 2)


def prepared(model, policy):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    return hw.prepare(model, optimizer, policy=policy, max_grad_norm=1.0, loss_scale=256)[1]


def under_ddp(policy):
    model = net()
    twin, optimizer = copy.deepcopy(model).double(), prepared(model, policy)
    ddp = DistributedDataParallel(model, bucket_cap_mb=1e-3)
    ddp.register_comm_hook(Reducer(policy.dtype), reduce_hook)
    train(ddp, optimizer, policy, twin)
    return ddp, optimizer


def exchange_alone(half):
    start_nccl()
    for size in 1e-9, 1, 1e9:
        tensor = torch.randn(100_003, device=GPU) * size
        tensor[7] = math.inf
        before = tensor.clone()
        assert torch.equal(all_reduce(tensor, dtype=half), before)
        with no_waiting() if size != 1e-9 else contextlib.nullcontext():
            reduction = Reduction(tensor, half, True, None)
            reduction.add()
            reduction.finish()
        assert tensor[7] == math.inf
        assert 0 < (tensor - before)[8:].norm() < 0.3 * torch.finfo(half).eps * before[8:].norm()


def test_nccl_exchanges_without_waiting(alone, half):
    alone.run(exchange_alone, half)


def ddp_alone(policy):
    start_nccl()
    under_ddp(policy)
    with as_if_among_others():
        with torch.cuda.stream(torch.cuda.Stream()):
            under_ddp(policy)
        torch.cuda.synchronize()
        ddp, optimizer = under_ddp(policy)
        optimizer.zero_grad()
        loss = ddp(batch(5)).square().mean()
        with no_waiting():
            optimizer.backward(loss)
            optimizer.step()
        assert optimizer.last_step.applied


@each(POLICIES)
def test_nccl_ddp(alone, policy):
    alone.run(ddp_alone, policy)


def fsdp_alone(policy, offloads):
    start_nccl()
    model, options = net(), {"mesh": init_device_mesh(GPU, (1,))}
    twin = copy.deepcopy(model).double()
    if policy.weights == "float32":
        options["mp_policy"] = MixedPrecisionPolicy(policy.dtype, torch.float32)
    if offloads:
        options["offload_policy"] = CPUOffloadPolicy()
    for module in model[0], model[3], model:
        fully_shard(module, **options)
    with as_if_among_others():
        train(model, prepared(model, policy), policy, twin)


@each(POLICIES[:3])
@pytest.mark.parametrize("offloads", [False, True], ids=["resident", "offloaded"])
def test_nccl_fsdp(alone, policy, offloads):
    alone.run(fsdp_alone, policy, offloads)


def sums(half):
    for dtype, size in (half, 1), (torch.float32, 1e-9):
        tensor = (batch(0).flatten()[:-1] * size).to(dtype)
        exact = torch.stack(from_all(tensor.cpu().double())).sum(0)
        ours = all_reduce(tensor, dtype=half).cpu()
        assert (ours - exact).norm() < 0.4 * torch.finfo(half).eps * exact.norm()
        assert_same_bits(ours)


def test_two_gloo_ranks_reduce_gpu_tensors(two, half):
    two.run(sums, half)


def ddp_pair(policy):
    ddp, _ = under_ddp(policy)
    assert_same_bits(whole(ddp.parameters()))


@each(POLICIES)
def test_two_gloo_ranks_train_on_the_gpu(two, policy):
    two.run(ddp_pair, policy)
