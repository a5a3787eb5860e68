import itertools
import math

import pytest
import torch
from cpu_cases.test_normalise import channels, check, exact, make, rows, run

from halfwise.kernels.normalise import gpu, gpu_batch

# In bfloat16, which cuDNN does not take: a GPU would give it a float16 batch norm.
BATCHES = [channels((5, 3, 7, 7), training=training) for training in (True, False)]
SMALL = [rows((9, 70)), rows((9, 5), centred=False), *BATCHES]


@pytest.mark.parametrize("centred", [True, False])
def test_rows(launches, half, centred):
    for shape in (70, 3), (40, 4, 9), (3, 513):
        check(make(rows(shape, centred), half), 2e-6)
    assert launches == ["_rows_forward", "_rows_backward", "_sum_parts"] * 3


def test_each_program_takes_many_tiles(launches, monkeypatch):
    monkeypatch.setattr(gpu, "_MOST_PROGRAMS", 3)
    monkeypatch.setattr(gpu, "_PARTS", 2)
    check(make(rows((70, 250)), torch.float16), 2e-6)


def test_rows_too_wide_for_a_program(launches):
    check(make(rows((2, 16_385)), torch.float16), 1e-5)
    assert not launches


@pytest.mark.parametrize("training", [True, False])
def test_batches(launches, training):
    for shape in (3, 2, 7, 7), (70, 2, 9, 9), (2, 2, 70, 71), (40, 1), (2, 3, 2, 3, 5):
        check(make(channels(shape, training=training), torch.bfloat16), 1e-5)
    assert launches == ["_batch_backward"] * 5


def test_large_channels_are_split(launches, monkeypatch):
    monkeypatch.setattr(gpu_batch, "LEAST_SPLIT", 1)
    monkeypatch.setattr(gpu_batch, "_PARTS", 4)
    for shape in (3, 2, 70, 71), (2, 2, 3):
        check(make(channels(shape), torch.bfloat16), 1e-5)
    assert launches == ["_batch_backward"] * 4


@pytest.mark.parametrize(("mean", "std"), [(100, 1), (0, 0.01), (0, 300)])
def test_statistics_are_stable(launches, mean, std):
    for case in SMALL:
        check(make(case, torch.bfloat16, mean, std), 1e-4)


def test_absent_parameters_and_unwanted_gradients(launches):
    for case in SMALL:
        plan, x, grad, weight, bias, running = make(case, torch.bfloat16)
        bias = None if bias is None else torch.zeros_like(bias)
        whole = run(plan, x, grad, torch.ones_like(weight), bias, running)
        for wanted in itertools.product([False, True], repeat=3):
            expected = [g if keep else None for g, keep in zip(whole[1:], wanted, strict=False)]
            actual = run(plan, x, grad, None, bias, running, wanted)
            torch.testing.assert_close(
                list(actual[:4]), [whole[0], *expected], check_dtype=False, rtol=2e-2, atol=2e-2
            )


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_and_inf_stay_in_their_set(launches, bad):
    for case in SMALL[0], *BATCHES:
        inputs = make(case, torch.bfloat16)
        inputs[1][(-1,) * inputs[1].ndim] = bad
        for got, want in zip(run(*inputs)[:2], exact(*inputs), strict=False):
            assert torch.equal(got.isfinite(), want.isfinite()), case
