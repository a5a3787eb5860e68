"""Products on a CPU without arithmetic for the half type."""

import functools

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings, worst_roundings
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import halfwise as hw
from halfwise.kernels.product import has_kernel

needs_kernel = pytest.mark.skipif(not has_kernel(), reason="needs AVX2")


class Products(TorchDispatchMode):
    """Collects the types that reach product kernels."""

    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in func.__name__ for word in ("mm", "conv", "attention", "rnn")):
            self.types.add(args[0].dtype)
        return func(*args, **kwargs or {})


LAYERS = {
    "linear": lambda: nn.Linear(40, 40),
    "convolution": lambda: nn.Conv1d(4, 4, 3),
    "transformer": lambda: nn.TransformerEncoderLayer(40, 2, 64, dropout=0),
    "lstm": lambda: nn.LSTM(40, 8),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_only_float32_kernels_run(layer, half, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", "widened")
    with Products() as products:
        with hw.autocast(half):
            output = layer()(torch.randn(3, 4, 40))
        output[0].sum().backward()
    assert products.types == {torch.float32}


def test_the_stock_kernel_can_be_chosen(half, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", "stock")
    with Products() as products, hw.autocast(half):
        nn.Linear(40, 40)(torch.randn(3, 40))
    assert products.types == {half}


@pytest.mark.parametrize("products", ["stock", "widened"])
def test_a_large_tied_table(products, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", products)
    ids = torch.tensor([5, 5, 9])

    def logits(table, bias):
        return F.linear(F.embedding(ids, table), table, bias)

    inputs = torch.randn(1 << 16, 64), torch.randn(1 << 16)
    errors = worst_roundings(logits, inputs, torch.bfloat16, hw.autocast(), mixed=(0, 1))
    assert max(errors) < 3


@pytest.mark.parametrize("sizes", [(1030, 9, 17), (9, 2100, 17), (17, 9, 1030), (1, 1100, 33)])
@pytest.mark.parametrize("product", [F.linear, lambda x, w, b: torch.addmm(b, x, w.T.contiguous())])
def test_tiles_round_once(product, sizes, half, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", "widened")
    rows, depth, columns = sizes
    inputs = torch.randn(rows, depth), torch.randn(columns, depth), torch.randn(columns)
    forward, backward, second = worst_roundings(product, inputs, half, hw.autocast(half))
    assert max(forward, backward) < 1.5
    assert second < 2.5


@pytest.mark.parametrize("products", ["stock", "widened"])
def test_selective_checkpointing_may_keep_products(products, half, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", products)
    model, x = nn.Sequential(nn.Linear(8, 3000), nn.Tanh(), nn.Linear(3000, 8)), torch.randn(4, 8)

    def run(*kept):
        context = functools.partial(create_selective_checkpoint_contexts, [*kept])
        with hw.autocast(half):
            y = checkpoint(model, x, use_reentrant=False, context_fn=context)
        with FlopCounterMode(display=False) as counter:
            return torch.autograd.grad(y.sum(), [*model.parameters()])[0], counter.get_total_flops()

    rerun, more = run()
    kept, fewer = run(torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    with FlopCounterMode(display=False):  # Any dispatch mode is given the same stock products.
        with hw.autocast(half):
            y = model(x)
        plain = torch.autograd.grad(y.sum(), model[0].weight)[0]
    assert torch.equal(kept, plain)
    assert torch.equal(kept, rerun)
    assert fewer == 3 * 2 * 4 * 8 * 3000 < more  # The three products of backward itself.


@needs_kernel
@pytest.mark.parametrize("layer", [LAYERS["linear"], LAYERS["lstm"]], ids=["linear", "lstm"])
def test_a_layer_makes_no_float32_product_when_nothing_watches(layer, half, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", "widened")
    with torch.autograd.profiler.profile() as profile:
        with hw.autocast(half):
            output = layer()(torch.randn(3, 4, 40))
        output[0].sum().backward()
    names = {event.key for event in profile.key_averages()}
    assert "_Product" in names
    assert not [name for name in names if name.endswith("mm") or "rnn" in name]


@needs_kernel
def test_a_compiled_layer_saves_half_factors_and_rounds_once(half, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", "widened")
    linear = torch.compile(hw.autocast(half)(F.linear), backend="aot_eager", dynamic=True)
    weight, bias = (nn.Parameter(torch.randn(s).to(half).float()) for s in [(50, 40), 50])
    for rows in 30, 45:
        x, seed = torch.randn(2, rows, 40).to(half).requires_grad_(), torch.randn(2, rows, 50)
        output = linear(x, weight, bias)
        assert {tensor.dtype for tensor in output.grad_fn.saved_tensors} == {half}
        wide = [tensor.detach().double().requires_grad_() for tensor in (x, weight, bias)]
        found, exact = (
            [y, *torch.autograd.grad(y, inputs, seed.to(half).to(y.dtype))]
            for y, inputs in [(output, (x, weight, bias)), (F.linear(*wide), wide)]
        )
        assert max(roundings(*pair, half) for pair in zip(found, exact, strict=True)) < 1.3
