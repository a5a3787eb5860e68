"""The measures that `metric=` names."""

import math

import pytest
import torch
import torch.nn.functional as F

from halfwise._core import _logits, as_metric


@pytest.fixture
def pair():
    wanted = torch.randn(3, 5, 7)
    return wanted.bfloat16(), wanted


def test_each_is_its_definition_in_float64(pair, monkeypatch):
    monkeypatch.setattr(_logits, "_BLOCK", 20)
    got, wanted = (tensor.double() for tensor in pair)
    divergences = F.kl_div(got.log_softmax(-1), wanted.softmax(-1), reduction="none").sum(-1)
    expected = {
        "l2": (got - wanted).norm() / wanted.norm(),
        "kl": divergences.mean(),
        "cosine": 1 - F.cosine_similarity(got, wanted, dim=-1).mean(),
    }
    for name, value in expected.items():
        assert as_metric(name)(*pair) == pytest.approx(value.item(), rel=1e-6)


@pytest.mark.parametrize("name", ["l2", "kl", "cosine"])
def test_masks_count_only_if_they_move(name, pair):
    got, wanted = pair
    for tensor in pair:
        tensor[..., 0] = tensor[0, 0] = -math.inf
        tensor[1, 1] = 0
    assert 0 < as_metric(name)(got, wanted) < 0.01
    assert as_metric(name)(got[1:], wanted) == math.inf
    for bad in math.nan, math.inf:
        got[2, 2, 2] = bad
        assert as_metric(name)(got, wanted) == math.inf


def test_a_single_column_is_not_always_right():
    got, wanted = torch.tensor([[1.0], [2.0]]), torch.tensor([[2.0], [1.0]])
    sides = (torch.distributions.Bernoulli(logits=side) for side in (wanted, got))
    assert as_metric("kl")(got, wanted) == pytest.approx(
        torch.distributions.kl_divergence(*sides).mean()
    )
    assert as_metric("cosine")(got, wanted) == pytest.approx(0.2)


def test_which_outputs_count(pair):
    got, wanted = ({"logits": side, "past_key_values": torch.randn(4)} for side in pair)
    assert as_metric("l2")(got, wanted) == as_metric("l2")(*pair)
    got["hidden"], wanted["hidden"] = torch.randn(2, 4)
    assert as_metric("l2")(got, wanted) > 0.1
    assert as_metric("kl")(got, wanted) == as_metric("kl")(*pair)
    with pytest.raises(ValueError, match="vector of floats"):
        as_metric("kl")(torch.arange(3), torch.arange(3))


def test_a_function_must_give_a_number(pair):
    assert as_metric(lambda got, wanted: torch.tensor(math.nan))(*pair) == math.inf
    with pytest.raises(TypeError, match=r"one number, not shape \(3, 5, 7\)"):
        as_metric(torch.sub)(*pair)


@pytest.mark.parametrize("shape", [(64, 2), (3, 5, 100), (100,), (2, 4, 8, 8)])
@pytest.mark.parametrize("spread", [0.1, 1, 30])
@pytest.mark.parametrize("constant", [15, -74, -1e5])
def test_a_constant_does_not_hide_the_error_of_logits(shape, spread, constant):
    wanted = spread * torch.randn(shape, dtype=torch.float64)
    got = wanted + 0.02 * spread * torch.randn(shape, dtype=torch.float64)
    for_each_row = (1 + torch.rand(*shape[:-1], 1)) if len(shape) < 4 else 1
    offset = spread * constant * for_each_row
    plain = ((got - wanted).norm() / wanted.norm()).item()
    assert as_metric("l2")(got + offset, wanted + offset) == pytest.approx(plain, rel=0.3)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2, 19, 8, 16), 1), ((1, 3, 8, 8, 8), 1), ((2, 8, 8, 21), -1), ((1, 2, 30, 200), -1)],
)
def test_the_classes_of_larger_logits_are_found(shape, dim):
    wanted = torch.randn(shape, dtype=torch.float64)
    got = wanted + 0.02 * torch.randn(shape, dtype=torch.float64)
    offsets = 100 * torch.randn_like(wanted.sum(dim, keepdim=True))
    results = [{"logits": side + offsets} for side in (got, wanted)]
    divergences = F.kl_div(got.log_softmax(dim), wanted.softmax(dim), reduction="none").sum(dim)
    assert as_metric("kl")(*results) == pytest.approx(divergences.mean().item(), rel=1e-6)
    assert as_metric("l2")(*results) == pytest.approx(0.02, rel=0.2)


@pytest.mark.parametrize("mask", [-1e4, torch.finfo(torch.float32).min])
def test_a_mask_does_not_hide_the_error_of_logits(mask):
    wanted = torch.randn(8, 100)
    got = wanted + 0.02 * torch.randn(8, 100)
    got[:, :3] = wanted[:, :3] = mask
    assert as_metric("l2")(got, wanted) == pytest.approx(0.02, rel=0.2)
    got[0, 0] = 5  # A masked token that comes back is the top choice.
    assert as_metric("l2")(got, wanted) > 0.1


@pytest.mark.parametrize(
    "make",
    [
        lambda x: {"last_hidden_state": x + 50},
        lambda x: {"y": x},
        lambda x: {"y": x.sigmoid()},
        lambda x: {"y": x.relu()},
        lambda x: {"y": 1e3 * x + 1e4},
        lambda x: {"y": 1e-5 * x + 3},
        lambda x: {"y": x[:, :1] + 50},
    ],
)
def test_other_outputs_keep_their_plain_error(make):
    wanted = make(torch.randn(8, 100))
    got = {name: value.bfloat16() for name, value in wanted.items()}
    one, other = (next(iter(side.values())).double() for side in (got, wanted))
    assert as_metric("l2")(got, wanted) == pytest.approx((one - other).norm() / other.norm())


def test_probabilities_get_no_second_softmax(pair):
    got, wanted = (side.double() for side in pair)
    assert as_metric("kl")(got.softmax(-1), wanted.softmax(-1)) == pytest.approx(
        as_metric("kl")(got, wanted)
    )
