"""When Triton cannot serve, the results are still right, and there is one warning."""

import subprocess
import sys
import types

import pytest
import torch
from cpu_cases.test_dispatch import inputs, run_everything
from cpu_cases.test_update import ADAM, assert_same, make_slot, step, written

from halfwise import PrecisionWarning
from halfwise.kernels import _triton
from halfwise.kernels._triton import support
from halfwise.kernels.norms import grad_norms


@pytest.fixture(autouse=True)
def _cpu_stands_for_a_gpu(monkeypatch):
    monkeypatch.setattr(support, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(support, "_failures", {})
    monkeypatch.setattr(support, "_warned", False)
    monkeypatch.delenv("HALFWISE_KERNELS", raising=False)
    support._obstacle.cache_clear()
    yield
    support._obstacle.cache_clear()


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(support, "_load", lambda: __import__("triton"))


@pytest.fixture
def broken_compiler(monkeypatch):
    """Let only Adam's first kernel compile. Return the launches that ran."""
    pytest.importorskip("triton")
    from halfwise.kernels._triton import launch

    def load(each):
        if each.kernel.__name__ != "_count_steps":
            raise RuntimeError("at 1:2:\n  a listing\nFailed to find C compiler.")
        return lambda: ran.append(each)

    ran = []
    monkeypatch.setattr(launch, "_load", load)
    return ran


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("no_triton", "ModuleNotFoundError"), ("broken_compiler", "Failed to find C compiler")],
)
def test_one_warning_and_the_right_results(request, monkeypatch, fault, cause):
    request.getfixturevalue(fault)
    assert _triton.describe().startswith("reference (")
    assert cause in _triton.describe()
    arguments = inputs()
    with pytest.warns(PrecisionWarning, match=cause) as caught:
        actual = run_everything(*arguments)
    assert len(caught) == 1
    monkeypatch.setattr(support, "DEVICE_TYPE", None)
    assert_same(actual, run_everything(*arguments))


def test_a_step_that_half_compiles_is_taken_once(broken_compiler):
    slot = make_slot("bfloat16-copy", torch.randn(9), ADAM)
    before = [tensor.clone() for tensor in written(slot)]
    with pytest.raises(PrecisionWarning):  # An error under pytest.
        step([slot], ADAM)
    assert_same(written(slot), before)
    support._failures.clear()
    step([slot], ADAM)
    assert slot.step == 1
    assert not broken_compiler


def test_choosing_the_reference_is_silent(no_triton, monkeypatch):
    monkeypatch.setenv("HALFWISE_KERNELS", "reference")
    assert grad_norms([torch.ones(4)]) == 2
    assert _triton.describe() == "reference (chosen by HALFWISE_KERNELS)"


@pytest.mark.parametrize(
    ("capability", "cause"), [((7, 5), "capability is 7.5"), ((9, 0), "TRITON_INTERPRET")]
)
def test_an_old_card_or_the_interpreter(monkeypatch, capability, cause):
    monkeypatch.setattr(support, "DEVICE_TYPE", "cuda")
    monkeypatch.setattr(support, "_load", lambda: types.SimpleNamespace(INTERPRETED=True))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with pytest.warns(PrecisionWarning, match=cause):
        assert _triton.kernels_on("halfwise.kernels.norms", torch.device("cuda", 0)) is None


def test_work_on_the_cpu_does_not_import_triton():
    script = """
import sys, torch
from halfwise.kernels.norms import grad_norms
grad_norms([torch.ones(4)])
assert "triton" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
