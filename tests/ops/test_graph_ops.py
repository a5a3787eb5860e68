"""Our kernels as `halfwise::` ops in a compiled graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import halfwise as hw
from halfwise import kernels
from halfwise.kernels.product import has_kernel

CLASSES = torch.tensor([0, 5, -100, 2])
ROWS = torch.tensor([[0, 3, 3], [6, 0, 0]])


def half(*shape):
    return torch.randn(shape).bfloat16().requires_grad_()


def batch_norm(x, weight):
    mean, variance = torch.zeros(3), torch.ones(3)
    return (
        F.batch_norm(x, mean, variance, weight, training=True).float()
        + (mean + variance)[:, None, None]
    )


def attend(x, **options):
    result = F.scaled_dot_product_attention(*x.permute(2, 0, 3, 1, 4), **options)
    return result.transpose(1, 2).view(*x.shape[:2], -1)


# A function, what makes its inputs, and the ops that its graphs hold.
CASES = {
    "int8 products": (
        hw.autocast(hw.Policy(products="int8"))(lambda x, w, b: F.linear(x, w, b)),
        lambda: [half(3, 480, 260), half(270, 260), half(270)],
        "sum_squares balance quantise multiply",
    ),
    "output layer and loss": (
        lambda x, w: hw.functional.linear_cross_entropy(x, w, CLASSES, softcap=3.0),
        lambda: [half(4, 8), half(9, 8)],
        "linear_loss",
    ),
    "log-probabilities": (
        lambda x, w: sum(hw.functional.linear_log_probs(x, w, CLASSES.abs() % 9, entropy=True)),
        lambda: [half(4, 8), half(9, 8)],
        "linear_loss",
    ),
    "cross-entropy": (
        lambda x: F.cross_entropy(x.t(), CLASSES, label_smoothing=0.1),
        lambda: [half(9, 4)],
        "cross_entropy_forward cross_entropy_backward",
    ),
    "embedding": (
        lambda table: F.embedding(ROWS, table, padding_idx=3),
        lambda: [half(7, 5)],
        "take_backward",
    ),
    "bags": (
        lambda table: F.embedding_bag(ROWS, table),
        lambda: [half(7, 5)],
        "route_rows",
    ),
    "layer norm": (
        lambda x, weight: F.layer_norm(x, (6,), weight),
        lambda: [half(4, 6), torch.randn(6, requires_grad=True)],
        "norm_forward norm_backward",
    ),
    "batch norm": (
        batch_norm,
        lambda: [half(2, 5, 4, 3).movedim(-1, 1), torch.randn(3, requires_grad=True)],
        "norm_forward norm_backward",
    ),
    "attention": (
        lambda x, mask: attend(x, attn_mask=mask),
        lambda: [half(2, 5, 3, 4, 8), torch.rand(5, 5) < 0.8],
        "attention_forward attention_backward",
    ),
    "experts": (
        lambda x, w: F.grouped_mm(x, w, offs=torch.tensor([3, 8], dtype=torch.int32)),
        lambda: [half(8, 16), half(2, 16, 8)],
        "grouped_mm",
    ),
    "GELU": (lambda x: F.gelu(x.t()), lambda: [half(256, 128)], "gelu"),
    "max pooling": (
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda: [half(2, 4, 24, 25)],
        "max_pool_forward max_pool_backward",
    ),
    "a large layer": (
        lambda x, weight, bias: F.linear(x, weight, bias)[:3],
        lambda: [half(40, 2048), nn.Parameter(torch.randn(2048, 2048)), half(2048)],
        "product_forward product_backward",
    ),
}
if has_kernel():
    CASES["a large layer on our kernel"] = CASES["a large layer"]


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


def recorded(calls):
    """Return a back end that notes each call of an op of ours, with its real arguments."""

    class Noting(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "halfwise":
                calls.append((target, *torch.fx.node.map_aggregate((args, kwargs), detached)))
            return target(*args, **kwargs)

    return aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(Noting(graph).run))


def detached(value):
    return value.detach() if isinstance(value, torch.Tensor) else value


def results(function, inputs):
    output = function(*inputs)
    seed = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], seed)


@pytest.mark.parametrize("name", CASES)
def test_the_graph_holds_sound_ops_and_gives_eagers_bits(name, monkeypatch):
    if name.startswith("a large layer"):
        monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", "widened" if "our" in name else "stock")
    function, make, names = CASES[name]
    function, inputs, calls = hw.autocast("bfloat16")(function), make(), []
    run = torch.compile(function, backend=recorded(calls), fullgraph=True)
    actual = results(run, inputs)
    assert {op.name() for op, *_ in calls} == {f"halfwise::{op}" for op in names.split()}
    torch.testing.assert_close(actual, results(function, inputs), rtol=0, atol=0)
    for op, args, kwargs in calls:
        torch.library.opcheck(op, args, dict(kwargs))
        with kernels.use("reference"):
            torch.library.opcheck(op, args, dict(kwargs), test_utils="test_faketensor")


def test_every_op_has_a_case():
    names = {op for *_, ops in CASES.values() for op in ops.split()}
    assert set(torch.ops.halfwise) <= names | {"dropout_mask"}


class Namespaces(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.namespace)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CASES)
def test_an_eager_call_does_not_go_through_the_dispatcher(name):
    function, make, _ = CASES[name]
    with Namespaces() as mode:
        results(hw.autocast("bfloat16")(function), make())
    assert "halfwise" not in mode.seen


def test_an_exported_program_runs_without_halfwise():
    class Loss(nn.Module):
        def forward(self, x):
            with hw.autocast("bfloat16"):
                return F.cross_entropy(x, CLASSES)

    program = torch.export.export(Loss(), (half(4, 9),)).run_decompositions()
    assert "halfwise" not in {getattr(n.target, "namespace", "") for n in program.graph.nodes}


def compiled(function, calls):
    function = hw.autocast("bfloat16")(function)
    return torch.compile(function, backend=recorded(calls), fullgraph=True)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_draws_new_masks_and_uses_the_same_in_backward(is_checkpointed):
    def twice(x):
        return torch.stack([F.dropout(x, 0.1), F.dropout(x, 0.1)])

    def function(x):
        return checkpoint(twice, x, use_reentrant=False) if is_checkpointed else twice(x)

    x, calls = torch.ones(300, 200).bfloat16().t().requires_grad_(), []
    run = compiled(function, calls)
    torch.manual_seed(1)
    first, second = run(x), run(x)
    torch.manual_seed(1)
    assert torch.equal(run(x), first)
    masks = torch.cat([first, second]).flatten(1) != 0
    assert (masks.double().mean(1) - 0.9).abs().max() < 0.005
    assert (masks.double().corrcoef() - torch.eye(4)).abs().max() < 0.02
    assert first.unique().tolist() == [0, torch.tensor(1 / 0.9).bfloat16()]
    assert torch.equal(torch.autograd.grad(first[0].sum(), x)[0], first[0])
    assert {op for op, *_ in calls} == {torch.ops.halfwise.dropout_mask.default}
    torch.library.opcheck(*calls[0][:2])


def test_attention_drops_the_same_weights_in_backward():
    value = torch.eye(16).bfloat16().expand(1, 2, 16, 16).clone().requires_grad_()
    query, calls = torch.zeros_like(value), []
    weights = compiled(F.scaled_dot_product_attention, calls)(query, query, value, dropout_p=0.5)
    assert weights.unique().tolist() == [0, 2 / 16]
    assert torch.equal(torch.autograd.grad(weights, value, value.detach())[0], weights.mT)
    assert len({op for op, *_ in calls}) == 3


def test_a_tied_table_gets_both_gradients():
    def function(table):
        return F.linear(F.embedding(ROWS, table, padding_idx=3), table)[..., :8]

    inputs, calls = [nn.Parameter(torch.randn(4096, 1024))], []
    actual = results(compiled(function, calls), inputs)
    torch.testing.assert_close(actual, results(hw.autocast("bfloat16")(function), inputs))
    assert torch.ops.halfwise.take_backward.default not in {op for op, *_ in calls}


RECTIFIERS = {
    "relu": torch.relu,
    "in place, on a view": lambda x: (x[1:].relu_(), x)[1],
    "relu6": nn.ReLU6(inplace=True),
    "hardtanh": lambda x: F.hardtanh(x, -0.5, max_val=2.0),
    "leaky": lambda x: F.leaky_relu(x, 0.25),
}


@pytest.mark.parametrize("name", RECTIFIERS)
def test_a_rectifier_saves_no_mask_and_has_eagers_gradient(name):
    function = hw.autocast("bfloat16")(lambda x: RECTIFIERS[name](x * 2) * 3)
    x, saved = half(257, 128), []
    x.detach()[1, :7] = torch.tensor([0, -0.0, 3, 1, -0.25, torch.inf, -torch.inf])
    run = torch.compile(function, backend="aot_eager_decomp_partition", fullgraph=True)
    torch.testing.assert_close(results(run, [x]), results(function, [x]), rtol=0, atol=0)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        run(x)
    assert {tensor.dtype for tensor in saved} == {torch.bfloat16}
