import math

import pytest
import torch

from halfwise import kernels


def test_split_is_exact():
    value = torch.randint(-(2**31), 2**31, (200_000,)).int().view(torch.float32)
    weight, remainder = kernels.split_master(value)
    assert torch.equal(weight.isnan(), value.isnan())
    kept = weight.isfinite() & (weight != 0)
    assert torch.equal(kernels.read_master(weight, remainder)[kept], value[kept])
    no_tie = kept & (remainder != -(2**15))
    assert torch.equal(weight[no_tie], value.bfloat16()[no_tie])


@pytest.mark.parametrize("stale", [-(2**15), -1, 1, 2**15 - 1])
def test_any_weight_survives_any_remainder(stale):
    weight = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    value = kernels.read_master(weight, torch.full_like(weight, stale, dtype=torch.int16))
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(kernels.split_master(value)[0], weight, **exactly)
    special = ~weight.isfinite() | (weight == 0)
    torch.testing.assert_close(value[special], weight[special].float(), **exactly)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_an_edit_beats_a_float32_master(half):
    master = torch.randn(4)
    weight = master.to(half)
    weight[1] = 7
    assert kernels.read_master(weight, master).tolist() == [master[0], 7, master[2], master[3]]


@pytest.mark.parametrize("fraction", [0.0, 0.01, 0.5, 0.9])
def test_stochastic_rounding_is_unbiased(fraction):
    value = torch.full((200_000,), -(1 + fraction / 128))
    rounded = kernels.round_stochastically(value, torch.tensor(1), 0)
    assert set(rounded.unique().tolist()) <= {-1, -(1 + 1 / 128)}
    assert (rounded != -1).double().mean() == pytest.approx(fraction, abs=0.005)


def test_stochastic_rounding_keeps_special_values():
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    value = torch.cat([nans, torch.tensor([math.inf, -math.inf, 0.0])]).repeat(99)
    rounded = kernels.round_stochastically(value, torch.tensor(1), 0)
    torch.testing.assert_close(rounded.float(), value, rtol=0, atol=0, equal_nan=True)


def test_seeds_streams_and_neighbours_are_independent():
    value, generator = torch.full((100_000,), 1 + 1 / 256), torch.get_rng_state()
    draws = [
        kernels.round_stochastically(value, torch.tensor(seed), stream).double()
        for seed in (0, 1, -1)
        for stream in (0, 1, 2)
    ]
    correlation = torch.stack([*draws, draws[0].roll(1), draws[0].roll(256)]).corrcoef()
    assert (correlation - torch.eye(11)).abs().max() < 0.015
    assert torch.equal(torch.get_rng_state(), generator)
