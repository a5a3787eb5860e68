import math

import pytest
import torch

from halfwise.kernels.attention import Attention, attention_backward, attention_forward

# Queries, keys, their width and the values'. Tiles are 6 rows by 1 to 4 vectors, sums go 96 words
# at a time, packing goes 64 values at a time, and queries go in blocks of 48 and chunks of 480.
SIZES = [
    (1, 1, 1, 1),
    (2, 3, 2, 5),
    (3, 16, 7, 16),
    (4, 17, 16, 33),
    (5, 47, 33, 17),
    (48, 64, 64, 64),
    (49, 65, 65, 3),
    (7, 197, 195, 70),
    (101, 50, 9, 193),
    (487, 99, 4, 6),
]


def problem(half, sizes, *, causal=False, masked=False, dropped=False, heads=(1, 2, 1)):
    (queries, keys, width, value_width), (batch, heads, shared) = sizes, heads
    plan = Attention(width**-0.5, 1.25 if dropped else 1.0, causal)
    shapes = (heads, queries, value_width), (heads, queries, width)
    shapes += (shared, keys, width), (shared, keys, value_width)
    tensors = [torch.randn(batch, *shape).to(half) for shape in shapes]
    mask = torch.randn(batch, heads, queries, keys).to(half) if masked else None
    keep = torch.rand(batch, heads, queries, keys) < 0.8 if dropped else None
    return [plan, *tensors, mask, keep]


def run(plan, grad, *inputs):
    out = attention_forward(plan, *inputs)
    return out, *attention_backward(plan, grad, *inputs)


def exact(plan, grad, query, key, value, mask, keep):
    """Return the result and the gradients in float64, and the size of the terms in each."""
    grad, *leaves = (tensor.double().requires_grad_() for tensor in (grad, query, key, value))
    group = query.shape[1] // key.shape[1]
    query, key, value = leaves[0], *(each.repeat_interleave(group, 1) for each in leaves[1:])
    scores = query @ key.mT * plan.scale + (0 if mask is None else mask)
    if plan.causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
    weights, factors = scores.softmax(-1), 1 if keep is None else keep.double() * plan.keep_scale
    out = weights * factors @ value
    results = out.detach(), *torch.autograd.grad(out, leaves, grad)
    with torch.no_grad():
        terms = grad.abs() @ value.abs().mT * factors
        terms = weights * (terms + (weights * terms).sum(-1, keepdim=True)) * abs(plan.scale)
        shared = terms.mT @ query.abs(), (weights * factors).mT @ grad.abs()
        shared = [each.unflatten(1, (-1, group)).sum(2) for each in shared]
        return results, (weights * factors @ value.abs(), terms @ key.abs(), *shared)


@pytest.fixture
def check(assert_rounded):
    def check(*arguments):
        for actual, expected, scale in zip(run(*arguments), *exact(*arguments), strict=True):
            assert actual.dtype == arguments[1].dtype
            assert_rounded(actual, expected, units=32, scale=scale)

    return check


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("extras", [False, True])
def test_one_rounding(backend, half, check, causal, extras):
    for sizes in SIZES:
        check(*problem(half, sizes, causal=causal, masked=extras, dropped=extras))


def test_a_causal_diagonal_crosses_chunks(backend, half, check):
    check(*problem(half, (490, 500, 3, 2), causal=True, heads=(1, 1, 1)))


@pytest.mark.parametrize("heads", [(2, 3, 3), (3, 6, 2)])
def test_batches_and_shared_heads(backend, half, check, heads):
    check(*problem(half, (7, 9, 5, 3), masked=True, dropped=True, heads=heads))


def test_masks_broadcast(backend, half, check):
    *arguments, _, keep = problem(half, (7, 19, 5, 3), heads=(2, 3, 1))
    for shape in (7, 19), (1, 19), (7, 1), (1, 1), (3, 1, 19), (2, 1, 7, 19), (2, 1, 1, 19):
        check(*arguments, torch.randn(shape).to(half), keep)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_no_scale_unmasks_the_future(backend, half, check, scale):
    plan, *tensors = problem(half, (20, 20, 4, 4), causal=True)
    check(plan._replace(scale=scale), *tensors)


def test_without_dropout_nothing_is_scaled_up(backend, half, check):
    plan, *tensors = problem(half, (3, 5, 4, 4))
    check(plan._replace(keep_scale=2.0), *tensors)


def test_scores_beyond_float16(backend):
    plan, grad, query, key, value, *_ = problem(torch.float16, (3, 20, 4, 4))
    query[:], key[:, :, 11] = 60_000, 60_000
    out, *grads = run(plan, grad, query, key, value, None, None)
    assert (out == value[:, :, 11:12]).all()
    assert all(each.isfinite().all() for each in grads)


def test_masked_keys_and_blind_queries_count_for_nothing(backend, half, assert_rounded):
    plan, grad, query, key, value, mask, _ = problem(half, (8, 70, 5, 3), masked=True)
    mask[:, :, 7], mask[..., :20] = -math.inf, -math.inf
    results = run(plan, grad, query, key, value, mask, None)
    rest = grad[:, :, :7], query[:, :, :7], key[:, :, 20:], value[:, :, 20:], mask[:, :, :7, 20:]
    rows = [slice(7)] * 2 + [slice(20, None)] * 2
    for actual, part, expected, scale in zip(results, rows, *exact(plan, *rest, None), strict=True):
        assert_rounded(actual[:, :, part], expected, units=32, scale=scale)
        assert actual.count_nonzero() == actual[:, :, part].count_nonzero()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("which", range(1, 6), ids=["grad", "query", "key", "value", "mask"])
def test_nan_and_inf_reach_what_they_do_in_float64(backend, half, bad, which):
    # The other heads are smaller than a tile, and use the same scratch memory afterwards.
    arguments = problem(half, (53, 19, 5, 3), masked=True, heads=(1, 3, 3))
    arguments[which][0, 0, 2, 1] = bad
    for actual, expected in zip(run(*arguments), exact(*arguments)[0], strict=True):
        assert torch.equal(actual.isfinite(), expected.isfinite())


def test_a_query_does_not_see_a_nan_in_a_later_key(backend, half):
    plan, _, query, key, value, *_ = problem(half, (60, 60, 5, 3), causal=True)
    expected = attention_forward(plan, query, key, value, None, None)
    key[:, :, 50] = math.nan
    out = attention_forward(plan, query, key, value, None, None)
    assert torch.equal(out[:, :, :50], expected[:, :, :50])
    assert out[:, :, 50:].isnan().all()


def test_memory_left_full_of_nan_does_not_show(backend, half, check):
    for sizes in SIZES[:5]:
        plan, *tensors, mask, keep = problem(half, sizes)
        run(plan, *(torch.full_like(tensor, math.nan) for tensor in tensors), mask, keep)
        check(plan, *tensors, mask, keep)


@pytest.mark.parametrize("sizes", [(7, 19, 5, 5), (1, 1, 1, 1)])
def test_strides(backend, half, check, restrided, sizes):
    plan, *tensors = problem(half, sizes, masked=True, dropped=True, heads=(2, 4, 2))
    for views in zip(*map(restrided, tensors), strict=True):
        check(plan, *views)
        check(plan._replace(keep_scale=1.0), *views[:-1], None)


def test_negative_views(any_kernels, half, check):
    arguments = problem(half, (3, 5, 4, 4), masked=True)
    for i in range(1, 6):
        check(*arguments[:i], arguments[i]._neg_view(), *arguments[i + 1 :])


def test_bad_arguments(any_kernels):
    good = problem(torch.float16, (3, 5, 4, 6), masked=True, dropped=True, heads=(2, 4, 2))
    _, grad, query, key, value, mask, keep = good
    for i, error, message, tensors in [
        (1, ValueError, "grad must", [grad[:, :, :2], grad.float()]),
        (2, ValueError, "go together", [query[0], query[:, :3], query[:, :, :0], query.float()]),
        (3, ValueError, "go together", [key[:1], key[:, :1], key[..., :3], key.bfloat16()]),
        (4, ValueError, "go together", [value[:, :, :4], value[..., :0]]),
        (5, ValueError, "go together", [mask[..., :4], mask[:, :2], mask[None], mask[0, 0, 0]]),
        (5, TypeError, "the mask must", [mask.float(), keep]),
        (6, ValueError, "keep must", [keep[:1], mask]),
    ]:
        for tensor in tensors:
            with pytest.raises(error, match=message):
                run(*good[:i], tensor, *good[i + 1 :])


@pytest.mark.parametrize("causal", [False, True])
def test_thread_count(same_on_any_threads, half, causal):
    options = {"causal": causal, "masked": True, "dropped": True, "heads": (3, 2, 1)}
    arguments = problem(half, (487, 21, 5, 3), **options)
    same_on_any_threads(lambda: run(*arguments))
