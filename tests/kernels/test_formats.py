import math

import pytest
import torch

from halfwise.kernels.update.rounding import round_stochastically


@pytest.mark.parametrize("fraction", [0.0, 0.01, 0.5, 0.9])
def test_stochastic_rounding_is_unbiased(fraction):
    value = torch.full((200_000,), -(1 + fraction / 128))
    rounded = round_stochastically(value, torch.tensor(1), 0)
    assert set(rounded.unique().tolist()) <= {-1, -(1 + 1 / 128)}
    assert (rounded != -1).double().mean() == pytest.approx(fraction, abs=0.005)


def test_stochastic_rounding_keeps_special_values():
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    value = torch.cat([nans, torch.tensor([math.inf, -math.inf, 0.0])]).repeat(99)
    rounded = round_stochastically(value, torch.tensor(1), 0)
    torch.testing.assert_close(rounded.float(), value, rtol=0, atol=0, equal_nan=True)


def test_seeds_streams_and_neighbours_are_independent():
    value, generator = torch.full((100_000,), 1 + 1 / 256), torch.get_rng_state()
    draws = [
        round_stochastically(value, torch.tensor(seed), stream).double()
        for seed in (0, 1, -1)
        for stream in (0, 1, 2)
    ]
    correlation = torch.stack([*draws, draws[0].roll(1), draws[0].roll(256)]).corrcoef()
    assert (correlation - torch.eye(11)).abs().max() < 0.015
    assert torch.equal(torch.get_rng_state(), generator)
