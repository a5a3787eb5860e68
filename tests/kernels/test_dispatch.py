import contextlib
import os
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from halfwise import kernels
from halfwise.kernels import _dispatch
from halfwise.kernels.cross_entropy import cross_entropy_backward, cross_entropy_forward
from halfwise.kernels.norms import grad_norms
from halfwise.kernels.take import take_backward
from halfwise.kernels.update import adam_step, sgd_step
from halfwise.kernels.update.rounding import round_stochastically
from halfwise.kernels.update.state import Gate, Slot


def run_everything(logits, target):
    losses, stats = cross_entropy_forward(logits, target, None, -100, 0.1)
    grad = cross_entropy_backward(losses, logits, stats, target, None, -100, 0.1)
    table = take_backward(grad, target, 5, 0, padding_idx=0)
    norms = grad_norms([table, losses])
    gate = Gate(norms.isfinite().all(), 1 / norms[0].float(), target[0])
    weight, copy = table.float(), table.bfloat16()
    rough = round_stochastically(table.float(), gate.seed, 0)
    state = torch.zeros_like(rough), torch.zeros_like(rough)
    slot = Slot(rough, copy, None, state, losses.new_zeros(()), 0)
    common = {"lr": 0.1, "weight_decay": 0.1, "maximize": False}
    adam_step([slot], gate, beta1=0.9, beta2=0.9, eps=1e-8, decoupled=True, **common)
    slot = Slot(weight, table.float(), copy, (), None, 0)
    sgd_step([slot], gate, momentum=0.0, nesterov=False, **common)
    return losses, grad, table, norms, rough, weight, copy


def inputs():
    return torch.randn(3, 5).half(), torch.randint(5, (3,))


def test_the_binary_is_installed():
    assert kernels.load_error() is None
    assert kernels.instruction_sets()[-1] == "portable"


def test_the_best_is_the_default(monkeypatch):
    monkeypatch.delenv("HALFWISE_KERNELS", raising=False)
    assert kernels.active() == kernels.instruction_sets()[0]


def test_use_nests_and_beats_the_variable(monkeypatch):
    monkeypatch.setenv("HALFWISE_KERNELS", "Portable")
    with kernels.use("reference"):
        with kernels.use("PORTABLE"):
            assert kernels.active() == "portable"
        assert kernels.active() == "reference"
    assert kernels.active() == "portable"


def test_unknown_and_unusable_names(monkeypatch):
    monkeypatch.setenv("HALFWISE_KERNELS", "portible")
    with pytest.raises(ValueError, match=r"HALFWISE_KERNELS .* Did you mean 'portable'"):
        kernels.active()
    monkeypatch.delitem(_dispatch._usable, "avx512", raising=False)
    with pytest.raises(ValueError, match="cannot run"), kernels.use("avx512"):
        pass


def test_a_missing_binary_warns_once_at_first_use():
    script = """
import sys, warnings
import torch
sys.modules["halfwise.kernels._native"] = None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    from halfwise import PrecisionWarning, kernels
    from halfwise.kernels import norms, take
    assert (kernels.active(), kernels.instruction_sets()) == ("reference", [])
    assert kernels.load_error()
    norms.grad_norms([torch.ones(4, device="meta")])
    assert not any(w.category is PrecisionWarning for w in caught)
    assert norms.grad_norms([torch.ones(4)]) == 2
    assert take.take_backward(torch.ones(4), torch.zeros(4).long(), 1, 0) == 4
    assert kernels.empty((1 << 22,), torch.float32).is_cpu
assert [w.category for w in caught].count(PrecisionWarning) == 1
"""
    environment = os.environ | {"HALFWISE_KERNELS": ""}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), FakeTensorMode])
def test_tensors_without_values(context):
    before = kernels.native_calls()
    with context():
        results = run_everything(*inputs())
    assert kernels.native_calls() == before
    for result, real in zip(results, run_everything(*inputs()), strict=True):
        assert (result.shape, result.dtype) == (real.shape, real.dtype)


@pytest.mark.parametrize(
    "context",
    [
        contextlib.nullcontext,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.device("meta"),
    ],
)
def test_the_context_makes_no_difference(backend, context):
    logits, target = inputs()
    expected = run_everything(logits, target)
    with context():
        actual = run_everything(logits.requires_grad_(), target)
    assert not any(result.requires_grad for result in actual)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_trace_records_the_reference():
    traced, arguments = make_fx(run_everything)(*inputs()), inputs()
    with kernels.use("reference"):
        torch.testing.assert_close(traced(*arguments), run_everything(*arguments))


def test_vmap():
    def gradient(logits, target):
        losses, stats = cross_entropy_forward(logits, target, None, -100, 0.0)
        grad = cross_entropy_backward(losses, logits, stats, target, None, -100, 0.0)
        return take_backward(grad, target, 5, 0)

    logits, target = torch.randn(2, 3, 5), torch.randint(5, (2, 3))
    expected = torch.stack(list(map(gradient, logits, target)))
    torch.testing.assert_close(torch.vmap(gradient)(logits, target), expected)


@pytest.mark.parametrize("shape", [(), (0, 3), (3 << 20,)])
def test_empty_is_an_ordinary_tensor(shape):
    tensor = kernels.empty(shape, torch.float16)
    assert (tensor.shape, tensor.dtype, tensor.is_cpu) == (shape, torch.float16, True)
    tensor.resize_(tensor.numel() + 9).fill_(1)


@pytest.mark.parametrize("name", kernels.instruction_sets())
@pytest.mark.parametrize(
    "span", [(0, 0), (0, 0, 0, 0), (0, -1, 0), (0, None, 0), (0, 0, 0.5), (0, 0, 2**63), 0]
)
def test_a_binding_refuses_what_does_not_fit_its_struct(name, span):
    before = kernels.native_calls()
    with pytest.raises(TypeError):
        _dispatch._usable[name].norms([span], 0, 0, 1)
    assert kernels.native_calls() == before
