"""check_consistency finds the types in which a function loses its digits."""

import pytest
import torch
import torch.nn.functional as F
from testing.checker_cases import conv_net
from torch import nn

import halfwise as hw
from halfwise.testing import check_consistency


def failures(*args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        check_consistency(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize("given", [torch.float32, torch.float16])
def test_stock_embedding_stalls_and_ours_does_not(given, device):
    inputs = torch.randint(4, (10_000,)), torch.randn(4, 8).to(given)
    message = failures(F.embedding, inputs)
    for name in ("float16", "bfloat16"):
        assert f" {name} on cpu: The gradient of input 1" in message
    assert "float32 on" not in message
    check_consistency(hw.functional.embedding, inputs)


def test_a_sum_that_stalls_in_forward():
    message = failures(lambda x: sum(x.unbind()), (torch.rand(400, 2) + 0.5,), dtypes=["bf16"])
    assert "The output is" in message
    assert "roundings of bfloat16" in message


def test_overflow_names_only_the_type_that_overflows():
    message = failures(lambda x: (x * x).mean().sqrt(), (torch.randn(20) * 400,))
    assert " float16 on cpu: The output is NaN or inf" in message
    assert "bfloat16" not in message


def test_an_unstable_formula_fails_and_a_stable_one_passes():
    inputs = (torch.randn(8, 64) + 50,)
    assert "The output is" in failures(lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, inputs)
    check_consistency(lambda x: x.float().var(-1).to(x.dtype), inputs)


def test_an_output_that_is_wrong_in_one_type():
    message = failures(lambda x: x * (1.05 if x.dtype == torch.bfloat16 else 1), (torch.randn(1),))
    assert all("bfloat16 on" in line for line in message.splitlines()[1:])


def test_a_type_that_raises_is_a_failure():
    inputs = (torch.randn(3, 3) + 3 * torch.eye(3),)
    assert " float16 on cpu: raised" in failures(torch.linalg.inv, inputs)
    check_consistency(torch.linalg.inv, inputs, dtypes=[torch.float32], devices="cpu")


def test_modules_are_cast_and_moved(device):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 2))
    check_consistency(model, (torch.randn(16, 8),))
    check_consistency(hw.prepare(conv_net()), (torch.randn(6, 2, 8, 8),))


def test_a_function_without_gradients_has_its_outputs_compared():
    inputs = (torch.arange(5),)
    check_consistency(lambda index: index / 3, inputs)
    assert "The output is" in failures(lambda index: (index + 1000.0).bfloat16() - 1000, inputs)


def test_wrong_options():
    with pytest.raises(ValueError, match="dtypes is empty"):
        check_consistency(torch.sin, (torch.randn(2),), dtypes=[])
    with pytest.raises(ValueError, match="float16"):
        check_consistency(torch.sin, (torch.randn(2),), dtypes=["flaot16"])
