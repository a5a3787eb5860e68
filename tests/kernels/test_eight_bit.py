import math

import numpy as np
import pytest
import torch

from halfwise._compat import torch_kernels
from halfwise.kernels.eight_bit import balance, multiply, quantise, reference, restore, sum_squares
from halfwise.kernels.eight_bit.reference import Scaling

FLOAT8 = torch.float8_e4m3fn
each_format = pytest.mark.parametrize("bits", [torch.int8, FLOAT8], ids=["int8", "float8"])


def rotation(depth):
    """Return the rotation as a float64 matrix, from its definition."""
    place = torch.arange(-(-depth // 64) * 64)

    def sign(bits):
        return 1 - 2 * (sum(bits >> shift & 1 for shift in range(6)) % 2).double()

    hadamard = sign(place[:, None] & place) * (place[:, None] // 64 == place // 64)
    return (sign(place & place >> 3 & 7)[:, None] * hadamard / 8)[:depth]


def product(left, right, bits, bias=None, dtype=torch.float32):
    _, squares, sums = sum_squares(left)
    of_left, of_right, direction = balance(squares, sum_squares(right)[1], sums)
    left, right = (
        quantise(left, bits, of_left, direction),
        quantise(right, bits, of_right, direction),
    )
    return multiply(*left, *right, bias, dtype)


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("shape", [(1, 1), (7, 70), (531, 300)])
def test_sums(backend, dtype, shape):
    matrix = torch.randn(shape).to(dtype)
    exact = matrix.double()
    expected = exact.square().sum(1), exact.square().sum(0), exact.sum(0)
    actual = [sums.double() for sums in sum_squares(matrix)]
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=2e-7 * shape[0])


def test_balance_evens_out_channels(backend):
    left, right = torch.randn(2, 1101).mul(9).exp()
    *factors, direction = balance(left, right, sums := torch.randn(1101))
    mean = sums.double() * factors[0]
    torch.testing.assert_close(direction, (mean / mean.norm()).float(), rtol=1e-5, atol=0)
    for size in 0, 1e-24, 1e30, math.nan:
        assert not balance(left, left, sums * size)[2].any()
    torch.testing.assert_close(factors[0] * factors[1], torch.ones(1101))
    torch.testing.assert_close(left * factors[0] ** 2, right * factors[1] ** 2, rtol=1e-5, atol=0)


@each_format
@pytest.mark.parametrize("shape", [(1, 5), (3, 1), (133, 200), (1091, 70)])
def test_quantise_rounds_the_rotated_rows(backend, bits, shape):
    types = torch.float32, torch.bfloat16, torch.float16
    matrix, factors = torch.randn(shape).to(types[sum(shape) % 4 % 3]), torch.rand(shape[1]) + 0.1
    exact = matrix.double() * factors @ rotation(shape[1])
    for layout in matrix, matrix.t().contiguous().t():
        values, scales = quantise(layout, bits, factors)[:2]
        largest, steps = reference.LARGEST[bits], exact / scales[:, None]
        torch.testing.assert_close(scales * largest, exact.abs().amax(1).float())
        spacing = 1 if bits == torch.int8 else (steps.abs() / 8).clamp(min=2**-9)
        assert ((values.double() - steps).abs() <= spacing / 2 + 1e-3).all()
        same = reference.quantise(matrix, bits, factors, None)
        assert torch.equal(values.float(), same[0].float())
        assert torch.equal(scales, same[1])


@pytest.mark.parametrize("shape", [(1, 5), (133, 200), (1091, 70)])
def test_a_row_gives_up_its_share_of_the_direction(backend, shape):
    matrix, factors = torch.randn(shape).add(3).bfloat16(), torch.rand(shape[1]) + 0.1
    direction = factors / factors.norm()
    exact = matrix.double() * factors @ direction.double()
    rest = (matrix.double() * factors - exact[:, None] * direction) @ rotation(shape[1])
    for layout in matrix, matrix.t().contiguous().t():
        values, scales, shares = quantise(layout, torch.int8, factors, direction)
        torch.testing.assert_close(shares, exact.float())
        assert (values - rest / scales[:, None]).abs().max() < 0.501


def test_what_the_rows_have_in_common_is_not_rounded(backend):
    left, right = torch.randn(40, 130) + 30 * torch.randn(130), torch.randn(9, 130)
    left *= torch.rand(40, 1)
    assert error(product(left, right, torch.int8), left.double() @ right.double().t()) < 0.002


@each_format
def test_many_bands_of_rows(backend, bits):
    matrix = torch.randn(8300, 20)
    torch.testing.assert_close(
        sum_squares(matrix), reference.sum_squares(matrix), atol=1e-3, rtol=1e-5
    )
    matrix[8299, 3], factors = math.inf, torch.rand(8300)
    actual, expected = (q(matrix.t(), bits, factors, None) for q in (quantise, reference.quantise))
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=0, equal_nan=True)
    assert actual[1].isnan().nonzero().tolist() == [[3]]
    assert torch.equal(*(values.float()[4:] for values in (actual[0], expected[0])))


def test_float8_rounds_as_ml_dtypes_does(backend):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    every = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (every[1:] + every[:-1]) / 2
    sizes = np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, 999)])
    wanted = np.concatenate([sizes, -sizes])
    # A block with one value rotates to an eighth of it. The first block sets the scale to 1.
    matrix = torch.zeros(len(wanted), 65)
    matrix[:, 0], matrix[:, 64] = 8 * 448, 8 * torch.tensor(wanted)
    expected = wanted.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    for layout in matrix, matrix.t().contiguous().t():
        values, scales = quantise(layout, FLOAT8)[:2]
        assert (scales == 1).all()
        assert values[:, 64].float().tolist() == expected.tolist()


def test_any_strides(backend, restrided):
    for view in restrided(torch.randn(9, 70).half()):
        for ours, dense in zip(sum_squares(view), sum_squares(view.contiguous()), strict=True):
            torch.testing.assert_close(ours, dense)
        actual, expected = (quantise(m, torch.int8) for m in (view, view.contiguous()))
        assert all(map(torch.equal, actual, expected))
        assert error(restore(*actual[:2], 70), view.double()) < 0.015


@each_format
def test_products_have_outliers_smoothed_away(backend, bits, dtype):
    left, right, bias = torch.randn(9, 130) + 2, torch.randn(71, 130), torch.randn(71)
    left[:, :3] *= 500
    right[:, :3] /= 500
    left[:, 7], right[:, 7], left[5] = 0, 1e4, 0  # A dead channel, and a row of zeros.
    actual = product(left, right.t().contiguous().t(), bits, bias, dtype)
    assert actual.dtype == dtype
    assert error(actual, left.double() @ right.double().t() + bias) < (
        0.012 if bits == torch.int8 else 0.06
    )
    assert torch.equal(actual[5], bias.to(dtype))


@pytest.mark.parametrize("size", [1e-30, 1e-21, 1e25])
def test_sizes_whose_squares_are_out_of_range(backend, size):
    left, right = torch.randn(9, 130) * size, torch.randn(5, 130)
    assert error(product(left, right, torch.int8), left.double() @ right.double().t()) < 0.012


@each_format
@pytest.mark.parametrize("bad", [-math.inf, math.nan])
def test_a_bad_value_spoils_its_own_row_only(backend, bits, bad):
    left, right = torch.randn(20, 130), torch.randn(5, 130)
    exact = left.double() @ right.double().t()
    left[0, 0] = left[19, 129] = bad
    for layout in left, left.t().contiguous().t():
        actual = product(layout, right, bits)
        assert actual[[0, 19]].isnan().all()
        assert error(actual[1:19], exact[1:19]) < 0.05


def test_a_sum_too_long_for_int32(any_kernels):
    operand = torch.full((2, 1 << 18), 127, dtype=torch.int8), torch.ones(2), torch.ones(0)
    actual = multiply(*operand, *operand, None, torch.float32)
    torch.testing.assert_close(actual, torch.full((2, 2), 127.0**2 * 2**18), rtol=1e-3, atol=0)


def test_a_large_result_is_made_in_bands():
    left, right = torch.randn(2051, 64), torch.randn(4100, 64)
    for layout in left, left.t().contiguous().t():
        whole = product(layout, right, torch.int8).bfloat16()
        assert torch.equal(product(layout, right, torch.int8, dtype=torch.bfloat16), whole)


def test_without_the_instructions_float32_gives_the_same(monkeypatch):
    left, right = torch.randn(33, 200), torch.randn(70, 200)
    expected = product(left, right, torch.int8)
    monkeypatch.setattr(torch_kernels, "int_mm", None)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.autocast("cpu"):
        assert torch.equal(product(left, right, torch.int8), expected)


@each_format
@pytest.mark.parametrize(("rows", "columns"), [(3, 13), (64, 96)])
def test_the_calls_for_cuda_keep_to_its_limits(monkeypatch, bits, dtype, rows, columns):
    from halfwise.kernels.eight_bit import _product

    def int_mm(a, b):
        assert len(a) > 16
        assert a.shape[1] % 16 == b.shape[1] % 16 == 0
        assert a.is_contiguous()
        assert b.t().is_contiguous()
        return a.float() @ b.float()

    def scaled_mm(a, b, a_scale, b_scale, bias=None, *, out_dtype):
        if a_scale.ndim:
            assert (a_scale.shape, b_scale.shape) == ((len(a), 1), (1, b.shape[1]))
            assert out_dtype == bias.dtype == torch.bfloat16
        return (int_mm(a, b) * a_scale * b_scale + (0 if bias is None else bias)).to(out_dtype)

    left, right = torch.randn(100, rows).t(), torch.randn(columns, 100)
    left, right, bias = quantise(left, bits), quantise(right, bits), torch.ones(columns)
    expected = multiply(*left, *right, bias, dtype)
    call = left[0], Scaling(left[1], None), right[0], Scaling(right[1], None), bias, dtype
    monkeypatch.setattr(_product, "has_arithmetic", lambda *_: True)
    monkeypatch.setattr(torch_kernels, "int_mm", lambda a, b, out: int_mm(a, b).int())
    monkeypatch.setattr(torch_kernels, "scaled_mm", scaled_mm)
    torch.testing.assert_close(_product._on_device(*call), expected)


def test_any_threads(same_on_any_threads):
    matrix, tall = torch.randn(130, 2200), torch.randn(2200, 70)
    same_on_any_threads(
        lambda: [product(m, m[:9], torch.int8) for m in (matrix, matrix.t(), tall.t())]
    )


def test_bad_arguments(any_kernels):
    matrix, ones = torch.ones(3, 70), torch.ones(3)
    values, scales, none = operand = quantise(matrix, torch.int8)
    for call in (
        lambda: sum_squares(ones),
        lambda: sum_squares(matrix[:0]),
        lambda: balance(ones, ones[:2], ones),
        lambda: balance(ones, ones, ones[:2]),
        lambda: quantise(matrix, torch.int8, ones),
        lambda: quantise(matrix, torch.int8, None, ones),
        lambda: multiply(values, scales[:2], none, *operand, None, torch.float32),
        lambda: multiply(values, scales, ones, *operand, None, torch.float32),
        lambda: multiply(*operand, values[:, :64], scales, none, None, torch.float32),
        lambda: multiply(*operand, *operand, ones.half(), torch.float32),
    ):
        with pytest.raises(ValueError, match="must"):
            call()
    for call in (
        lambda: quantise(matrix.double(), torch.int8),
        lambda: quantise(matrix, torch.int16),
        lambda: multiply(*operand, *operand, None, torch.float64),
    ):
        with pytest.raises(TypeError):
            call()
