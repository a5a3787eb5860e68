"""Ordinary model and loss code whose result would be far off in a half type."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise.policy import canonical, default_entry

NORMS = {"layer_norm", "group_norm", "rms_norm"}


def listed(name):
    """Return the ops in one of the lists from which PyTorch builds CUDA's autocast."""
    header = (Path(torch.__path__[0]) / "include/ATen/autocast_mode.h").read_text()
    body = re.search(rf"#define AT_FORALL_{name}\(_\)(.*\\\n)*.*", header)[0]
    return {canonical(op) for op in re.findall(r"\s_\((?:ADD_NS\()?(\w+)", body)}


def test_no_rule_is_coarser_than_cudas_autocast():
    wide = listed("FP32") | listed("FP32_SET_OPT_DTYPE") | listed("DIFFERENT_REDISPATCH_SIGNATURE")
    promoted = listed("PROMOTE")
    assert {"softmax", "interpolate", "norm"} < wide
    assert "tensordot" in promoted
    assert {op for op in wide if default_entry(op).rule != "float32"} <= NORMS
    assert not {op for op in promoted if default_entry(op).rule == "half"}


def far(h):
    return h > 1


# Each takes [-1, 0.125, 9.5, 400], which both half types hold.
IN_BOTH = {
    "softmax": lambda h: h[:3].softmax(0),
    "log_softmax": lambda h: F.log_softmax(h, 0),
    "softmin": lambda h: F.softmin(h, 0),
    "temperature": lambda h: hw.functional.log_softmax(h, temperature=0.7),
    "normalize": lambda h: F.normalize(h, dim=0),
    "interpolate": lambda h: F.interpolate(h[None, None], 7, mode="linear"),
    "lp_pool": lambda h: F.lp_pool1d(h[None], 2, 2),
    "sum_to_size": lambda h: h.sum_to_size(1),
    "number over": lambda h: 3 / h,
    "sigmoid": lambda h: 1 - torch.sigmoid(h[:3]),
    "expit": lambda h: torch.special.expit(h[:3]),
    "tanh": lambda h: 1 - nn.Tanh()(h / 2),
    "erf": lambda h: 1 - (h / 4).erf(),
    "integers": lambda h: torch.arange(4093, 4097) + h,
    "integer factor": lambda h: torch.mul(h, other=torch.arange(4093, 4097).int()),
    "integer scalar": lambda h: h / torch.tensor(70_001),
    "integers joined": lambda h: torch.cat([torch.arange(4093, 4097), h]),
    "integers stacked": lambda h: torch.stack((h, torch.arange(4093, 4097))),
    "integers chosen": lambda h: torch.where(far(h), torch.arange(4093, 4097), h),
    "offset": lambda h: h + 4097,
    "epsilon": lambda h: h + (1 + 1e-7),
    "reflected epsilon": lambda h: (1 - 1e-7) - h,
    "shrinking": lambda h: h * (1 - 1e-7),
    "filled epsilon": lambda h: h.masked_fill(far(h), 1 - 1e-7),
    "square": lambda h: h * h,
    "square by name": lambda h: torch.mul(input=h, other=h),
}
IN_FLOAT16 = {
    "two columns": lambda h: h[2:] * h[3:],
    "factor": lambda h: 255 * h,
    "divisor": lambda h: h / 0.001,
    "where": lambda h: torch.where(far(h), 1e6, h),
    "where a scalar": lambda h: h.where(far(h), torch.tensor(1e6)),
    "masked_fill": lambda h: h.masked_fill(far(h), -1e6),
    "tiny fill": lambda h: h.masked_fill(far(h), 1e-8),
    "pad": lambda h: F.pad(h, (0, 1), value=1e6),
    "full_like": lambda h: torch.full_like(h, 1e6),
    "new_full": lambda h: h.new_full((4,), 1e9),
    "index_fill": lambda h: h.index_fill(0, torch.tensor([1]), 1e6),
    "scatter": lambda h: h.scatter(0, torch.tensor([1]), 1e6),
    "threshold": lambda h: F.threshold(h, 0, 1e6),
    "lower bound": lambda h: h.clamp(min=1e6),
    "maximum": lambda h: torch.maximum(h, torch.tensor(1e-8)),
    "pad_sequence": lambda h: nn.utils.rnn.pad_sequence([h, h[:1]], padding_value=1e6),
}
CASES = IN_BOTH | IN_FLOAT16


def sample(dtype):
    return torch.tensor([-1, 0.125, 9.5, 400], dtype=dtype, requires_grad=True)


def assert_right(result, case):
    assert result.dtype == torch.float32
    exact = case(sample(torch.float64))
    torch.testing.assert_close(result.double(), exact, rtol=1e-5, atol=2e-7)


@pytest.mark.parametrize("size", ["large", pytest.param("tiny", marks=pytest.mark.tiny)])
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_float32s(name, size, device):
    for half in [torch.float16, torch.bfloat16][: 1 + (name in IN_BOTH)]:
        with hw.autocast(half):
            result = CASES[name](sample(half))
        assert_right(result, CASES[name])


def test_compiled_results_are_the_same():
    cases = {name: case for name, case in CASES.items() if name != "pad_sequence"}

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run(h, p):
        gated = h.expand(2, 4).clone() * h.sigmoid().view(1, 4)
        p.clamp_(min=1e-8).add_(torch.tensor([0, -1e6]))
        return [case(h) for case in cases.values()], gated, torch.rand_like(h)

    p = torch.zeros(2).half()
    with hw.autocast("float16"):
        results, gated, draws = run(sample(torch.float16).detach(), p)
    for result, case in zip(results, cases.values(), strict=True):
        assert_right(result, case)
    assert (gated.dtype, draws.dtype) == (torch.float16, torch.float32)
    assert p.tolist() == [2**-24, -65_504]


@pytest.mark.parametrize("case", [*CASES.values(), torch.rand_like], ids=[*CASES, "rand_like"])
def test_a_strict_policy_keeps_the_half_type(case):
    h = sample(torch.float16)
    with hw.autocast(hw.Policy("float16", strict=True)):
        assert torch.cat([case(h).flatten(), h]).dtype == torch.float16


def test_a_strict_policy_keeps_the_half_type_in_products_and_attention(half):
    x, weight = torch.randn(3, 8).to(half), torch.randn(8, 8)
    attention, bilinear = nn.MultiheadAttention(8, 2), nn.Bilinear(8, 8, 2)

    def types(policy):
        with hw.autocast(policy):
            products = bilinear(x, x), torch.tensordot(x, weight, 1), torch.inner(x, weight)
            weights = attention(x, x, x, average_attn_weights=False)[1]
            return {result.dtype for result in (*products, weights)}

    assert types(half) == {torch.float32}
    assert types(hw.Policy(half, strict=True)) == {half}
    with hw.autocast(hw.Policy(half, strict=True, ops={"softmax": "float32"})):
        assert x.softmax(1).dtype == torch.float32


def test_integers_are_compared_exactly(half, device):
    with hw.autocast(hw.Policy(half, strict=True)):
        found = torch.arange(4095, 4098) <= torch.tensor([4096], dtype=half)
    assert found.tolist() == [True, True, False]


def test_ordinary_arithmetic_stays_half(half):
    h, other = torch.ones(2, 4, dtype=half), torch.ones(2, 4, dtype=half)
    packed = nn.utils.rnn.pack_padded_sequence(h[..., None], [2] * 4)
    with hw.autocast(half):
        results = [h * other, h + 1, 1 - h, h * 0.7, h / 8, h * far(h), F.pad(h, (1, 1))]
        results += [h.scatter(1, torch.tensor([[0]]), 1.0), h.softmax(1, dtype=half)]
        results += [nn.utils.rnn.pad_packed_sequence(packed)[0], torch.randn_like(h)]
    assert {result.dtype for result in results} == {half}


@pytest.mark.parametrize("size", ["large", pytest.param("tiny", marks=pytest.mark.tiny)])
def test_float32_results_still_go_in_place_and_into_out(size, half, device):
    h, out = sample(half), torch.empty(4, dtype=half)
    with hw.autocast(half):
        h.softmax(0).mul_(2).sum().backward()
        h = h.detach()
        for op, args in (torch.softmax, [0]), (torch.sigmoid, []), (torch.mul, [h.tanh()]):
            assert op(h, *args, out=out) is out
            assert torch.equal(out, op(h, *args).to(half))
        assert torch.where(far(h), torch.tensor(1e6), h, out=out).isfinite().all()
        assert h.mul_(h.sigmoid()).add_(torch.arange(4)).sigmoid_() is h


def test_softmax_keeps_no_float32_copy(half, device):
    h, saved = torch.randn(4, 8).to(half).requires_grad_(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, hw.autocast(half):
        result = h.softmax(1)
    assert result.grad_fn.next_functions[0][0].variable is h
    assert [tensor.dtype for tensor in saved] == [half]


def test_a_confident_sigmoid_has_its_loss_and_gradient(half, device):
    logit = torch.tensor([9.5], dtype=half, requires_grad=True)
    with hw.autocast(half):
        kept = logit.sigmoid() * torch.ones_like(logit)
        loss = F.binary_cross_entropy(kept, torch.zeros(1))
    loss.backward()
    assert [loss.item(), logit.grad.item()] == pytest.approx([9.5, 1], 1e-3)


def test_a_gate_leaves_the_larger_tensor_half(half, device):
    h = torch.randn(2, 3, 4, 4).to(half).requires_grad_()
    logits = torch.randn(2, 3).to(half)
    with hw.autocast(half):
        gate = logits.sigmoid().view(2, 3, 1, 1)
        results = [h * gate, gate.expand_as(h) * h]
        results += [checkpoint(torch.mul, h, gate, use_reentrant=way) for way in (False, True)]
        assert (h * gate.clone()).dtype == (h * gate.mul_(1e6)).dtype == torch.float32
    for result in results:
        assert torch.equal(result, h * logits.float().sigmoid().to(half).view(2, 3, 1, 1))


DRAWS = {
    "rand_like": torch.rand_like,
    "rand_like with a type": lambda h: torch.rand_like(h, dtype=h.dtype),
    "rand": lambda h: torch.rand(h.shape, dtype=h.dtype),
    "out": lambda h: torch.rand(h.shape, out=h),
    "uniform_": lambda h: h.uniform_(),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", DRAWS)
def test_a_rare_event_has_its_rate(name, strict, half, device):
    with hw.autocast(hw.Policy(half, strict=strict)):
        draws = DRAWS[name](torch.empty(400_000, dtype=half))
    assert draws.dtype == (torch.float32 if name == "rand_like" and not strict else half)
    assert 20 < (draws < 1e-4).sum() < 65
    assert draws.max() < 1
