import math

import pytest
import torch

from halfwise import kernels
from halfwise.kernels import _dispatch, dropout
from halfwise.kernels.dropout import apply_mask, dropout_mask


@pytest.fixture(params=kernels.instruction_sets())
def native(request):
    return _dispatch._usable[request.param]


def advanced(words):
    generator = torch.Generator().manual_seed(7)
    torch.empty(words, dtype=torch.int32).random_(9, generator=generator)
    return generator


def empty_mask(*shape):
    return torch.empty(shape, dtype=torch.bool)


def test_the_native_stream_is_the_generators(native):
    # An element takes two words. The state has 624, and eight states are made at a time.
    counts = [1, 2, 311, 312, 313, 624, 2495, 2496, 2497, 2807, 2808, 2809, 4992, 7801]
    for words in 0, 1, 2, 311, 621, 622, 623, 624, 625, 1247:
        for count in counts:
            ours, theirs, mask = advanced(words), advanced(words), empty_mask(count)
            assert dropout._draw(native, mask, 0.6, ours)
            # These are `bernoulli_`'s numbers, except where it takes them from MKL.
            assert torch.equal(mask, torch.rand(count, dtype=torch.float64, generator=theirs) < 0.6)
            assert torch.equal(ours.get_state(), theirs.get_state())


def test_every_bit_of_the_chance_counts(native):
    numbers = torch.rand(40, dtype=torch.float64, generator=advanced(0))
    for number in numbers.tolist():
        for chance in math.nextafter(number, 0), number, math.nextafter(number, 1):
            mask = empty_mask(40)
            assert dropout._draw(native, mask, chance, advanced(0))
            assert torch.equal(mask, numbers < chance)


def assert_draws_as_stock(make_mask, chance):
    results = []
    for draw in (dropout.draw_mask, torch.Tensor.bernoulli_):
        torch.manual_seed(3)
        # This leaves a spare normal number in the state, and an odd position.
        torch.randn(1, dtype=torch.float64), torch.rand(1)
        mask = make_mask()
        assert draw(mask, chance) is mask
        results.append((mask, torch.get_rng_state(), torch.randn(3, dtype=torch.float64)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("chance", [0, 1e-300, 0.1, 0.9, 1 - 2**-53, 1])
def test_the_mask_and_the_generator_are_as_after_bernoulli(any_kernels, chance):
    for count in 0, 5, 2047, 2048, 40_001:
        assert_draws_as_stock(lambda count=count: empty_mask(count), chance)


@pytest.mark.parametrize(
    "view",
    [
        lambda mask: mask.permute(2, 0, 1),
        lambda mask: mask.transpose(0, 1)[:, None],
        lambda mask: mask[1:],
        lambda mask: mask[:, ::2],
        lambda mask: mask.as_strided((1, 70, 1, 50), (3, 1, 999, 70)),
    ],
)
def test_masks_in_any_layout(any_kernels, view):
    assert_draws_as_stock(lambda: view(empty_mask(11, 20, 31)), 0.5)


def test_a_large_mask_is_drawn_natively_where_the_streams_agree(native):
    agree, before = dropout._draws_as_torch_does(native), kernels.native_calls()
    with kernels.use(native.name):
        dropout.draw_mask(empty_mask(2048), 0.5)
    assert kernels.native_calls() == before + agree


def test_numbers_drawn_meanwhile_are_not_drawn_again(native):
    generator = advanced(0)

    class Interrupted:
        def draw_mask(self, *arguments):
            native.draw_mask(*arguments)
            torch.rand(1, generator=generator)

    assert not dropout._draw(Interrupted(), empty_mask(9), 0.5, generator)
    assert torch.equal(generator.get_state(), advanced(1).get_state())


def test_one_rounding(backend, dtype, assert_rounded):
    # Vectors, packs, runs of 512, and tasks.
    for count in 1, 3, 16, 63, 64, 83, 511, 512, 513, 16_384 + 595:
        x, keep = torch.randn(count).to(dtype), torch.rand(count) < 0.7
        out = apply_mask(x, keep, 1 / 0.7)
        assert out.dtype == dtype
        assert_rounded(out, x.double() * keep / 0.7, units=1)


def test_nan_and_inf_are_as_in_stock_dropout(backend, dtype):
    x = torch.tensor([math.nan, math.inf, -math.inf, torch.finfo(dtype).max, -1], dtype=dtype)
    x, keep = x.repeat(14), torch.arange(70) % 2 == 0
    expected = (x.float() * (keep * 2.0)).to(dtype)
    out = apply_mask(x, keep, 2.0)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(3, 5, 7), (1, 9, 1)])
def test_strides(any_kernels, dtype, restrided, shape):
    values = torch.randn(shape).to(dtype)
    for keep in restrided(torch.rand(shape) < 0.5):
        for x in *restrided(values), values._neg_view():
            assert torch.equal(apply_mask(x, keep, 2.0), x * keep * 2)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_no_dimensions_or_no_elements(any_kernels, shape):
    x = torch.randn(shape).half()
    assert torch.equal(apply_mask(x, dropout.draw_mask(empty_mask(*shape), 1), 2.0), 2 * x)


def test_bad_arguments(any_kernels):
    x, keep = torch.randn(4000).half(), empty_mask(4000)
    for arguments in (x, 0.5), (keep, -0.1), (keep, 1.1), (keep, math.nan):
        with pytest.raises(ValueError, match="a chance is from 0 to 1"):
            dropout.draw_mask(*arguments)
    for arguments in (x.double(), keep), (x, x), (x, keep[:1]), (x[:1], keep):
        with pytest.raises(ValueError, match="boolean tensor of its shape"):
            apply_mask(*arguments, 2.0)


def test_thread_count(same_on_any_threads):
    x, keep = torch.randn(100_003).bfloat16(), torch.rand(100_003) < 0.5
    same_on_any_threads(lambda: apply_mask(x, keep, 1.1))


@pytest.mark.parametrize("count", [1, 15, 513, 100_003])
def test_a_seeded_mask_is_the_same_on_every_kernel(backend, count):
    seed = torch.tensor(-(2**61) + 12345)
    with kernels.use("reference"):
        expected = dropout_mask(seed, count, 0.7)
    assert torch.equal(dropout_mask(seed, count, 0.7), expected)
    assert dropout_mask(seed, count, 1.0).all()
    assert not dropout_mask(seed, count, 0.0).any()
