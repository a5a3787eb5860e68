import pytest
import torch

from halfwise.kernels.few_rows import few_rows

layouts = pytest.mark.parametrize("flips", [False, True])


def make(count, depth, columns, half, flips):
    weight = torch.randn((columns, depth) if flips else (depth, columns))
    return torch.randn(count, depth), weight.to(half), torch.randn(columns).to(half)


def check(assert_rounded, rows, weight, bias, flips):
    left, right = rows.to(weight.dtype).double(), (weight.t() if flips else weight).double()
    shift = 0 if bias is None else bias.double()
    scale = left.abs() @ right.abs() + abs(shift)
    assert_rounded(few_rows(rows, weight, bias, flips), left @ right + shift, units=8, scale=scale)


@layouts
def test_one_rounding(flips, half, backend, assert_rounded):
    for sizes in (1, 1, 1), (1, 576, 7), (2, 3, 4099), (3, 67, 33), (7, 1030, 18), (8, 16, 64):
        rows, weight, bias = make(*sizes, half, flips)
        check(assert_rounded, rows, weight, bias, flips)
        check(assert_rounded, rows.to(half)[None], weight, None, flips)


@layouts
def test_any_strides(flips, half, backend, restrided, assert_rounded):
    given = make(3, 21, 19, half, flips)
    for place, tensor in enumerate(given):
        for view in restrided(tensor):
            check(assert_rounded, *given[:place], view, *given[place + 1 :], flips)


@layouts
def test_what_is_not_finite_stays_in_its_row_and_column(flips, half, backend):
    rows, weight, bias = make(3, 21, 19, half, flips)
    rows[1, 20], weight[-1, -1] = torch.nan, torch.inf
    wanted = torch.ones(3, 19, dtype=torch.bool)
    wanted[1] = wanted[:, -1] = False
    assert torch.equal(few_rows(rows, weight, bias, flips).isfinite(), wanted)


@layouts
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(flips, same_on_any_threads):
    rows, weight, bias = make(7, 301, 500, torch.bfloat16, flips)
    same_on_any_threads(lambda: few_rows(rows, weight, bias, flips))
    alone = [few_rows(row, weight, bias, flips) for row in rows]
    assert torch.equal(few_rows(rows, weight, bias, flips), torch.stack(alone))


def test_empty_and_bad_arguments(any_kernels):
    for sizes in (0, 3, 4), (2, 0, 4), (2, 3, 0):
        rows, weight, bias = make(*sizes, torch.bfloat16, False)
        assert torch.equal(few_rows(rows, weight, bias, False), bias.expand(sizes[0], -1))
    rows, weight, bias = make(2, 3, 4, torch.bfloat16, False)
    with pytest.raises(TypeError, match="the same or float32"):
        few_rows(rows.half(), weight, bias, False)
    with pytest.raises(ValueError, match="cannot multiply"):
        few_rows(rows, weight, bias, True)
    with pytest.raises(ValueError, match="for each column"):
        few_rows(rows, weight, bias[1:], False)
