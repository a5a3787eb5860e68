# ruff: noqa: F401, F811
import math

import pytest
import torch
from cpu_cases.test_cross_entropy import (
    IGNORE,
    check,
    run,
    test_a_gradient_with_aligned_rows,
    test_against_float64,
    test_bad_arguments,
    test_confident_rows_do_not_cancel,
    test_empty,
    test_float64,
    test_ignored_rows_are_zero_whatever_they_hold,
    test_large_logits,
    test_large_vocabulary,
    test_nan_and_inf,
    test_strides,
)


def test_a_target_at_each_place_near_the_edges_of_a_row(backend, check):
    target = torch.arange(19).repeat_interleave(8)
    check(torch.randn(len(target), 19).half(), target, torch.randn(len(target)))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_long_rows_whose_peak_comes_late(backend, check, smoothing):
    logits = torch.linspace(-4, 4, 40_001).repeat(3, 1).bfloat16()
    logits[1, :35_000] = -math.inf
    logits[2] = logits[2].flip(0)
    target = torch.tensor([0, 40_000, 20_000])
    check(logits, target, torch.ones(3), torch.rand(40_001) + 0.5, smoothing)


@pytest.mark.parametrize("bad", [5, -1, 2**62])
def test_a_bad_target_gives_nan_where_asserts_do_not_run(backend, bad):
    logits = torch.ones(2, 5).half()
    losses, grads = run(logits, torch.tensor([0, IGNORE]), torch.ones(2))
    assert losses.isfinite().all()
    if logits.is_cuda:
        pytest.skip("the assert would end this process's use of the GPU")
    losses, grads = run(logits, torch.tensor([0, bad]), torch.ones(2))
    assert losses.isnan().tolist() == [False, True]
    assert grads.isnan().all(1).tolist() == [False, True]
