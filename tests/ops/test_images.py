"""Convolution and max pooling on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from ops.stand_ins import HALF, assert_like_stock, leaves

import halfwise as hw

pytestmark = pytest.mark.usefixtures("fast_paths")


NARROW = {
    "1-D": (lambda x, w: F.conv1d(x, w, None, 3, 2), (2, 20, 2), (8, 20, 5)),
    "2-D": (lambda x, w: F.conv2d(x, w, stride=2, padding=1), (2, 20, 7, 1), (8, 20, 3, 3)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1), (2, 8, 4, 1), (8, 20, 3, 3)),
}


@pytest.mark.parametrize(("fn", "x", "weight"), NARROW.values(), ids=NARROW)
def test_an_image_narrower_than_the_stride_has_a_sound_weight_gradient(fn, x, weight):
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
