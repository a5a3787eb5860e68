"""The gradient of a batch norm of contiguous (batch, channels, plane).

A program sums over its channel, and then reads it again to write the input's gradient. A few large
channels would leave most of the device idle, so those are split: one launch sums each part, and a
second adds the parts up and writes.
"""

# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator"
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfwise.kernels._triton.launch import Launch, ceil_div, power_of_two, run
from halfwise.kernels.normalise.reference import ChannelNorm, Grads

TILE = 4096
LEAST_SPLIT = 1 << 17
_ENOUGH_CHANNELS = 128  # A large GPU has about this many multiprocessors.
_PARTS = 32
_OPTIONS = {"num_warps": 16}


def batch_backward(
    plan: ChannelNorm,
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    wanted: Sequence[bool],
) -> Grads | None:
    batch, channels = input.shape[:2]
    count = input.numel() // channels
    plane = count // batch
    parts = _PARTS if count >= LEAST_SPLIT and channels < _ENOUGH_CHANNELS else 1
    sums = rstd.new_empty((channels, 2, parts))
    if type(sums) is not Tensor:  # Under a fake tensor mode.
        return None
    likes = zip((input, rstd, rstd), wanted, strict=True)
    grads = [torch.empty_like(like) if is_wanted else None for like, is_wanted in likes]
    width = min(max(power_of_two(plane), 2), TILE)
    height, across = TILE // width, ceil_div(plane, width)
    sizes = batch, channels, plane, across, ceil_div(batch, height) * across, float(count)
    shared = (grad, input, weight, mean, rstd, *grads, sums, *sizes, plan.training, parts)
    launches = [
        Launch(_batch_backward, channels * parts, (*shared, stage, height, width), _OPTIONS)
        for stage in (("both",) if parts == 1 else ("sum", "write"))
    ]
    return grads if run(input.device, *launches) else None


@triton.jit(do_not_specialize=["batch", "channels", "across", "tiles"])
def _batch_backward(
    grad: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    by_input: tl.tensor,
    by_weight: tl.tensor,
    by_bias: tl.tensor,
    sums: tl.tensor,
    batch: tl.tensor,
    channels: tl.tensor,
    plane: tl.tensor,
    across: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    TRAINING: tl.constexpr,
    PARTS: tl.constexpr,
    STAGE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    channel, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    mean, rstd = tl.load(means + channel), tl.load(rstds + channel)
    shape = batch, channels, plane, across
    own = sums + channel * 2 * PARTS

    if STAGE == "write":
        g_sum = tl.sum(tl.load(own + tl.arange(0, PARTS)))
        gz_sum = tl.sum(tl.load(own + PARTS + tl.arange(0, PARTS)))
    else:
        gs = tl.zeros([HEIGHT, WIDTH], tl.float32)
        gzs = tl.zeros([HEIGHT, WIDTH], tl.float32)
        tile = part
        while tile < tiles:
            at, live = _places(tile, channel, shape, HEIGHT, WIDTH)
            g = tl.load(grad + at, live, 0.0).to(tl.float32)
            z = (tl.load(input + at, live, 0.0).to(tl.float32) - mean) * rstd
            gs += g
            gzs += tl.where(live, g * z, 0.0)
            tile += PARTS
        g_sum, gz_sum = tl.sum(gs), tl.sum(gzs)

    if STAGE == "sum":
        tl.store(own + part, g_sum)
        tl.store(own + PARTS + part, gz_sum)
    else:
        if by_weight is not None:
            tl.store(by_weight + channel, gz_sum, part == 0)
        if by_bias is not None:
            tl.store(by_bias + channel, g_sum, part == 0)
        if by_input is not None:
            scale = rstd if weight is None else rstd * tl.load(weight + channel)
            g_mean, gz_mean = tl.div_rn(g_sum, count), tl.div_rn(gz_sum, count)
            tile = part
            while tile < tiles:
                at, live = _places(tile, channel, shape, HEIGHT, WIDTH)
                g = tl.load(grad + at, live, 0.0).to(tl.float32)
                if TRAINING:
                    z = (tl.load(input + at, live, 0.0).to(tl.float32) - mean) * rstd
                    g = g - g_mean - z * gz_mean
                tl.store(by_input + at, (g * scale).to(by_input.dtype.element_ty), live)
                tile += PARTS


@triton.jit
def _places(
    tile: tl.tensor, channel: tl.tensor, shape: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's offsets and mask. Its rows are samples, and its columns run along a plane."""
    batch, channels, plane, across = shape
    sample = (tile // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = (tile % across).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    return (sample * channels + channel) * plane + column, (sample < batch) & (column < plane)
