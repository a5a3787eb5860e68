import math

import pytest
import torch

from halfwise.kernels.verdict import move_scale, restored, stayed_finite, summarise


@pytest.mark.parametrize("count", [1, 2049])
@pytest.mark.parametrize("limit", [0.3, 1e3])
def test_the_norm_and_the_factor(backend, count, limit):
    norms, scale = torch.rand(count, dtype=torch.float64) + 1, torch.tensor(8.0)
    is_good, figures, clip = summarise(norms, norms, torch.tensor(True), scale, limit)
    assert is_good
    assert figures.tolist() == pytest.approx([1, 1, 8, norms.norm().item()], rel=1e-14)
    assert clip.item() == pytest.approx(min(limit / (norms.norm().item() + 1e-6), 1), rel=2e-7)


@pytest.mark.parametrize(("last", "has_loss"), [(math.nan, True), (math.inf, True), (1, False)])
def test_a_bad_step(backend, last, has_loss):
    evidence = torch.ones(2049, dtype=torch.float64)
    evidence[-1] = last
    summary = summarise(evidence[:4], evidence, torch.tensor(has_loss), torch.tensor(1.0), 1.0)
    assert not summary.is_good
    assert summary.figures.tolist() == [0, has_loss, 1, 2]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_stayed_finite(backend, bad):
    finite, faulty, other = torch.ones(3, 2049)
    faulty[-1] = other[0] = bad
    pairs = (finite, finite), (faulty, finite), (faulty, faulty), (finite, faulty), (other, faulty)
    assert [bool(stayed_finite(*pair)) for pair in pairs] == [True, True, True, False, False]


@pytest.mark.parametrize("keeps", [False, True])
def test_restored(backend, keeps):
    before = torch.arange(2050) + 2**40
    now, after = before + 1, before + 1
    now[-1] = 7
    expected = now if keeps else torch.cat([before[:-1], now[-1:]])
    assert torch.equal(restored(now, before, after, torch.tensor(keeps)), expected)


@pytest.mark.parametrize(
    ("before", "is_good", "overflowed", "after"),
    [
        ((8, 1), True, False, (8, 2)),
        ((8, 2), True, False, (16, 0)),
        ((16, 2), True, False, (24, 0)),
        ((8, 2), False, True, (4, 0)),
        ((4, 1), False, True, (3, 0)),
        ((8, 2), False, False, (8, 2)),
    ],
)
def test_move_scale(backend, before, is_good, overflowed, after):
    scale, steps, *flags = map(torch.tensor, (float(before[0]), before[1], is_good, overflowed))
    assert move_scale(scale, steps, *flags, (3, 24), 3)
    assert (scale.item(), steps.item()) == after
