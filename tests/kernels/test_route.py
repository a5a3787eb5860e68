import math

import pytest
import torch

from halfwise import kernels
from halfwise.kernels.take import route_rows


def problem(dtype, count, width, size=12):
    table, sources = torch.randn(30, width).to(dtype), torch.randint(30, (count,))
    # Row 1 gets half of the terms, and the last row gets none.
    targets = torch.randint(size - 1, (count,)).masked_fill(torch.rand(count) < 0.5, 1)
    return [table, sources, targets, torch.randn(count), size]


@pytest.fixture
def check(assert_rounded):
    def check(table, sources, targets, factors, size):
        out = route_rows(table, sources, targets, factors, size)
        terms = table.double().index_select(0, sources)
        terms = terms if factors is None else terms * factors.double()[:, None]
        zeros = terms.new_zeros(size, table.shape[1])
        exact, scale = (zeros.index_add(0, targets, each) for each in (terms, terms.abs()))
        assert out.dtype == table.dtype
        # The reference adds a row's terms in one run.
        assert_rounded(out, exact, units=32 if kernels.active() == "reference" else 16, scale=scale)

    return check


@pytest.mark.parametrize("weighted", [False, True])
def test_one_rounding(backend, dtype, check, weighted):
    # Rows go in eight vectors, then four, then one. A row with many terms is summed in pieces.
    for width in 1, 3, 7, 16, 19, 32, 55, 64, 111, 128, 213:
        for count in 1, 40, 1500:
            table, sources, targets, factors, size = problem(dtype, count, width)
            check(table, sources, targets, factors if weighted else None, size)


def test_long_sums_do_not_drift(backend, half):
    zeros, factors = torch.zeros(100_000, dtype=torch.int64), torch.full((100_000,), 0.1)
    out = route_rows(torch.ones(1, 17, dtype=half), zeros, zeros, factors, 1)
    assert (out == torch.tensor(10_000, dtype=half)).all()


def test_more_targets_than_one_pass_sorts(backend, check):
    check(*problem(torch.float16, 300, 2, size=70_000))


def test_float64_keeps_its_precision(any_kernels):
    table, sources, targets, factors, size = problem(torch.float64, 40, 3)
    table /= 3
    exact = table.new_zeros(size, 3).index_add(0, targets, table[sources] * factors[:, None])
    out = route_rows(table, sources, targets, factors, size)
    torch.testing.assert_close(out, exact, rtol=0, atol=1e-13)


@pytest.mark.parametrize("width", [3, 213])
def test_nan_and_inf_reach_only_their_targets(backend, dtype, check, width):
    table = torch.randn(4, width).to(dtype)
    table[0], table[1, 0], table[2, -1] = math.nan, math.inf, -math.inf
    sources, targets = torch.tensor([[1, 3, 1, 2, 2, 3, 3], [0, 0, 1, 2, 2, 3, 4]])
    check(table, sources, targets, torch.tensor([1, 1, 0, 1, -1, math.nan, 2]), 6)


@pytest.mark.parametrize("width", [1, 19])
def test_strides_and_types(backend, dtype, check, restrided, width):
    table, sources, targets, factors, size = problem(dtype, 40, width)
    for view in restrided(table):
        check(view, sources, targets, factors, size)
    for lists in zip(*map(restrided, (sources, targets, factors)), strict=True):
        check(table, *lists, size)
    check(table, sources.int(), targets.int(), factors.to(dtype), size)


def test_negative_views(any_kernels, check):
    table, sources, targets, factors, size = problem(torch.float16, 40, 5)
    check(table._neg_view(), sources, targets, factors, size)
    check(table, (-sources)._neg_view(), targets, factors, size)
    check(table, sources, targets, factors._neg_view(), size)


def test_no_elements(any_kernels, check):
    check(*problem(torch.float16, 0, 5))
    check(*problem(torch.float16, 9, 0))
    check(*problem(torch.float16, 0, 5)[:4], 0)


@pytest.mark.parametrize(("which", "index"), [(1, 30), (1, -1), (1, 1 << 40), (2, 12), (2, -13)])
def test_an_index_out_of_range(any_kernels, which, index):
    arguments = problem(torch.float16, 40, 5)
    arguments[which][17] = index
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        route_rows(*arguments)


def test_bad_arguments(any_kernels):
    good = table, sources, targets, factors, _ = problem(torch.float16, 40, 5)
    for i, error, message, values in [
        (0, ValueError, "must be a matrix", [table[0], table[None], table[0, 0]]),
        (0, TypeError, "floating point, not int64", [table.long()]),
        (0, IndexError, "size 0", [table[:0]]),
        (1, ValueError, "of one length", [sources[1:], sources[None]]),
        (1, TypeError, "int32 or int64", [factors]),
        (2, ValueError, "of one length", [targets[1:]]),
        (2, TypeError, "int32 or int64", [targets.short()]),
        (3, ValueError, "of one length", [factors[:1]]),
        (4, ValueError, "negative", [-1]),
    ]:
        for value in values:
            with pytest.raises(error, match=message):
                route_rows(*good[:i], value, *good[i + 1 :])


@pytest.mark.parametrize("width", [3, 77])
def test_thread_count(same_on_any_threads, width):
    arguments = problem(torch.float32, 30_000, width, size=500)
    same_on_any_threads(lambda: route_rows(*arguments))
