import pytest
import torch

from halfwise.kernels.transpose import channels_first, channels_last

# Squares have sides of 8 or 32, and the last block of 64 takes what is left over.
SIDES = [2, 7, 8, 9, 31, 32, 33, 64, 127, 128, 197]


def any_bits(*shape):
    return torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16)


def check(images):
    last = channels_last(images)
    first = channels_first(last)
    assert last.movedim(1, -1).is_contiguous()
    assert first.is_contiguous()
    for result in last, first, channels_first(images):
        assert result.dtype == images.dtype
        assert torch.equal(result, images)


def test_every_value_arrives(backend):
    for channels in SIDES:
        for pixels in SIDES:
            check(any_bits(2, channels, 1, pixels))


@pytest.mark.parametrize("shape", [(1, 3, 5, 7), (2, 9, 3, 4, 5), (900, 3, 3, 3), (1, 3, 99, 99)])
def test_the_bits_of_nan_are_kept(backend, half, shape):
    bits = any_bits(*shape)
    last = channels_last(bits.view(half))
    for result in last, channels_first(last):
        assert torch.equal(result.view(torch.int16), bits)


@pytest.mark.parametrize("shape", [(2, 9, 3, 4), (1, 9, 1, 8), (2, 1, 3, 4), (2, 9, 1, 1)])
def test_strides_and_types(any_kernels, dtype, restrided, shape):
    images = torch.randn(shape).to(dtype)
    for view in images, images._neg_view(), *restrided(images):
        check(view)


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5)])
def test_no_elements(any_kernels, shape):
    check(any_bits(*shape))


def test_nothing_is_copied_without_need(any_kernels):
    first = any_bits(2, 3, 4, 5)
    last = first.contiguous(memory_format=torch.channels_last)
    assert channels_first(first) is first
    assert channels_last(last) is last


@pytest.mark.parametrize("shape", [(2, 197, 15, 15), (999, 9, 3, 3)])
def test_thread_count(same_on_any_threads, shape):
    images = any_bits(*shape)
    same_on_any_threads(lambda: check(images))
