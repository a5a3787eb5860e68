"""Compiles what each call would launch, for real GPUs, without one."""

import types

import pytest
import torch
from cpu_cases.test_eight_bit import product
from cpu_cases.test_update import KINDS, RULES, make_slot, step

from halfwise.kernels._triton import support
from halfwise.kernels.cross_entropy import cross_entropy_backward, cross_entropy_forward
from halfwise.kernels.normalise import ChannelNorm, RowNorm, norm_backward, norm_forward
from halfwise.kernels.norms import grad_norms
from halfwise.kernels.take import take_backward
from halfwise.kernels.verdict import move_scale, restored, stayed_finite, summarise

triton = pytest.importorskip("triton")


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def assembly(request, monkeypatch):
    """Compile each launch instead of running it, and return the PTX by kernel name."""
    from triton.backends.compiler import GPUTarget

    from halfwise.kernels._triton import launch

    if launch.INTERPRETED:
        pytest.skip("TRITON_INTERPRET is set")

    def load(each):
        compiled = each.kernel.warmup(*each.arguments, grid=(1,), **each.options)
        assert compiled.asm["cubin"]
        assert f".target sm_{request.param}" in compiled.asm["ptx"]
        found[each.kernel.__name__] = compiled.asm["ptx"]
        return lambda: None

    found = {}
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
        get_current_device=lambda: f"sm_{request.param}",  # A key in Triton's caches.
        get_current_stream=lambda _: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "_load", load)
    monkeypatch.setattr(support, "DEVICE_TYPE", "cpu")
    monkeypatch.delenv("HALFWISE_KERNELS", raising=False)
    return found


@pytest.mark.parametrize(
    ("kind", "rule"),
    list(zip(KINDS, ["sgd", "adam", "nesterov", "adamw", "momentum"], strict=True)),
)
def test_update(assembly, kind, rule):
    options = RULES[rule] | ({"lr": torch.tensor(0.1)} if rule in ("adamw", "nesterov") else {})
    step([make_slot(kind, torch.ones(8), options, KINDS[kind][0])], options)
    ptx = assembly["_update"]
    assert "ld.global.v" in ptx
    assert "st.global.v" in ptx
    for inexact in ("fma.rn.f32", ".approx", ".ftz", "div.full"):
        assert inexact not in ptx


def test_norms(assembly):
    grad_norms([torch.ones(8)])
    assert list(assembly) == ["_sum_chunks", "_sum_tensors"]
    assert "ld.global.v4" in assembly["_sum_chunks"]


@pytest.mark.parametrize(
    ("classes", "weighted", "smoothing"), [(50_257, False, 0.0), (100, True, 0.1)]
)
def test_cross_entropy(assembly, classes, weighted, smoothing):
    logits, weight = torch.ones(2, classes).bfloat16(), torch.ones(classes) if weighted else None
    options = torch.zeros(2).long(), weight, -100, smoothing
    losses, stats = cross_entropy_forward(logits, *options)
    cross_entropy_backward(losses, logits, stats, *options)
    for name in ("_forward", "_backward"):
        assert "__assertfail" in assembly[name]
        assert "ld.global.v4" in assembly[name]
    assert "st.global.v4" in assembly["_backward"]


@pytest.mark.parametrize(
    ("assembly", "bits"), [(80, torch.int8), (90, torch.float8_e4m3fn)], indirect=["assembly"]
)
def test_eight_bit(assembly, bits):
    matrix = torch.ones(256, 256).bfloat16()
    product(matrix, matrix, bits, torch.ones(256), torch.bfloat16)
    names = "_sum_squares", "_balance", "_find_shares", "_find_peaks", "_quantise", "_rescale"
    assert {*assembly} == {*names}
    assert "ld.global.v4" in assembly["_quantise"]
    for inexact in ("fma.rn.f32", ".approx", "div.full"):
        assert inexact not in assembly["_quantise"]


def test_cross_entropy_reads_padded_rows_in_vectors(assembly):
    logits, target = torch.ones(2, 50_304).bfloat16()[:, :50_257], torch.zeros(2).long()
    cross_entropy_backward(torch.ones(2), logits, torch.ones(2, 3), target, None, -100, 0.0, 64)
    assert "ld.global.v4" in assembly["_backward"]


def test_take(assembly):
    take_backward(torch.ones(200, 64).half(), torch.zeros(200).long(), 9, 0)
    assert "__assertfail" in assembly["_resolve"]
    assert "atom." not in assembly["_sum_segments"]


def test_row_norm(assembly):
    plan, x, weight = RowNorm((768,), True, 1e-5), torch.ones(2, 768).bfloat16(), torch.ones(768)
    _, mean, rstd = norm_forward(plan, x, weight, weight)
    norm_backward(plan, x, x, weight, mean, rstd, [True] * 3)
    assert list(assembly) == ["_rows_forward", "_rows_backward", "_sum_parts"]
    for name in ("_rows_forward", "_rows_backward"):
        assert "st.global.v" in assembly[name]


@pytest.mark.parametrize("batch", [2, 512])
def test_batch_norm(assembly, batch):
    x, ones = torch.ones(batch, 2, 16, 16).bfloat16(), torch.ones(2)
    norm_backward(ChannelNorm(0, True, 1e-5), x, x, ones, ones, ones, [True] * 3)
    assert "ld.global.v4" in assembly["_batch_backward"]
    assert "st.global.v4" in assembly["_batch_backward"]


def test_verdict(assembly):
    norms, ones = torch.ones(3).double(), torch.ones(3)
    summarise(norms, norms, torch.tensor(True), ones[0], 1.0)
    stayed_finite(ones, ones)
    restored(*[ones.int()] * 3, torch.tensor(True))
    move_scale(ones[0], torch.tensor(0), torch.tensor(True), torch.tensor(False), (1, 8), 500)
    assert list(assembly) == ["_summarise", "_stayed_finite", "_restore", "_move_scale"]
    assert "sqrt.rn.f64" in assembly["_summarise"]
