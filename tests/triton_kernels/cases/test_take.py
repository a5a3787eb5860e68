# ruff: noqa: F401, F811
import pytest
import torch
from cpu_cases.test_take import (
    check,
    exact,
    skewed,
    test_any_dim,
    test_bad_arguments,
    test_empty,
    test_every_half_value_survives,
    test_modes_and_padding,
    test_nan_and_inf_stay_in_their_rows,
    test_negative_view,
    test_strides,
    test_sums_are_rounded_once,
    test_table_that_takes_several_sorting_passes,
)

from halfwise import kernels
from halfwise.kernels.take import gpu as take, take_backward


@pytest.fixture
def short_tiles(launches, monkeypatch):
    """Make a tile 16 slices of 32 elements."""
    monkeypatch.setattr(take, "TILE", 512)
    monkeypatch.setattr(take, "WIDEST", 32)


@pytest.mark.parametrize("hits", [15, 16, 17, 32])
def test_segments_that_end_at_or_near_the_end_of_a_tile(backend, short_tiles, check, hits):
    check(torch.randn(3 * hits, 33), torch.arange(3).repeat(hits), 4, 0)


def test_a_long_sum_does_not_drift(backend, check):
    check(torch.full((20_000, 1), 0.1), torch.ones(20_000, dtype=torch.int64), 3, 0)


def test_float64_falls_back(launches):
    grad, index = torch.randn(30, 3, dtype=torch.float64), skewed(30, 4)
    actual = take_backward(grad, index, 4, 0)
    torch.testing.assert_close(actual, exact(grad, index, 4, 0), rtol=0, atol=1e-13)
    assert not launches


@pytest.mark.parametrize("padding", [None, 0, 3])
def test_one_row_with_most_hits_takes_several_rounds(launches, short_tiles, padding):
    index = torch.where(torch.rand(200) < 0.8, 3, torch.randint(70, (200,)))
    grad = torch.randint(-8, 9, (200, 32)).float()
    expected = torch.zeros(70, 32).index_add_(0, index, grad)
    if padding is not None:
        expected[padding] = 0
    assert torch.equal(take_backward(grad, index, 70, 0, padding_idx=padding), expected)
    assert launches.count("_sum_segments") == 3
