"""Indexing on our kernel picks what stock picks, and fails as stock fails."""

import pytest
import torch
from hypothesis import given, settings, strategies as st
from rounding import worst_roundings

import halfwise as hw
from halfwise import kernels

PARTS = st.sampled_from(
    [
        *[None, ..., 1, -1, True, slice(None), slice(1, None), slice(0, 0), [0, 0, -1], [7]],
        *map(torch.tensor, [1, [2, 2, 0], [[0], [-3]], [1, 1], [True, False, True], [-4]]),
        torch.zeros(0, dtype=torch.long),
        torch.tensor([1, 1, 1], dtype=torch.int32),
    ]
)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(PARTS, min_size=1, max_size=4).filter(lambda key: sum(p is ... for p in key) < 2))
def test_any_key(key):
    x = torch.arange(81.0).view(3, 3, 3, 3).half().requires_grad_()
    try:
        expected = x[tuple(key)]
    except IndexError:
        with pytest.raises(IndexError), hw.autocast("fp16"):
            x[tuple(key)]
        return
    with hw.autocast("fp16"):
        actual = x[tuple(key)]
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(y, x, y.detach())[0] for y in (actual, expected)))


@pytest.mark.parametrize(
    "op",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i],
        lambda x, i: x.index_select(1, i),
        lambda x, i: x.index_add(0, i, x),
        lambda x, i: x.clone().index_add_(0, i, x),
    ],
)
def test_runs_on_the_embedding_kernel(op, half):
    x, before = torch.ones(4, 4, dtype=half, requires_grad=True), kernels.native_calls()
    with hw.autocast(half):
        op(x, torch.tensor([0, 0, 1, 3])).mul_(2).sum().backward()
    assert kernels.native_calls() == before + 1


@pytest.mark.parametrize("source_type", [torch.float16, torch.float32])
def test_a_few_additions_to_a_large_table(source_type):
    index = torch.tensor([7, 90, 7, 7])

    def add(table, source):
        return table.clone().index_add_(0, index, source, alpha=3)

    inputs, mixed = (torch.randn(99, 40), torch.randn(4, 40)), [1] * (source_type == torch.float32)
    assert max(worst_roundings(add, inputs, torch.half, hw.autocast("fp16"), mixed)) < 1.5


@pytest.mark.parametrize("size", [4, 40])
@pytest.mark.parametrize("bad", [40, -1])
def test_a_bad_index_changes_nothing(bad, size):
    x = torch.zeros(size, 2).half()
    with pytest.raises((IndexError, RuntimeError), match="out of"), hw.autocast("fp16"):
        x.index_add_(0, torch.tensor([0, bad]), torch.ones(2, 2))
    assert not x.any()


def test_views_stay_views(half):
    x = torch.ones(8, dtype=half, requires_grad=True)
    with hw.autocast(hw.Policy(half, accumulate="float64")):
        views = x[0:], x[torch.tensor(0)], x.unfold(0, 4, 1), x.unfold(0, 4, 4), x.expand(2, 8)
    assert {view.data_ptr() for view in views} == {x.data_ptr()}
