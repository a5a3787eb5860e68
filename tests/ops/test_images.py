"""Convolution and max pooling on the CPU."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops.stand_ins import HALF, assert_like_stock, leaves, nodes

import halfwise as hw
from halfwise.ops import _images

pytestmark = pytest.mark.usefixtures("fast_paths")


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(_images, "_gains", lambda rank, input, _: input.dim() == rank + 2)


def convolve(x, weight, bias=None, **options):
    return getattr(F, f"conv{weight.dim() - 2}d")(input=x, weight=weight, bias=bias, **options)


def is_ours(*tensors, **options):
    with hw.autocast():
        return "_Convolution" in nodes(convolve(*leaves(tensors, HALF), **options))


def last(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


CONVOLUTIONS = {
    "1-D": ((2, 8, 20), (6, 8, 5), {"padding": 2}),
    "3-D": ((2, 4, 5, 6, 7), (6, 4, 3, 3, 3), {"padding": (1, 0, 1)}),
    "strided": ((2, 8, 9, 7), (6, 8, 3, 3), {"stride": [2], "padding": 1}),
    "dilated": ((2, 8, 9, 7), (6, 8, 3, 2), {"dilation": (2, 3)}),
    "grouped": ((2, 8, 9, 7), (6, 4, 3, 3), {"groups": np.int64(2)}),
    "depthwise": ((2, 8, 9, 7), (8, 1, 3, 3), {"groups": 8}),
    "1x1": ((2, 8, 9, 7), (6, 8, 1, 1), {}),
    "one channel in": ((2, 1, 9, 7), (6, 1, 3, 3), {}),
    "one channel out": ((2, 8, 9, 7), (1, 8, 3, 3), {}),
    "one pixel out": ((1, 8, 3, 3), (6, 8, 3, 3), {}),
}


@pytest.mark.parametrize(("x", "weight", "options"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_convolutions(x, weight, options, at_any_size):
    inputs = [torch.randn(x), torch.randn(weight), torch.randn(weight[0])]
    assert_like_stock(functools.partial(convolve, **options), inputs, "_Convolution", roundings=1.5)


LEFT_TO_STOCK = {
    "same": (lambda: [torch.randn(2, 8, 9, 7), torch.randn(6, 8, 3, 3)], {"padding": "same"}),
    "NumPy": (lambda: [torch.randn(2, 8, 9), torch.randn(6, 8, 3)], {"stride": np.int64(2)}),
    "unbatched": (lambda: [torch.randn(8, 9, 7), torch.randn(6, 8, 3, 3)], {}),
    "channels-last input": (lambda: [last(2, 8, 9, 7), torch.randn(6, 8, 3, 3)], {}),
    "channels-last 1x1": (lambda: [torch.randn(2, 8, 9, 7), last(6, 8, 1, 1)], {}),
    "channels-last depthwise": (lambda: [torch.randn(2, 8, 9, 7), last(8, 1, 3, 3)], {"groups": 8}),
    # Channels-last, this one crashes.
    "all padding": (
        lambda: [torch.randn(1, 3, 6, 1), torch.randn(8, 3, 1, 1)],
        {"stride": 2, "padding": 1, "dilation": 2},
    ),
}


@pytest.mark.parametrize(("make", "options"), LEFT_TO_STOCK.values(), ids=LEFT_TO_STOCK)
def test_convolutions_that_are_left_to_the_stock_op(make, options, at_any_size):
    assert not is_ours(*make(), **options)
    assert_like_stock(functools.partial(convolve, **options), make())


def test_only_large_images_run_channels_last():
    assert is_ours(torch.randn(1, 16, 128, 128), torch.randn(16, 16, 3, 3))
    assert is_ours(torch.randn(16, 256, 64).mT, torch.randn(64, 64, 3))
    assert not is_ours(torch.randn(16, 64, 256), torch.randn(64, 64, 3))
    assert not is_ours(torch.randn(1, 256, 4, 4), torch.randn(256, 256, 3, 3))
    assert not is_ours(torch.randn(1, 1, 512, 512), torch.randn(16, 1, 3, 3))


NARROW = {
    "1-D": (lambda x, w: F.conv1d(x, w, None, 3, 2), (2, 20, 2), (8, 20, 5)),
    "2-D": (lambda x, w: F.conv2d(x, w, stride=2, padding=1), (2, 20, 7, 1), (8, 20, 3, 3)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1), (2, 8, 4, 1), (8, 20, 3, 3)),
}


@pytest.mark.parametrize(("fn", "x", "weight"), NARROW.values(), ids=NARROW)
def test_an_image_narrower_than_the_stride_has_a_sound_weight_gradient(fn, x, weight, at_any_size):
    for _ in range(5):
        # The stock bfloat16 kernel reads whatever was in its scratch memory.
        litter = [torch.full((4**power,), torch.nan) for power in range(3, 10)]
        del litter
        assert_like_stock(fn, [torch.randn(x), torch.randn(weight)])


POOLS = {
    "functional": lambda x: F.max_pool2d(x, 3, 2, 1),
    "torch": lambda x: torch.max_pool2d(input=x, kernel_size=[3], stride=[1]),
    "oblong": lambda x: F.max_pool2d(x, (3, 2), (2, 1), (0, 1)),
    "channels-last": lambda x: F.max_pool2d(x.contiguous(memory_format=torch.channels_last), 3, 2),
    "transposed": lambda x: F.max_pool2d(x.mT, 3, 2),
    "ties": lambda x: F.max_pool2d(x.relu(), 3, 1, 1),
}


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_max_pooling(pool, half):
    assert_like_stock(pool, [torch.randn(2, 19, 12, 11)], "_MaxPool", half)


@pytest.mark.parametrize("options", [{"ceil_mode": True}, {"dilation": 2}], ids=str)
def test_pooling_that_is_left_to_the_stock_op(options):
    assert_like_stock(lambda x: F.max_pool2d(x, 3, 2, **options), [torch.randn(2, 19, 12, 11)])


@pytest.mark.parametrize("arguments", [(3, 0), (3, 2, 2), (13, 2), (3, -1)], ids=str)
def test_bad_pooling_raises(arguments):
    with hw.autocast(), pytest.raises(RuntimeError):
        F.max_pool2d(*leaves([torch.randn(2, 19, 12, 11)], HALF), *arguments)
