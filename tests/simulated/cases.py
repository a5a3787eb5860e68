"""CUDA's code paths: which ops they launch, and what they compute if those ops are sound."""

import contextlib

import pytest
import simulated_cuda
import torch
import torch.nn.functional as F
from frameworks import every_policy
from functorch.compile import make_boxed_func
from graphs import no_waiting
from rounding import roundings
from simulated_cuda.cost import Work
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.utils._pytree import tree_leaves
from toys import Tagger, assert_same, batch, network, prepared
from traffic import totals, work_of

import halfwise as hw
from halfwise import kernels

simulated_cuda.install()
pytestmark = pytest.mark.tiny
SHAPE = (6, 4, 30, 10)


def launched(function, *inputs, policy="bfloat16"):
    """Return the result, and the work of it and of its gradient."""
    with simulated_cuda.logging() as log:
        with hw.autocast(policy):
            result = function(*inputs)
        if result.requires_grad:
            torch.autograd.grad(result, inputs, torch.empty_like(result))
    return result, log


def leaf(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("cuda", dtype).requires_grad_()


def indices(*shape):
    return torch.arange(torch.Size(shape).numel()).remainder(5).view(shape).cuda()


def derivatives(function, x):
    """Return the result, and the first and second derivative of something that depends on it."""
    y = function(x)
    seed = torch.arange(y.numel()).remainder(7).add(1).view(y.shape).to(y)
    (plain,) = torch.autograd.grad(y, x, seed, retain_graph=True)
    (first,) = torch.autograd.grad(y, x, seed.requires_grad_(), create_graph=True)
    return y, plain, first, *torch.autograd.grad(first, seed, x.detach().flip(0))


REDUCTIONS = {
    "sum": lambda x: x.sum((0, 2)),
    "sum to half": lambda x: torch.sum(x, dtype=torch.float16),
    "mean": lambda x: x.mean(),
    "mean by NumPy's names": lambda x: torch.mean(x, axis=-1, keepdims=True),
    "vector_norm": torch.linalg.vector_norm,
    "norm": lambda x: x.norm(dim=(0, -1)),
    "norm of each row": lambda x: torch.norm(x, 2, 2, True),
    "linalg.norm": lambda x: torch.linalg.norm(x, dim=2),
}


@pytest.mark.parametrize("shape", [SHAPE, (2, 2, 2, 2)])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_makes_no_float32_copy(name, shape):
    x = leaf(*shape)
    result, log = launched(REDUCTIONS[name], x)
    assert result.dtype == (torch.float16 if "half" in name else torch.float32)
    assert log[0].name in ("sum", "linalg_vector_norm")
    assert shape != SHAPE or sum(work.bytes for work in log) < 6 * x.nbytes


OTHER_NORMS = {
    "1": lambda x: x.norm(1, -1),
    "3": lambda x: torch.linalg.vector_norm(x, 3),
    "matrix": lambda x: torch.linalg.norm(x, 1, (0, 1)),
    "of zeros": lambda x: (x * 0).norm(dim=0),
}


@pytest.mark.parametrize("name", REDUCTIONS | OTHER_NORMS)
def test_a_reduction_rounds_once(monkeypatch, name):
    monkeypatch.setattr(simulated_cuda, "computes", True)
    function, x = (REDUCTIONS | OTHER_NORMS)[name], leaf(*SHAPE)
    with hw.autocast("bfloat16"):
        actual = derivatives(function, x)
    function = torch.sum if "half" in name else function
    exact = derivatives(function, x.detach().cpu().double().requires_grad_())
    for got, want in zip(actual, exact, strict=True):
        assert got.shape == want.shape
        rtol = 1.01 * 2**-8 if got.itemsize == 2 else 1e-4
        torch.testing.assert_close(got.cpu().double(), want, rtol=rtol, atol=1e-5)


def bag(table, **options):
    return F.embedding_bag(indices(8, 3), table, **options)


STOCK = {
    "nearest": (SHAPE, lambda x: F.interpolate(x, scale_factor=2)),
    "nearest-exact": (SHAPE[1:], lambda x: F.interpolate(x, 7, mode="nearest-exact")),
    "global pooling": (SHAPE, nn.AdaptiveAvgPool2d((1, 1))),
    "max pooling": (SHAPE, nn.MaxPool2d(3, 2)),
    "many lookups": ((500, 8), lambda table: F.embedding(indices(3073), table)),
    "bags": ((500, 8), bag),
    "the largest in frozen bags": ((500, 8), lambda table: bag(table.detach(), mode="max")),
}
WIDENED = {
    "bilinear": (SHAPE, lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    "adaptive pooling": (SHAPE, nn.AdaptiveAvgPool2d((1, 4))),
    "average pooling": (SHAPE, nn.AvgPool2d(3, 1)),
    "the largest in bags": ((500, 8), lambda table: bag(table, mode="max")),
}


@pytest.mark.parametrize("name", STOCK | WIDENED)
def test_only_a_sound_kernel_reads_half(name):
    shape, function = (STOCK | WIDENED)[name]
    result, log = launched(function, x := leaf(*shape))
    assert result.dtype == (torch.float32 if name == "bilinear" else torch.bfloat16)
    assert (Work("_to_copy", 1, 3 * x.nbytes) in log) == (name in WIDENED)


@pytest.mark.parametrize(("count", "is_stock"), [(3072, False), (3073, True), (1 << 18, False)])
def test_which_kernel_sums_an_embeddings_gradient(count, is_stock):
    _, log = launched(lambda table: F.embedding(indices(count), table), leaf(5, 2))
    names = [work.name for work in log]
    assert ("embedding_dense_backward" in names) == is_stock
    assert ("triton _sum_segments" in names) != is_stock


@pytest.mark.parametrize(
    ("norm", "dtype", "layout", "expected"),
    [
        (nn.BatchNorm2d, torch.bfloat16, None, "native_batch_norm, triton _batch_backward"),
        (nn.BatchNorm2d, torch.bfloat16, torch.channels_last, "native_batch_norm, _backward"),
        (nn.BatchNorm2d, torch.float16, None, "cudnn_batch_norm, cudnn_batch_norm_backward"),
        (nn.LayerNorm, torch.bfloat16, None, "_rows_forward, _rows_backward"),
        (nn.RMSNorm, torch.float16, None, "_rows_forward, _rows_backward"),
    ],
)
def test_a_norm_is_one_op_each_way(norm, dtype, layout, expected):
    x = leaf(6, 10, 30, 10, dtype=dtype).to(memory_format=layout or torch.contiguous_format)
    _, log = launched(norm(10, device="cuda"), x, policy=dtype)
    names = [work.name for work in log if work.bytes > x.nbytes]
    for name, part in zip(names, expected.split(", "), strict=True):
        assert part in name


def test_cudnns_batch_norm_gets_the_right_arguments(monkeypatch):
    monkeypatch.setattr(simulated_cuda, "computes", True)
    x, ours, exact = (
        leaf(*SHAPE, dtype=torch.float16),
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4).double(),
    )
    with hw.autocast("float16"):
        actual = derivatives(ours.cuda(), x)
    wanted = derivatives(exact, x.detach().cpu().double().requires_grad_())
    for got, want in zip((*actual, ours.running_var), (*wanted, exact.running_var), strict=True):
        assert roundings(got.cpu(), want, torch.float16) < 2


def test_a_step_of_a_convolutional_net_moves_less_than_under_autocast():
    def make():
        blocks = [(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(2)]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4000)
        images, classes = torch.empty(2, 8, 64, 64), torch.zeros(2, dtype=torch.int64)
        model = nn.Sequential(*blocks[0], *blocks[1], *head)
        return model, lambda model: F.cross_entropy(model(images), classes)

    ours, theirs = (totals(work_of(make, is_ours)[0]) for is_ours in (True, False))
    assert ours[1] <= theirs[1]
    assert ours[0] <= theirs[0] + 18  # Most of these guard the running statistics.


def test_the_device_refuses_a_host_tensor_and_can_refuse_a_wait():
    x = leaf(3)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    for wait in x.sum().item, x.tolist, lambda: x[x > 0], torch.ones(3).cuda:
        with no_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
            wait()


@every_policy
def test_a_whole_step_reads_nothing_from_the_device(policy):
    with torch.device("cuda"):
        model, words, rate = Tagger(), torch.zeros(4, 6, dtype=torch.int64), torch.tensor(0.1)
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    _, optimizer = hw.prepare(model, optimizer, policy=policy, max_grad_norm=1.0)
    for rule in contextlib.nullcontext(), no_waiting():
        with rule:
            optimizer.zero_grad()
            optimizer.backward(model(words))
            optimizer.step()


def test_a_compiled_model_is_fit_for_reduce_overhead():
    """Inductor leaves out of its CUDA graphs any op that is on the host, or reads a value."""
    graphs = []

    def note(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    with torch.device("cuda"):
        model, words = hw.prepare(Tagger(), policy="float16"), torch.zeros(4, 6, dtype=torch.int64)
    run = torch.compile(model, backend=aot_autograd(fw_compiler=note), fullgraph=True)
    for rule in contextlib.nullcontext(), no_waiting():
        with rule:
            run(words).backward()
    assert len(graphs) == 2
    # Inductor would copy padded logits for an op that insists on its strides.
    op = torch.ops.halfwise.cross_entropy_backward.default
    (gradient,) = graphs[1].graph.find_nodes(op="call_function", target=op)
    assert torch.Tag.flexible_layout in op.tags
    assert gradient.meta["val"].stride() == (5056, 1)
    for graph in graphs:
        assert get_first_incompatible_cudagraph_node(graph) is None
        values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes if node.users])
        assert all(value.is_cuda for value in values if isinstance(value, torch.Tensor))


# On a GPU, autograd calls hooks on a thread of its own.
def test_a_plain_backward_undoes_every_pass_of_a_bad_batch():
    with torch.device("cuda"):
        (model, optimizer), x = prepared(network(), "bfloat16"), batch()[0]
    before = [buffer.cpu() for buffer in model.buffers()]
    with pytest.MonkeyPatch.context() as patch, kernels.use("reference"):
        patch.setattr(simulated_cuda, "computes", True)
        loss = model(x) - torch.no_grad()(model)(x + 1)
        (loss.sum() * torch.nan).backward()
        optimizer.step()
    assert_same([buffer.cpu() for buffer in model.buffers()], before)


def test_an_error_in_backward_names_the_users_line():
    model = hw.prepare(network().cuda(), policy=hw.Policy(weights="stochastic"))
    with pytest.raises(hw.PrecisionError, match=rf"{__file__}:\d+ would give"):
        model(batch()[0].cuda()).sum().backward()


def test_a_loss_scale_moves_in_one_launch():
    model, optimizer = prepared(nn.Linear(8, 2).cuda(), "float16")
    optimizer.backward(model(batch()[0].cuda()).sum())
    with simulated_cuda.logging() as log:
        optimizer.step()
    names = [work.name for work in log]
    assert "triton _move_scale" in names
    assert "where" not in names


def test_a_float32_rms_norm_is_the_fused_op():
    _, log = launched(nn.RMSNorm(10, device="cuda"), leaf(*SHAPE, dtype=torch.float32))
    assert [work.name for work in log] == ["_fused_rms_norm", "_fused_rms_norm_backward"]
