"""Grouped products are half products with one rounding."""

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings, worst_roundings

import halfwise as hw
from halfwise.ops import _grouped

# Empty groups first, between and last; the rows after the last group belong to none.
ENDS = [0, 1, 300, 300, 333, 333]
SHAPES = {
    "rows": [(335, 12), (6, 12, 5)],
    "columns": [(6, 5, 12), (12, 335)],
    "depth": [(5, 335), (335, 12)],
}


def reference(a, b, offs):
    index = torch.arange(b.shape[1] if a.ndim == 3 else a.shape[b.ndim == 2], device=a.device)
    groups = F.one_hot(torch.bucketize(index, offs, right=True), len(offs) + 1)[:, :-1].to(a.dtype)
    equation = {(2, 3): "mg,mk,gkn->mn", (3, 2): "ng,gmk,kn->mn", (2, 2): "kg,mk,kn->gmn"}
    return torch.einsum(equation[a.ndim, b.ndim], groups, a, b)


def offsets():
    return torch.tensor(ENDS, dtype=torch.int32)


def fallback(a, b, offs):
    if not torch.compiler.is_compiling():
        import transformers.integrations.moe  # noqa: F401

    return torch.ops.transformers.grouped_mm_fallback(a, b, offs=offs)


@pytest.mark.parametrize("products", ["auto", "widened"])
@pytest.mark.parametrize("shapes", SHAPES)
def test_one_rounding_in_each_derivative(shapes, products, half, monkeypatch):
    def run(a, b):
        if a.dtype == torch.float64:
            return reference(a, b, offsets())
        result = F.grouped_mm(a, b, offs=offsets())
        assert result.dtype == half
        return result

    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", products)
    a, b = map(torch.randn, SHAPES[shapes])
    errors = worst_roundings(run, [a, b.mT.contiguous().mT], half, hw.autocast(half), (0, 1))
    assert max(errors[:2]) < 1.2
    assert errors[2] < 2.5  # The seed's gradient is the sum of two products.


SPELLINGS = {
    "functional": lambda a, b, offs: F.grouped_mm(mat_a=a, mat_b=b, offs=offs),
    "private": lambda a, b, offs: torch._grouped_mm(input=a, mat2=b, offs=offs),
    "aten": lambda a, b, offs: torch.ops.aten._grouped_mm.default(a, b, offs),
    "transformers": fallback,
}


def leaves(half):
    return [torch.randn(shape).to(half).float().requires_grad_() for shape in SHAPES["rows"]]


def assert_rounded_once(result, a, b, half):
    exact = reference(a.double(), b.double(), offsets())
    assert result.dtype == half
    assert roundings(result, exact) < 1.2
    grads = (torch.autograd.grad(y.sum(), (a, b)) for y in (result, exact))
    for grad, wanted in zip(*grads, strict=True):
        assert roundings(grad, wanted, half) < 1.05 * roundings(wanted.to(half), wanted)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling(name, half):
    a, b = leaves(half)
    with hw.autocast(half):
        result = SPELLINGS[name](a, b, offsets())
    assert_rounded_once(result, a, b, half)


@pytest.mark.parametrize(
    ("name", "half"), [("functional", "float16"), ("transformers", "bfloat16")]
)
def test_compiled(name, half):
    torch.compiler.reset()
    half = getattr(torch, half)
    a, b = leaves(half)
    SPELLINGS["transformers"](a, b, offsets())  # Its import cannot be traced.
    run = torch.compile(SPELLINGS[name], backend="aot_eager", fullgraph=True)
    with hw.autocast(half):
        result = run(a, b, offsets())
    assert_rounded_once(result, a, b, half)


def test_a_batch_needs_no_offsets():
    a, b = torch.randn(2, 3, 5), torch.randn(2, 5, 7)
    with hw.autocast("bfloat16"):
        assert torch.equal(F.grouped_mm(a, b), torch.bmm(a, b))


def test_a_float32_result_is_not_rounded():
    a, b = leaves(torch.bfloat16)
    with hw.autocast("bfloat16"):
        result = F.grouped_mm(a, b, offs=offsets(), out_dtype=torch.float32)
    torch.testing.assert_close(result, reference(a, b, offsets()))


@pytest.mark.parametrize("key", ["grouped_mm", "transformers::grouped_mm_fallback"])
@pytest.mark.parametrize("name", ["functional", "transformers"])
def test_a_rule_reaches_it(name, key):
    a, b = map(torch.randn, SHAPES["rows"])
    with hw.autocast(hw.Policy("bfloat16", ops={key: "float32"})):
        result = SPELLINGS[name](a, b, offsets())
    torch.testing.assert_close(result, reference(a, b, offsets()))


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("flips", [False, True])
def test_the_stock_kernel_gets_padded_rows(shapes, flips, device):
    a, b = (torch.randn(shape).bfloat16() for shape in SHAPES[shapes])
    a, b = (t.mT.contiguous().mT if flips else t for t in (a, b))
    offs = torch.tensor([0, 8, 304, 304, 335, 335], dtype=torch.int32)
    assert roundings(_grouped._stock(a, b, offs), reference(a.double(), b.double(), offs)) < 1.2


@pytest.mark.parametrize(
    ("ends", "message"), [([4, 2], "decrease"), ([4], "batch sizes"), (None, "offsets")]
)
def test_bad_offsets(ends, message):
    offs = ends and torch.tensor(ends, dtype=torch.int32)
    with hw.autocast("bfloat16"), pytest.raises((ValueError, RuntimeError), match=message):
        F.grouped_mm(torch.ones(4, 8), torch.ones(2, 8, 8), offs=offs)
