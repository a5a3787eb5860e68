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
    "addmm": lambda q, k, mask: torch.addmm(mask, q, k),
    "baddbmm": lambda q, k, mask: mask.baddbmm(q[None], k[None], beta=1.0, alpha=0.5)[0],
    "learned": lambda q, k, mask: torch.baddbmm(
        input=mask.requires_grad_(), batch1=q[None], batch2=k[None]
    )[0],
}


@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min])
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


def test_an_addend_that_is_no_mask_keeps_its_value_or_overflows(device):
    addend = torch.tensor([[-60_000, -1e6, 1e9, -torch.inf, torch.nan, -1e9]])
    expected = addend.half()
    expected[0, -1] = -65_504 / 4
    zeros = torch.zeros(6, 6).half()
    with hw.autocast("float16"):
        results = torch.addmm(addend, zeros[:1], zeros), zeros[:1].clone().add_(addend)
        scaled = zeros[:1].clone().add_(addend, alpha=1e-6)
    assert scaled[0, -1].item() == pytest.approx(-1000, 1e-2)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_a_number_over_a_tiny_half_value_is_finite(device):
    x = torch.tensor([1e-5, -3e-6, 7.0], dtype=torch.float16)
    with hw.autocast("float16"):
        result = 1e-3 / x
    assert torch.equal(result, (1e-3 / x.double()).half())
