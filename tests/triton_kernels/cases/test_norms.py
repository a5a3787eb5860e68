# ruff: noqa: F401
import torch
from cpu_cases.test_norms import (
    check,
    test_bad_arguments,
    test_extremes_neither_overflow_nor_vanish,
    test_float64_extremes,
    test_layouts_and_types,
    test_only_a_tensor_with_nan_or_inf_is_not_finite,
    test_sizes,
)

from halfwise import kernels
from halfwise.kernels.norms import grad_norms


def test_two_launches_for_any_list(launches):
    types = torch.float32, torch.float16, torch.bfloat16
    check([torch.randn(n + 1).to(types[n % 3])[1:] for n in (*range(1, 14), 40_000, 40_001)])
    assert launches == ["_sum_chunks", "_sum_tensors"]


def test_a_tensor_on_the_cpu_among_the_others(backend):
    tensors = [torch.full((4,), 1.0), torch.full((4,), 2.0, device="cpu"), torch.full((4,), 3.0)]
    assert grad_norms(tensors).tolist() == [2, 4, 6]
