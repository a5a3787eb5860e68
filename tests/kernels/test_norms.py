import math

import pytest
import torch

from halfwise import kernels
from halfwise.kernels.norms import grad_norms


def check(tensors):
    exact = [t.detach().to(torch.complex128).abs().square().sum().sqrt() for t in tensors]
    torch.testing.assert_close(grad_norms(tensors), torch.stack(exact), rtol=2e-7, atol=0)


def test_sizes(backend, dtype):
    check([torch.randn(n).to(dtype) for n in (1, 0, 7, 63, 65, 16_384, 16_385, 1_100_001)])


def test_one_native_call_for_the_list(backend):
    before = kernels.native_calls()
    check([torch.randn(5), torch.randn(5).half(), torch.randn(2, 3).bfloat16().T])
    assert kernels.native_calls() - before == (backend != "reference")


def test_layouts_and_types(backend):
    base = torch.randn(4, 5, 6, 7, requires_grad=True)
    pair = torch.randn(9, dtype=torch.complex64)
    check([base.permute(2, 0, 3, 1), base[..., ::2], base[0, 0, 0].expand(3, 7), base[0, 0, 0, 0]])
    check([base.double(), pair, pair.conj(), pair.conj().imag, pair.cdouble()])
    check([base.to(torch.float8_e4m3fn)])


@pytest.mark.parametrize("value", [3e38, 1e18, 1e-14, 1e-21, 1e-30, 1e-40, 0.0])
def test_extremes_neither_overflow_nor_vanish(backend, value):
    check([torch.full((3000,), value, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)])


def test_float64_extremes(any_kernels):
    values = [1e300, 1e-300, 1.7e308]
    norms = grad_norms([torch.full((4,), value, dtype=torch.float64) for value in values])
    assert norms.tolist() == [2e300, 2e-300, torch.finfo(torch.float64).max]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_only_a_tensor_with_nan_or_inf_is_not_finite(backend, dtype, bad):
    for position in (0, 20_000, -1):
        tensor = torch.ones(40_003, dtype=dtype)
        tensor[position] = bad
        norms = grad_norms([tensor[1:9], tensor, tensor.double(), tensor[1:9]])
        assert norms.isfinite().tolist() == [True, False, False, True]


def test_no_tensors():
    assert grad_norms([]).shape == (0,)


def test_bad_arguments(any_kernels):
    with pytest.raises(TypeError, match="int64"):
        grad_norms([torch.arange(3)])
    with pytest.raises(TypeError, match="dense"):
        grad_norms([torch.eye(3).to_sparse()])


def test_thread_count(same_on_any_threads):
    tensors = [torch.randn(300_001), torch.randn(5).half(), torch.randn(70_000).bfloat16()]
    same_on_any_threads(lambda: grad_norms(tensors))
