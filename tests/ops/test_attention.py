"""Attention on the CPU."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from ops.stand_ins import HALF, assert_like_stock, assert_near
from torch.nn.attention import SDPBackend, sdpa_kernel

import halfwise as hw

attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _without_matrix_tiles(fast_paths, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", "widened")


def heads(*shape):
    """Return a tensor laid out as a projection leaves it: rows outside heads."""
    return torch.randn(shape).transpose(-2, -3).contiguous().transpose(-2, -3)


def inputs(query=(2, 4, 5, 8), key=(2, 4, 7, 8), value=None):
    return [heads(*query), heads(*key), heads(*value or key)]


CALLS = {
    "plain": (inputs, {}),
    "causal, more keys": (inputs, {"is_causal": True}),
    "causal, fewer keys": (lambda: inputs(key=(2, 4, 3, 8)), {"is_causal": True}),
    "one query": (lambda: inputs(query=(2, 4, 1, 8)), {}),
    "no scale": (inputs, {"scale": 0}),
    "negative scale": (inputs, {"scale": -0.5}),
    "grouped heads": (lambda: inputs(key=(2, 2, 7, 8)), {"enable_gqa": True}),
    "one broadcast head": (lambda: inputs(key=(2, 1, 7, 8)), {}),
    "narrower values": (lambda: inputs(value=(2, 4, 7, 3)), {}),
    "unbatched": (lambda: inputs((4, 5, 8), (4, 7, 8)), {}),
    "contiguous": (lambda: [t.contiguous() for t in inputs()], {}),
    "columns apart": (lambda: [t.mT.contiguous().mT for t in inputs()], {}),
}


@pytest.mark.parametrize("chance", [0, 0.3])
@pytest.mark.parametrize(("make", "options"), CALLS.values(), ids=CALLS)
def test_calls(make, options, chance, half):
    fn = functools.partial(attend, dropout_p=chance, **options)
    assert_like_stock(fn, make(), "_Attention", half)


@pytest.mark.parametrize("is_boolean", [True, False])
@pytest.mark.parametrize("shape", [(5, 7), (1, 7), (5, 1), (4, 5, 7), (2, 1, 1, 7), (2, 4, 5, 7)])
def test_masks(shape, is_boolean):
    shown = torch.rand(shape) > 0.4
    if shape[-2] > 1:
        shown[..., 2, :] = False  # This query sees nothing.
    added = torch.randn(shape).to(HALF).masked_fill(~shown, -math.inf)

    def fn(query, key, value):
        mask = shown if is_boolean else added.to(query.dtype)
        return attend(query=query, key=key, value=value, attn_mask=mask)

    assert_like_stock(fn, inputs(), "_Attention")


def test_a_learned_mask_and_a_broadcast_batch_still_run():
    assert_like_stock(attend, [*inputs(), torch.randn(5, 7)])
    assert_like_stock(attend, inputs(key=(1, 4, 7, 8)))


def test_the_unfused_back_end_gives_a_contiguous_result():
    assert_like_stock(sdpa_kernel(SDPBackend.MATH)(attend), inputs(), "_Attention")


BAD = {
    "ungrouped heads": (lambda: inputs(key=(2, 2, 7, 8)), {}),
    "heads that do not divide": (lambda: inputs(key=(2, 3, 7, 8)), {"enable_gqa": True}),
    "widths": (lambda: inputs(key=(2, 4, 7, 6)), {}),
    "integer mask": (inputs, {"attn_mask": torch.ones(5, 7, dtype=torch.int64)}),
    "mask's shape": (inputs, {"attn_mask": torch.ones(7, 5, dtype=torch.bool)}),
    "chance": (inputs, {"dropout_p": 1.5}),
}


@pytest.mark.parametrize(("make", "options"), BAD.values(), ids=BAD)
def test_bad_calls_raise(make, options):
    with hw.autocast(), pytest.raises(RuntimeError):
        attend(*make(), **options)


@pytest.mark.parametrize("halves", [0, 1, 3])
def test_the_private_op_follows_its_inputs(halves):
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    exact = [t.to(HALF).double() for t in inputs()]
    mixed = [t.to(HALF if place < halves else torch.float32) for place, t in enumerate(exact)]
    with hw.autocast():
        output, logsumexp = flash(*mixed)
    assert output.dtype == (HALF if halves == 3 else torch.float32)
    assert logsumexp.dtype == torch.float32
    assert_near([output, logsumexp], flash(*exact), roundings=2)
