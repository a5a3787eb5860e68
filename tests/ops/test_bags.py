"""`embedding_bag` on the CPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops.stand_ins import HALF, assert_like_stock, assert_near, gradients, leaves, nodes

import halfwise as hw

IDS = torch.tensor([4, 0, 0, 2, 4, 4, 1, 3, 0])
STARTS = torch.tensor([0, 0, 1, 3, 3, 9])
BAGS = {
    "rows": (IDS.view(3, 3), {}),
    "empty bags": (IDS, {"offsets": STARTS}),
    "int32": (IDS.int(), {"offsets": STARTS.int()}),
    "last offset": (IDS, {"offsets": STARTS, "include_last_offset": True}),
    "padding": (IDS, {"offsets": STARTS, "padding_idx": 0}),
    "padding from the end": (IDS.view(3, 3), {"padding_idx": np.int64(-1)}),
    "only padding": (IDS.view(3, 3) * 0, {"padding_idx": 0}),
}


@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
@pytest.mark.parametrize(("ids", "options"), BAGS.values(), ids=BAGS)
def test_bags(ids, options, mode, half):
    factors = torch.randn(ids.shape).to(half)

    def fn(table):
        weighted = {"mode": "sum", "per_sample_weights": factors.to(table.dtype)}
        rest = weighted if mode == "weighted" else {"mode": mode}
        return F.embedding_bag(ids, table, **options, **rest)

    assert_like_stock(fn, [torch.randn(5, 20)], "_Route", half)


def test_learned_factors_and_maxima_still_run():
    def weighted(table, factors):
        return F.embedding_bag(IDS, table, STARTS, mode="sum", per_sample_weights=factors)

    assert_like_stock(weighted, [torch.randn(5, 20), torch.randn(9)])
    assert_like_stock(lambda t: F.embedding_bag(IDS, t, STARTS, mode="max"), [torch.randn(5, 20)])


def test_a_large_float32_table_stays_float32():
    table = torch.randn(1 << 14, 16, requires_grad=True)
    with hw.autocast():
        output = F.embedding_bag(IDS, table, STARTS)
    exact = F.embedding_bag(IDS, table.double(), STARTS)
    assert "_Route" in nodes(output)
    found, expected = ([y, *gradients([y], [table])] for y in (output, exact))
    assert_near(found, expected, torch.float32, roundings=4)


BAD = {
    "row": (IDS + 1, {}),
    "negative row": (IDS - 1, {}),
    "first offset": (IDS, {"offsets": STARTS[2:]}),
    "padding": (IDS, {"padding_idx": 5}),
    "fractional padding": (IDS, {"padding_idx": 1.5}),
    "integer factors": (IDS, {"mode": "sum", "per_sample_weights": IDS}),
    "weighted mean": (IDS, {"per_sample_weights": IDS.to(HALF)}),
    "offsets for rows": (IDS.view(3, 3), {}),
}


@pytest.mark.parametrize(("ids", "options"), BAD.values(), ids=BAD)
def test_bad_bags_get_the_stock_error(ids, options):
    (table,), options = leaves([torch.randn(5, 20)], HALF), {"offsets": STARTS} | options
    errors = AssertionError, IndexError, RuntimeError, TypeError, ValueError
    with pytest.raises(errors) as stock:
        F.embedding_bag(ids, table, **options)
    with hw.autocast(), pytest.raises(stock.type):
        F.embedding_bag(ids, table, **options)
