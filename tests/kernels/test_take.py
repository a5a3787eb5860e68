import math

import pytest
import torch

from halfwise.kernels.take import add_slices, take_backward
from halfwise.kernels.take.index import resolve_index


def exact(grad, index, size, dim):
    shape = list(grad.shape)
    shape[dim] = size
    return torch.zeros(shape, dtype=torch.float64).index_add_(dim, index, grad.detach().double())


@pytest.fixture
def check(assert_rounded):
    def run(grad, index, size, dim, units=8):
        actual = take_backward(grad, index, size, dim)
        assert (actual.dtype, actual.requires_grad) == (grad.dtype, False)
        scale = exact(grad.abs(), index, size, dim)
        assert_rounded(actual, exact(grad, index, size, dim), units=units, scale=scale)

    return run


def skewed(count, size):
    return (torch.rand(count) ** 8 * size).long().clamp(max=size - 1)


@pytest.mark.parametrize("width", [1, 3, 5, 8, 17, 64, 131, 300])
def test_sums_are_rounded_once(backend, dtype, check, width):
    for count, size in [(1, 1), (50, 7), (1500, 41), (40, 1000)]:
        check(torch.randn(count, width).to(dtype), skewed(count, size), size, 0)


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_any_dim(backend, dtype, check, dim):
    shape = [3, 4, 19]
    shape[dim] = 900
    check(torch.randn(shape).to(dtype), skewed(900, 11), 11, dim)


@pytest.mark.parametrize("hits", [255, 256, 257, 512, 513])
def test_rows_at_the_length_that_is_cut_into_pieces(backend, check, hits):
    index = torch.arange(5).repeat(hits)
    check(torch.randn(5 * hits, 9), index, 6, 0)


def test_table_that_takes_several_sorting_passes(backend, check):
    index = torch.randint(300_000, (40,)).repeat(2)
    check(torch.randn(80).bfloat16(), index, 300_000, 0)


def test_strides(backend, dtype, check):
    base = torch.randn(60, 60).to(dtype).requires_grad_()
    index = torch.randint(9, (60,), dtype=torch.int32)[::2]
    for grad in (base[::2], base[:30, 1::2], base.T[:30], base[0].expand(30, 60), base[:30, 7]):
        check(grad, index, 9, 0)
    check(base[0, 0].expand(30, 5), index, 9, 0)


def test_negative_view(any_kernels, check):
    grad = torch.randn(20, 9, dtype=torch.complex64).conj().imag
    assert grad.is_neg()
    check(grad, skewed(20, 4), 4, 0)


@pytest.mark.parametrize("width", [1, 5])
def test_millions_of_hits_on_one_row(backend, check, width):
    grad = torch.full((1, width), 0.1).bfloat16().expand(2_000_000, width)
    actual = take_backward(grad, torch.ones(2_000_000, dtype=torch.int64), 3, 0)
    assert torch.equal(actual[1], (grad[0].double() * 2_000_000).bfloat16())
    check(torch.rand(200_000, width), torch.ones(200_000, dtype=torch.int64), 3, 0)


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize(
    ("mode", "index", "rows"),
    [
        ("raise", [-4, -1, 0, 3], [0, 3, 0, 3]),
        ("clip", [-(2**63), -1, 2, 4, 2**63 - 1], [0, 0, 2, 3, 3]),
        ("wrap", [-(2**63), -5, -1, 4, 2**63 - 1], [0, 3, 3, 0, 3]),
    ],
)
def test_modes_and_padding(backend, mode, index, rows, width):
    index, rows = torch.tensor(index), torch.tensor(rows)
    assert torch.equal(resolve_index(index[None], 4, mode), rows[None])
    grad = torch.randint(9, (len(rows), width)).half()
    expected = exact(grad, rows, 4, 0).half()
    assert torch.equal(take_backward(grad, index, 4, 0, mode=mode), expected)
    grad[rows == 3], expected[3] = math.nan, 0
    for padding in (3, -1):
        actual = take_backward(grad, index, 4, 0, mode=mode, padding_idx=padding)
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("bad", [4, -5, 2**62, -(2**63)])
def test_index_out_of_range(backend, bad, width):
    index = torch.tensor([0, bad, 1])
    with pytest.raises(IndexError, match=f"index {bad} .* size 4"):
        take_backward(torch.ones(3, width), index, 4, 0)
    with pytest.raises(IndexError, match=f"index {bad} .* size 4"):
        resolve_index(index, 4, "raise")


def test_every_half_value_survives(backend):
    for dtype in (torch.float16, torch.bfloat16):
        grad = torch.arange(-(2**15), 2**15).short().view(dtype).view(2, -1)
        actual = take_backward(grad, torch.arange(2), 2, 0)
        torch.testing.assert_close(actual, grad, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [1, 20])
def test_nan_and_inf_stay_in_their_rows(backend, dtype, width):
    grad = torch.tensor([math.nan, 1, math.inf, 1, math.inf, -math.inf, 2]).to(dtype)
    index = torch.tensor([0, 0, 1, 1, 2, 2, 3])
    actual = take_backward(grad[:, None].expand(7, width), index, 5, 0)
    expected = torch.tensor([math.nan, math.inf, math.nan, 2, 0]).to(dtype)
    torch.testing.assert_close(actual, expected[:, None].expand(5, width), equal_nan=True)


@pytest.mark.parametrize(("shape", "size"), [((0, 3), 4), ((0, 3), 0), ((2, 0), 4)])
def test_empty(any_kernels, dtype, shape, size):
    index = torch.zeros(shape[0], dtype=torch.int64)
    actual = take_backward(torch.ones(shape, dtype=dtype), index, size, 0)
    assert torch.equal(actual, torch.zeros(size, shape[1], dtype=dtype))


def test_float64(any_kernels):
    grad, index = torch.randn(30, 3, dtype=torch.float64), skewed(30, 4)
    assert torch.equal(take_backward(grad, index, 4, 0), exact(grad, index, 4, 0))


def test_bad_arguments(any_kernels):
    grad, index = torch.ones(3, 2), torch.zeros(3, dtype=torch.int64)
    with pytest.raises(ValueError, match="shape"):
        take_backward(grad, index, 4, 1)
    with pytest.raises(IndexError, match="dim 2"):
        take_backward(grad, index, 4, 2)
    with pytest.raises(IndexError, match="size 0"):
        take_backward(grad, index, 0, 0, mode="wrap")
    with pytest.raises(IndexError, match="padding_idx"):
        take_backward(grad, index, 4, 0, padding_idx=4)
    with pytest.raises(TypeError, match="int32 or int64"):
        take_backward(grad, index.short(), 4, 0)
    with pytest.raises(ValueError, match="Did you mean 'clip'"):
        take_backward(grad, index, 4, 0, mode="clamp")


@pytest.mark.parametrize(
    ("shape", "dim"), [((9000, 37), 0), ((400_000,), 0), ((40, 3000), 1), ((3, 5000, 9), 1)]
)
def test_thread_count(same_on_any_threads, shape, dim):
    grad, index = torch.randn(shape), skewed(shape[dim], 500)
    same_on_any_threads(lambda: take_backward(grad, index, 500, dim))


@pytest.mark.parametrize("count", [3, 700])
@pytest.mark.parametrize("shape", [(5,), (900, 3), (5, 21), (2, 5, 150)], ids=str)
def test_add_slices_rounds_once(shape, count, dtype, backend, assert_rounded):
    dim = max(0, len(shape) - 2)
    base = torch.randn(shape[::-1]).to(dtype).permute(*reversed(range(len(shape))))
    source = torch.randn(*shape[:dim], count, *shape[dim + 1 :]).to(dtype)
    index = torch.randint(2, (count,)) * 3
    exact = base.double().index_add(dim, index, source.double(), alpha=-0.75)
    scale = base.double().abs().index_add(dim, index, source.double().abs())
    assert_rounded(add_slices(base, source, index, dim, -0.75), exact, units=8, scale=scale)
