"""Numbers and masks that are too large for the half type."""

import pytest
import torch
from torch import nn

import halfwise as hw

FACTORS = {
    "add": lambda x, y: torch.add(x, y, alpha=1e5),
    "add_": lambda x, y: x.add_(y, alpha=1e5),
    "sub_": lambda x, y: x.sub_(y, alpha=1e5),
    "add_ of a scalar": lambda x, y: x.add_(y[0, 0].float(), alpha=1e5),
    "rsub": lambda x, y: torch.rsub(y, x, alpha=1e5),
    "out": lambda x, y: torch.add(x, y, alpha=1e5, out=torch.empty_like(x)),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=1e5),
    "addcdiv_": lambda x, y: x.addcdiv_(y, x.clone(), value=1e5),
    "addr": lambda x, y: torch.addr(x, x[0], y[0], alpha=1e5),
    "addmm": lambda x, y: torch.addmm(x, x, y, alpha=1e5),
    "addmv": lambda x, y: torch.addmv(x[0], x, y[0], alpha=1e5),
    "baddbmm": lambda x, y: torch.baddbmm(x, x[None], y[None], alpha=1e5),
    "index_add_": lambda x, y: x.index_add_(0, torch.arange(2), y, alpha=1e5),
}


@pytest.mark.parametrize("products", ["stock", "widened"])
@pytest.mark.parametrize("op", FACTORS.values(), ids=FACTORS)
def test_a_factor_may_be_larger_than_float16(op, products, device, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", products)
    x, y = torch.ones(2, 2), torch.full((2, 2), 2.0**-10)
    with hw.autocast("float16"):
        result = op(x.half(), y.half())
    torch.testing.assert_close(result.float(), op(x, y), rtol=1e-3, atol=0)


def test_alpha_may_scale_a_mask(device):
    scores, mask = torch.ones(2, 2).half(), torch.tensor([[0, 1], [1, 1]]).half()
    with hw.autocast("float16"):
        assert scores.add(mask, alpha=-1e9).softmax(1).tolist() == [[1, 0], [0.5, 0.5]]


def test_a_constant_initialiser_saturates(half, device):
    weight = nn.Parameter(torch.ones(2, dtype=half))
    with hw.autocast(half):
        assert nn.init.constant_(weight, torch.finfo(torch.float32).min) is weight
        assert nn.init.constant_(torch.ones(1), -1e9) == -1e9
    assert weight.tolist() == [torch.finfo(half).min] * 2


def shift(q, k, mask):
    scores = q @ k
    scores[mask < 0] += mask.min().item()
    return scores


ADDITIONS = {
    "add_": lambda q, k, mask: (q @ k).add_(mask),
    "twice": lambda q, k, mask: (q @ k).add_(mask).add_(other=mask),
    "sub_": lambda q, k, mask: (q @ k).sub_(-mask),
    "number": shift,
    "alpha": lambda q, k, mask: (q @ k).add_(mask < 0, alpha=mask.min().item()),
    "learned add_": lambda q, k, mask: (q @ k).add_(mask.requires_grad_()),
    "addmm": lambda q, k, mask: torch.addmm(mask, q, k),
    "baddbmm": lambda q, k, mask: mask.baddbmm(q[None], k[None], beta=1.0, alpha=0.5)[0],
    "learned": lambda q, k, mask: torch.baddbmm(
        input=mask.requires_grad_(), batch1=q[None], batch2=k[None]
    )[0],
}


@pytest.mark.parametrize("value", [-1e6, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("add", ADDITIONS.values(), ids=ADDITIONS)
def test_a_fully_masked_row_stays_finite(add, value, half, device):
    q, k = torch.full((2, 4), 4.0, requires_grad=True), torch.full((4, 2), -4.0)
    with hw.autocast(half):
        scores = add(q, k, torch.tensor([[0, value], [value, value]]))
        weights = scores.softmax(1)
    weights[:, 0].sum().backward()
    assert scores.dtype == half
    assert weights.tolist() == [[1, 0], [0.5, 0.5]]
    assert q.grad.isfinite().all()


def test_a_sum_in_place_saturates_only_for_a_large_addend(device):
    inf = torch.inf
    target = torch.tensor([0, 0, 0, 60_000, 60_000, -inf, 0, 0]).half()
    addend = torch.tensor([-60_000, -1e6, 1e6, -70_000, 10_000, -1e6, -inf, -1e9])
    with hw.autocast("float16"):
        stored = torch.add(target, addend, out=torch.empty_like(target))
        summed = target.clone().add_(addend.requires_grad_())
        assert target.clone().add_(addend, alpha=1e-6)[-1] == -1000
        assert target.clone().sub_(1e6, alpha=1e-3)[0] == -1000
        assert target[:1].clone().add_(torch.tensor([-1_000_000])) == -65_504
    expected = [-60_000, -65_504, 65_504, -10_000, inf, -inf, -inf, -65_504 / 4]
    assert stored.tolist() == summed.tolist() == expected
    assert torch.autograd.grad(summed.sum(), addend)[0][:-1].tolist() == [1] * 7


def test_a_number_over_a_tiny_half_value_is_finite(device):
    x = torch.tensor([1e-5, -3e-6, 7.0], dtype=torch.float16)
    with hw.autocast("float16"):
        torch.testing.assert_close(1 / x, 1 / x.float())
    with hw.autocast(hw.Policy("float16", strict=True)):
        result = 1e-3 / x
    assert torch.equal(result, (1e-3 / x.double()).half())


CLAMPS = {
    "clamp_": lambda p, low, high: p.clamp_(low, high),
    "clip_": lambda p, low, high: torch.clip_(p, max=high, min=low),
    "one by one": lambda p, low, high: p.clamp_min_(low).clamp_max_(high),
    "scalars": lambda p, low, high: p.clamp_(torch.tensor(low), torch.tensor(high)),
    "tensors": lambda p, low, high: p.clamp_(torch.tensor([low] * 3), torch.tensor([high] * 3)),
    "out": lambda p, low, high: torch.clamp(p, low, high, out=p),
    "hardtanh": lambda p, low, high: nn.Hardtanh(low, high, inplace=True)(p),
}


@pytest.mark.parametrize("clamp", CLAMPS.values(), ids=CLAMPS)
def test_a_bound_rounds_inward_in_place(clamp, half, device):
    for low, high in (1e-8, 1 - 1e-7), (0.1, 0.9), (0.25, 0.75):
        p = torch.tensor([0, 0.5, 1], dtype=half)
        with hw.autocast(half):
            assert clamp(p, low, high) is p
        outer = p.nextafter(torch.tensor([-1, 0, 2], dtype=half)).tolist()
        assert outer[0] < low <= p[0].item()
        assert p[2].item() <= high < outer[2]
        assert p[1] == 0.5


def test_bounds_with_no_half_value_between_them_round_to_nearest(half):
    with hw.autocast(half):
        assert torch.ones(1, dtype=half).clamp_(0.3, 0.3) == torch.tensor(0.3, dtype=half)


def test_an_epsilon_in_place_keeps_off_zero(device):
    p = torch.tensor([[0], [0], [0], [-1]]).half()
    with hw.autocast("float16"):
        p[0] += 1e-8
        p[1] = 1e-12
        p[2].masked_fill_(p[2] == 0, 1e-9)
        p[3] += 1 + 1e-7
    assert p.flatten().tolist() == [2**-24] * 3 + [2**-23]
