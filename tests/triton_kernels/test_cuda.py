"""What only a real GPU can show."""

import os
import subprocess
import sys

import pytest
import torch
from cpu_cases.test_dispatch import inputs, run_everything
from cpu_cases.test_update import SGD, assert_same, gate, make_slot

from halfwise.kernels import _triton
from halfwise.kernels.take import take_backward
from halfwise.kernels.update import sgd_step

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or triton.knobs.runtime.interpret, reason="needs a GPU"
)


def keep_busy():
    """Queue enough work that the host gets well ahead of the device."""
    x = torch.ones(8192, 8192)
    for _ in range(5):
        x @ x


def test_describe():
    assert _triton.describe() == f"Triton {triton.__version__}"


def test_the_host_never_waits(backend):
    arguments = inputs()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_everything(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_queued_steps_keep_their_own_tables(backend):
    slots, shared = [make_slot("float32", torch.zeros(9), SGD) for _ in range(50)], gate()
    sgd_step(slots, shared, **SGD | {"lr": 0.0, "momentum": 0.0})
    keep_busy()
    for slot in slots:
        sgd_step([slot], shared, **SGD | {"lr": 1.0, "momentum": 0.0})
    assert_same([slot.weight for slot in slots], [-slot.grad for slot in slots])


def test_the_current_stream_is_used(backend):
    logits, target = inputs()
    expected, late = run_everything(logits, target), torch.zeros_like(logits)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        actual = run_everything(late.copy_(logits), target)
    torch.cuda.synchronize()
    assert_same(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_other_than_the_current_one(backend):
    logits, target = inputs()
    actual = run_everything(logits.to("cuda:1"), target.to("cuda:1"))
    assert_same([tensor.to("cuda:0") for tensor in actual], run_everything(logits, target))


def test_a_cuda_graph_replays(backend):
    logits, target = inputs()
    run_everything(logits, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run_everything(logits, target)
    expected = run_everything(logits.normal_(), target)
    graph.replay()
    assert_same(actual, expected)


def test_take_gives_the_same_bits_every_time(backend):
    grad, index = torch.randn(300_000, 70), (torch.rand(300_000) ** 8 * 999).long()
    first = take_backward(grad, index, 999, 0)
    assert all(torch.equal(take_backward(grad, index, 999, 0), first) for _ in range(5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("cross_entropy_forward(x, bad, None, -100, 0.0)", "a target is out of range"),
        ("take_backward(x, bad, 5, 0)", "an index is out of range"),
    ],
)
def test_a_bad_index_stops_the_program(call, message):
    script = f"""
import torch
from halfwise.kernels.cross_entropy import cross_entropy_forward
from halfwise.kernels.take import take_backward
x, bad = torch.ones(2, 5, device="cuda"), torch.tensor([0, 5], device="cuda")
{call}
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stdout + result.stderr


def test_without_a_c_compiler(tmp_path):
    script = """
import warnings, torch
from halfwise.kernels import _triton, norms, take
x, index = torch.ones(4, device="cuda"), torch.zeros(4, dtype=torch.int64, device="cuda")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert (norms.grad_norms([x]), take.take_backward(x, index, 1, 0)) == (2, 4)
assert sum("GPU kernels cannot run" in str(w.message) for w in caught) == 1
assert _triton.describe().startswith("reference (")
"""
    broken = {"CC": str(tmp_path / "cc"), "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | broken)
