"""A product whose factors the model has just cast to float32 stays float32."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise.runtime._mode import current_mode

WIDE = torch.float32


def stored(x, w):
    x, w = x.float(), w.float()
    x.norm()
    return (x @ w.T + x[:] @ w.mT) / 2


def chosen(x, w):
    dtype = torch.float32 if w.ndim == 2 else x.dtype
    return F.linear(x.to(dtype), w.to(dtype))


def matched(x, w):
    dtype = x.float().dtype
    return F.linear(x.to(dtype), w.to(dtype))


def after_statistics(x, w):
    x.float().std() + w.float().norm()
    return F.linear(x, w)


def after_a_router(x, w):
    F.linear(x.float(), w.float())
    return F.linear(x.float(), w) + F.linear(x, w.float()) + F.linear(x, w)


KEPT = {
    "float": lambda x, w: F.linear(x.float(), w.float()),
    "to": lambda x, w: F.linear(x.to(torch.float32), weight=w.to(w.device, dtype=torch.float)),
    "type": lambda x, w: F.linear(x.type(torch.float32), w.type(torch.FloatTensor)),
    "constant": lambda x, w: torch.einsum("ti,ei->te", x.to(WIDE), w.to(WIDE)),
    "transposes": lambda x, w: x.float() @ w.float().T,
    "attributes": lambda x, w: x.float().data @ w.float().H,
    "views": lambda x, w: x.float().view(1, 6, -1)[0].mm(w.float().t().contiguous()),
    "views first": lambda x, w: torch.matmul(x.view(6, -1).float(), (w * 1).t().float()),
    "bias": lambda x, w: torch.addmm(w.new_zeros(4), x.float(), w.float().transpose(0, 1)),
    "stored": stored,
    "chosen": chosen,
}
NARROWED = {
    "input alone": lambda x, w: F.linear(x.float(), w),
    "weight alone": lambda x, w: F.linear(x, w.float()),
    "each other's type": lambda x, w: F.linear(x.to(w.dtype), w.type(x.dtype)),
    "a matched type": matched,
    "a device": lambda x, w: F.linear(x.to("cpu"), w.to("cpu")),
    "computed": lambda x, w: F.linear(x.float() * 2, w.float()),
    "after statistics": after_statistics,
    "after a router": after_a_router,
}


def operands(dtype=torch.float32):
    return torch.randn(6, 32).to(dtype).requires_grad_(), nn.Parameter(torch.randn(4, 32).to(dtype))


def assert_float32(results, x, w):
    exact = x.double() @ w.double().T
    for result in results:
        torch.testing.assert_close(result, exact.float())
        if result.requires_grad and w.dtype == torch.float32:
            grads = (
                torch.autograd.grad(y.square().sum(), w, retain_graph=True) for y in (result, exact)
            )
            torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", KEPT)
def test_both_factors_were_cast(name, grad_mode, dtype, half):
    x, w = operands(dtype)
    with grad_mode(), hw.autocast(half):
        result = KEPT[name](x, w)
    assert_float32([result], x, w)


@pytest.mark.parametrize("name", NARROWED)
def test_any_other_product_is_half(name):
    x, w = operands()
    with hw.autocast("bfloat16"):
        assert NARROWED[name](x, w).dtype == torch.bfloat16


def test_compiled_code_agrees():
    def run(x, w):
        return [f(x, w) for f in KEPT.values()], [f(x, w) for f in NARROWED.values()]

    torch.compiler.reset()
    x, w = operands()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    with hw.autocast("bfloat16"):
        kept, narrowed = compiled(x, w)
    assert {result.dtype for result in narrowed} == {torch.bfloat16}
    torch.testing.assert_close(torch.stack(kept), (x @ w.T).expand(len(kept), -1, -1))


@pytest.mark.tiny
@pytest.mark.parametrize("weights", ["float32", "master"])
def test_a_router_in_a_prepared_model(weights):
    class Router(nn.Linear):
        def forward(self, x):
            return F.linear(x.float(), self.weight.float())

    router, x = hw.prepare(Router(32, 4), policy=hw.Policy(weights=weights)), operands()[0]
    assert_float32([router(x) for _ in range(3)], x, router.weight)


@pytest.mark.parametrize(
    "options", [{"ops": {"linear": "half"}}, {"modules": {"": "half"}}, {"strict": True}]
)
def test_the_policy_comes_first(options):
    class Router(nn.Module):
        forward = staticmethod(KEPT["float"])

    with hw.autocast(hw.Policy("bfloat16", **options)):
        assert Router()(*operands()).dtype == torch.bfloat16


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_reruns_in_the_same_types(reentrant):
    x, w = operands()
    with hw.autocast("bfloat16"):
        inside = checkpoint(KEPT["float"], x, w, use_reentrant=reentrant)
        outside = checkpoint(F.linear, x.float(), w.float(), use_reentrant=reentrant)
    assert (inside.dtype, outside.dtype) == (torch.float32, torch.bfloat16)
    outside.sum().backward()
    w.grad = None
    inside.sum().backward()
    torch.testing.assert_close(w.grad, x.sum(0).expand_as(w))


def test_later_calls_are_not_watched():
    x, _ = operands()
    with hw.autocast("bfloat16"):
        table = current_mode().table
        x.float().square()
        assert current_mode().table is table
