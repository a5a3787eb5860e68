"""`all_reduce` and the hook, against float64."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import assert_same_bits, from_all
from rounding import roundings
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import halfwise as hw
from halfwise.distributed import Reducer, all_reduce, reduce_hook


def own(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + dist.get_rank()))


def exact_sum(tensor, group=None):
    return torch.stack(from_all(tensor.detach().double(), group)).sum(0)


def rounds_once(half):
    for op, divisor in ("sum", 1), ("mean", dist.get_world_size()):
        tensor = own(150_001).to(half)
        exact = exact_sum(tensor) / divisor
        assert all_reduce(tensor, op=op) is tensor
        assert (tensor - exact).norm() <= 1.001 * (exact.to(half) - exact).norm()
        assert_same_bits(tensor)
    large = (20_000 + 5_000 * own(100).tanh()).half() * 2
    exact = exact_sum(large) / dist.get_world_size()
    assert torch.equal(all_reduce(large, op="mean"), exact.half())


def test_half_tensors_are_rounded_once(two, three, half):
    two.run(rounds_once, half)
    three.run(rounds_once, half)


def any_magnitude(half):
    cases = [(torch.float32, size) for size in (1e-36, 1e-9, 1, 1e9, 1e37)]
    for dtype, size in [*cases, (torch.float64, 1e-200), (torch.bfloat16, 1e-9)]:
        tensor = own(150_000).to(dtype) * size
        exact = exact_sum(tensor) / size
        with hw.autocast(half):
            all_reduce(tensor, dtype=half)
        eps = max(torch.finfo(half).eps, torch.finfo(dtype).eps)
        assert (tensor.double() / size - exact).norm() < 0.35 * eps * exact.norm(), (dtype, size)
        assert_same_bits(tensor)
    assert not all_reduce(torch.zeros(5), dtype=half).any()


def test_wide_tensors_of_any_magnitude_survive_a_half_wire(three, half):
    three.run(any_magnitude, half)


def not_finite(half):
    for dtype in half, torch.float32:
        tensor = torch.ones(30, dtype=dtype)
        if dist.get_rank() == 1:
            tensor[[0, 11, 29]] = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)
        exact = exact_sum(tensor).to(dtype)
        all_reduce(tensor, dtype=half)
        torch.testing.assert_close(tensor, exact, rtol=0, atol=0, equal_nan=True)


def test_nan_and_inf_reach_every_rank_and_spoil_nothing_else(three, half):
    three.run(not_finite, half)


def shapes():
    whole = own(6, 12).round()
    for wire in None, "fp16", "bfloat16":
        views = [whole.clone().t(), whole.clone()[:, ::2], whole.clone()[0, ::2]]
        small = [own(*shape).round() for shape in [(), (0,), (3, 0), (1,), (2,), (7,)]]
        for tensor in [*views, *small, nn.Parameter(whole.clone())]:
            exact = exact_sum(tensor)
            assert torch.equal(all_reduce(tensor, dtype=wire).double(), exact)
    before = whole.clone()
    all_reduce(whole[:, ::2])
    assert torch.equal(whole[:, 1::2], before[:, 1::2])
    for bad in torch.ones(2, dtype=torch.int64), torch.ones(2).to_sparse(), [1.0]:
        with pytest.raises(TypeError, match="all_reduce needs"):
            all_reduce(bad)
    with pytest.raises(ValueError, match="'sum', 'mean'"):
        all_reduce(whole, op="max")


def test_shapes_layouts_and_wrong_arguments(three):
    three.run(shapes)


def subgroups():
    rank, pair, alone = dist.get_rank(), dist.new_group([0, 2]), dist.new_group([1])
    tensor = all_reduce(torch.full((5,), rank + 2.0), dtype="float16", op="mean", group=pair)
    assert tensor.tolist() == [3.0] * 5
    assert torch.equal(all_reduce(own(9), dtype="float16", group=alone), own(9))
    ddp = DistributedDataParallel(nn.Linear(1, 1), process_group=alone if rank == 1 else pair)
    ddp.register_comm_hook(Reducer("float16", group=ddp.process_group), reduce_hook)
    ddp(torch.tensor([rank + 2.0])).backward()
    assert ddp.module.weight.grad.item() == 3.0


def test_subgroups_and_one_rank(three):
    three.run(subgroups)


def hook(half):
    model = nn.Sequential(*(nn.Linear(63, 63) for _ in range(6)))
    plain, events = copy.deepcopy(model), []
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.01)
    ddp.register_comm_hook(Reducer(half), reduce_hook)
    model[0].weight.register_hook(lambda _: events.append("first layer"))
    exchange = dist.all_to_all_single

    def spy(output, sent, **kwargs):
        assert kwargs["async_op"]
        events.append(sent.nbytes)
        return exchange(output, sent, **kwargs)

    for step in range(3):
        events.clear()
        for each in ddp, plain:
            each.zero_grad()
            with mock.patch.object(dist, "all_to_all_single", spy):
                (each(own(4, 63, seed=step)).square().sum() * 1e-9).backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            exact = exact_sum(theirs.grad) / dist.get_world_size()
            assert roundings(ours.grad * 2.0**30, exact * 2.0**30, half) < 2.2
            assert_same_bits(ours.grad)
    assert events.index("first layer") > 2  # Buckets leave while backward still runs.
    events.remove("first layer")
    assert sum(events) < 1.005 * 2 * sum(weight.numel() for weight in model.parameters())


def test_the_hook_averages_many_buckets_during_backward(three, half):
    three.run(hook, half)


def sparse():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1))
    plain, ddp = copy.deepcopy(model), DistributedDataParallel(model)
    ddp.register_comm_hook(Reducer("float16"), reduce_hook)
    for each in ddp, plain:
        each(torch.tensor([dist.get_rank()])).sum().backward()
    exact = exact_sum(plain[0].weight.grad.to_dense()) / 2
    torch.testing.assert_close(model[0].weight.grad.to_dense(), exact.float())


def test_the_hook_takes_sparse_gradients(two):
    two.run(sparse)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match=r"hw.distributed.init\(\)"):
        all_reduce(torch.ones(2))
