"""Our kernels as `halfwise::` ops in a compiled graph."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode

import halfwise as hw
from halfwise import kernels

CLASSES = torch.tensor([0, 5, -100, 2])


def half(*shape):
    return torch.randn(shape).bfloat16().requires_grad_()


# A function, what makes its inputs, and the ops that its graphs hold.
CASES = {
    "cross-entropy": (
        lambda x: F.cross_entropy(x.t(), CLASSES, label_smoothing=0.1),
        lambda: [half(9, 4)],
        "cross_entropy_forward cross_entropy_backward",
    ),
}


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
def test_the_graph_holds_sound_ops_and_gives_eagers_bits(name):
    function, make, names = CASES[name]
    function, inputs, calls = hw.autocast("bfloat16")(function), make(), []
    run = torch.compile(function, backend=recorded(calls), fullgraph=True, dynamic=True)
    actual = results(run, inputs)
    assert {op.name() for op, *_ in calls} == {f"halfwise::{op}" for op in names.split()}
    torch.testing.assert_close(actual, results(function, inputs), rtol=0, atol=0)
    for op, args, kwargs in calls:
        torch.library.opcheck(op, args, dict(kwargs))
        with kernels.use("reference"):
            torch.library.opcheck(op, args, dict(kwargs), test_utils="test_faketensor")


def test_every_op_has_a_case():
    names = {op for *_, ops in CASES.values() for op in ops.split()}
    assert set(torch.ops.halfwise) <= names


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
    class Loss(torch.nn.Module):
        def forward(self, x):
            with hw.autocast("bfloat16"):
                return F.cross_entropy(x, CLASSES)

    program = torch.export.export(Loss(), (half(4, 9),)).run_decompositions()
    assert "halfwise" not in {getattr(n.target, "namespace", "") for n in program.graph.nodes}
