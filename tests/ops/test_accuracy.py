"""One rounding, against float64, in forward, backward and double backward."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from rounding import roundings, worst_roundings
from torch import nn, rand, randint, randn

import halfwise as hw
from halfwise import kernels

aten = torch.ops.aten
LONG = 6000


def rows():
    return randn(5, 24), randint(5, (LONG,))


def cells():
    return randn(5, 24), randint(5, (LONG, 24))


def into_rows():
    return randn(5, 24), randint(5, (LONG,)), rand(LONG, 24)


def into_cells():
    return randn(5, 24), randint(5, (LONG, 24)), rand(LONG, 24)


def shaped(*shape, mean=0.0, std=1.0, count=1):
    return lambda: [mean + std * randn(shape) for _ in range(count)]


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def resized(mode, layout=torch.clone):
    return lambda x: F.interpolate(layout(x), scale_factor=12, mode=mode)


IMAGE = shaped(2, 8, 40, 40, mean=1)

# name: (inputs, function)
CASES = {
    "embedding": (rows, lambda w, i: F.embedding(i, w)),
    "torch.embedding": (rows, torch.embedding),
    "embedding by frequency": (rows, lambda w, i: F.embedding(i, w, scale_grad_by_freq=True)),
    "index_select": (rows, lambda x, i: torch.index_select(input=x.T, dim=-1, index=i.int())),
    "x[i]": (rows, lambda x, i: x[i - 5]),
    "x[list]": (rows, lambda x, i: x[i.tolist()]),
    "x[array]": (rows, lambda x, i: x[:, np.asarray(i.cpu())]),
    "x[..., i, None]": (rows, lambda x, i: x.view(4, 6, 5)[1:, ..., i.view(2, -1), None]),
    "x[i, j]": (rows, lambda x, i: x[i, i.flip(0)]),
    "x[i, :, j]": (rows, lambda x, i: x.view(5, 4, 6)[i, :, i]),
    "aten.index": (rows, lambda x, i: aten.index.Tensor(x, [i])),
    "take": (cells, torch.take),
    "gather": (cells, lambda x, i: x.gather(0, i)),
    "take_along_dim": (cells, lambda x, i: x.take_along_dim(i, 0)),
    "take_along_dim broadcast": (
        cells,
        lambda x, i: x.T[:, None].take_along_dim(i.T[..., None], 2),
    ),
    "repeat": (shaped(3, 8), lambda x: x.repeat(60, 20)),
    "repeat_interleave": (shaped(24), lambda x: x.repeat_interleave(torch.full((24,), 900))),
    "expand": (shaped(1, 24, 1), lambda x: x.expand(300, 24, 20)),
    "broadcast": (lambda: (randn(40, 24, 9, 9), randn(24, 1, 1)), torch.add),
    "index_add": (into_rows, lambda x, i, s: x.index_add(0, i, s)),
    "index_add_": (into_rows, lambda x, i, s: x.T.clone().index_add_(1, i, s.T, alpha=0.3)),
    "index_put_": (into_rows, lambda x, i, s: x.clone().index_put_((i,), s, accumulate=True)),
    "index_reduce": (into_rows, lambda x, i, s: x.index_reduce(0, i, s, "mean")),
    "put": (into_cells, lambda x, i, s: x.put(i, s, True)),
    "scatter_add_": (into_cells, lambda x, i, s: x.clone().scatter_add_(0, i, s)),
    "scatter_reduce": (into_cells, lambda x, i, s: x.scatter_reduce(0, i, s, "mean")),
    "Tensor.unfold": (shaped(3, 900), lambda x: x.unfold(1, 300, 1)),
    "unfold": (shaped(1, 2, 24, 24), lambda x: F.unfold(x, 9)),
    "fold": (shaped(1, 144, 625, mean=1), lambda x: F.fold(x, 36, 12)),
    "pad": (shaped(1, 8, 4, 4), lambda x: F.pad(x, (40,) * 4, "replicate")),
    "aten.pad": (shaped(1, 8, 4, 4), lambda x: aten.replication_pad2d(x, (40,) * 4)),
    "nearest": (shaped(1, 8, 6, 6), resized("nearest", last)),
    "linear": (shaped(1, 8, 9), resized("linear")),
    "bilinear": (shaped(1, 8, 6, 6), resized("bilinear")),
    "bicubic": (shaped(1, 8, 6, 6), resized("bicubic", last)),
    "trilinear": (shaped(1, 2, 3, 3, 3), resized("trilinear")),
    "aten.upsample": (shaped(1, 8, 6, 6), lambda x: aten.upsample_bilinear2d(x, [70, 70], False)),
    "avg_pool1d": (shaped(2, 4, 400), lambda x: F.avg_pool1d(x, 200, 1)),
    "avg_pool2d": (IMAGE, lambda x: F.avg_pool2d(last(x), 17, 1)),
    "adaptive_avg_pool2d": (IMAGE, lambda x: F.adaptive_avg_pool2d(last(x), 3)),
    "lp_pool2d": (IMAGE, lambda x: F.lp_pool2d(200 * x.abs() / 256, 2, 20)),
    "max_pool2d": (IMAGE, lambda x: nn.MaxPool2d(15, 1)(x)),
    "max_pool2d channels last": (IMAGE, lambda x: F.max_pool2d(last(x), 15, 1)),
    "max_pool1d": (shaped(2, 8, 900), lambda x: F.max_pool1d(x, 300, 1)),
    "max_pool3d": (shaped(1, 4, 14, 14, 14), lambda x: F.max_pool3d(x, 7, 1)),
    "adaptive_max_pool2d": (shaped(2, 8, 2, 2), lambda x: F.adaptive_max_pool2d(x, 50)),
    "cummax": (shaped(24, LONG), lambda x: x.cummax(1).values),
    "amax": (shaped(24, LONG), lambda x: x.sign().amax(1)),
    "sum": (shaped(LONG, 6, 24, mean=1), lambda x: x[:, ::2].sum((0, 1))),
    "sum to half": (shaped(LONG, 24, mean=1), lambda x: x.sum(0, dtype=x.dtype)),
    "cumsum": (shaped(LONG, 4, mean=1), lambda x: x.cumsum(0)),
    "cumsum_": (shaped(LONG, 4, mean=1), lambda x: x.clone().cumsum_(0)),
    "cumprod": (shaped(900, 8, mean=1, std=0.02), lambda x: x.cumprod(0)),
    "var": (shaped(24, 2000, mean=100), lambda x: x.var(1)),
    "norm": (shaped(24, 2000, std=300), lambda x: x.norm(dim=1)),
    "logsumexp": (shaped(40, 500, std=30), lambda x: x.logsumexp(1)),
    "logcumsumexp": (shaped(40, 500, std=30), lambda x: x.logcumsumexp(1)),
    "softmax": (shaped(40, 500, std=10), lambda x: x.softmax(1)),
    "softmin": (shaped(500, 40, std=10), lambda x: F.softmin(x, 0)),
    "log_softmax": (shaped(40, 500, std=30), lambda x: F.log_softmax(x, 1)),
    "normalize": (shaped(24, 500, std=1e-4), F.normalize),
    "cosine_similarity": (shaped(24, 500, std=300, count=2), F.cosine_similarity),
    "cross_entropy": (lambda: (10 * randn(LONG, 7), randint(7, (LONG,))), F.cross_entropy),
    "soft cross_entropy": (lambda: (10 * randn(99, 70), rand(99, 70)), F.cross_entropy),
    "nll_loss": (lambda: (randn(70_000, 2), randint(2, (70_000,))), F.nll_loss),
    "mse_loss": (shaped(900, std=100, count=2), F.mse_loss),
    "local_response_norm": (shaped(2, 16, 5, 5, std=300), lambda x: F.local_response_norm(x, 5)),
    "batch_norm": (
        shaped(8, 4, 128, 128),
        lambda x: F.batch_norm(x, None, None, training=True),
    ),
    "reshape, batch_norm": (
        shaped(64, 96, std=0.01),
        lambda x: F.batch_norm(x.reshape(16, 6, 8, 8), None, None, training=True),
    ),
    "group_norm": (shaped(4, 8, 24, 24, mean=100), lambda x: F.group_norm(last(x), 2)),
    "instance_norm": (shaped(4, 8, 24, 24, std=300), F.instance_norm),
    "layer_norm": (shaped(64, 96, std=0.01), lambda x: F.layer_norm(x, (96,))),
    "rms_norm": (shaped(64, 96, std=300), lambda x: F.rms_norm(x, (96,), eps=1e-6)),
    "linear layer": (lambda: (randn(LONG, 24), randn(24, 24) / 5, randn(24)), F.linear),
    "matmul": (lambda: (rand(8, LONG), rand(LONG, 8)), torch.matmul),
    "conv2d": (lambda: (randn(32, 3, 12, 12), randn(16, 3, 3, 3) / 5, randn(16)), F.conv2d),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CASES)
def test_rounds_once(name, half, device):
    inputs, function = CASES[name]
    assert max(worst_roundings(function, inputs(), half, hw.autocast(half))) < 2.5


@pytest.mark.parametrize("name", ["embedding", "x[i]", "Tensor.unfold", "pad", "log_softmax"])
def test_the_measure_catches_stock_kernels(name, half):
    inputs, function = CASES[name]
    assert max(worst_roundings(function, inputs(), half)) > 2.5


@pytest.mark.parametrize("size", [6, 200])
def test_grid_sample(size, half, device):
    # From 182 x 182, the stock half kernel writes out of bounds.
    image, grid = randn(1, 2, size, size).to(half), (2 * rand(1, 50, 50, 2) - 1).to(half)
    results = []
    for dtype in half, torch.float64:
        leaf = image.to(dtype, copy=True).requires_grad_()
        with hw.autocast(half):
            output = F.grid_sample(leaf, grid.to(dtype), align_corners=False)
        results.append([output, *torch.autograd.grad(output.sum(), leaf)])
    assert max(map(roundings, *results)) < 1.5


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode, half, device):
    (table, index), results = rows(), []
    for dtype in half, torch.float64:
        leaf = table.to(half).to(dtype).requires_grad_()
        with hw.autocast(half):
            output = F.embedding_bag(index.view(6, -1), leaf, mode=mode, padding_idx=1)
        results.append([output, *torch.autograd.grad(output.sum(), leaf)])
    assert max(map(roundings, *results)) < 2


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("rule", ["half", "float32"])
@pytest.mark.parametrize("function", [attention, lambda q, k, v: attention(q, q, k + v)])
def test_attention_has_a_double_backward(function, rule, half, device):
    policy = hw.Policy(half, ops={"scaled_dot_product_attention": rule})
    inputs = shaped(2, 2, 100, 16, count=3)()
    assert max(worst_roundings(function, inputs, half, hw.autocast(policy))) < 6


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_have_a_double_backward(kind, half, device):
    layer = kind(16, 16, 2, bidirectional=True)
    names = [name for name, _ in layer.named_parameters()]

    def run(x, *weights):
        with warnings.catch_warnings(action="ignore"):  # These weights are not one block.
            state = dict(zip(names, weights, strict=True))
            return torch.func.functional_call(layer.to(weights[0].dtype), state, x)[0]

    inputs = [randn(60, 3, 16), *(weight.detach().clone() for weight in layer.parameters())]
    assert max(worst_roundings(run, inputs, half, hw.autocast(half))) < 6


def test_a_norm_of_millions_of_numbers(device):
    x = randn(1 << 24).half()
    with hw.autocast("fp16"):
        assert roundings(x.norm(), x.double().norm(), torch.float16) < 0.1


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("mixed", [(), (0, 1)], ids=["half", "float32"])
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_normalised_layers_have_a_true_second_derivative(wrap, mixed, half, device):
    class Holder(nn.Linear):
        def forward(self):
            return self.weight

    layer = wrap(Holder(300, 24, bias=False))
    names = [name for name, _ in layer.named_parameters()]

    def weight(g, v):
        if v.dtype == torch.float64:  # Stock's second derivative is wrong there too.
            return v * g / v.norm(dim=1, keepdim=True)
        return torch.func.functional_call(layer, dict(zip(names, (g, v), strict=True)), ())

    inputs = rand(24, 1), randn(24, 300) / 1000
    assert max(worst_roundings(weight, inputs, half, hw.autocast(half), mixed)) < 2
    assert worst_roundings(weight, inputs, half, mixed=(0, 1))[2] > 10


def test_channels_last_group_norm_of_an_input_without_gradient():
    # The stock kernel crashes the process in backward.
    x, weight = last(randn(4, 16, 12, 12)), torch.ones(16, requires_grad=True)
    for policy in "bfloat16", hw.Policy("float32", accumulate="float64"):
        with hw.autocast(policy):
            y = F.group_norm(x, 4, weight, torch.zeros(16))
        assert y.stride() == x.stride()
        torch.testing.assert_close(torch.autograd.grad(y, weight, y)[0], y.square().sum((0, 2, 3)))


def test_a_zero_row_normalises_to_zero(half, device):
    with hw.autocast(half):
        assert F.normalize(torch.zeros(2, 8, dtype=half)).eq(0).all()


@pytest.mark.parametrize(
    "outer",
    [
        lambda p, f: p[:, None] @ f[None],
        lambda p, f: torch.bmm(p[None, :, None], f[None, None])[0],
        lambda p, f: torch.einsum("i,j->ij", p, f),
        lambda p, f: torch.einsum("...k, kj -> ...j", [p[:, None], f[None]]),
        lambda p, f: torch.einsum("ik,kj", p[:, None], f[None]),
        lambda p, f: torch.mm(p[:, None], mat2=f[None]),
        lambda p, f: torch.matmul(input=p[:, None], other=f[None]),
        lambda p, f: torch.inner(p[:, None], f[:, None]),
        lambda p, f: torch.tensordot(p, f, 0),
        lambda p, f: torch.tensordot(p, f, ([], [])),
        lambda p, f: torch.tensordot(p[:, None], f[None], dims=1),
        torch.outer,
    ],
)
def test_an_outer_product_keeps_every_position(outer, half, device):
    positions, frequencies = torch.arange(4096.0), torch.tensor([1.0, 0.01])
    with hw.autocast(half):
        angles = outer(positions, frequencies)
    assert torch.equal(angles, positions[:, None] * frequencies)


def test_solvers_written_in_python_keep_float32(half, device):
    matrix = randn(20, 3) @ randn(3, 20)
    with hw.autocast(half):
        u, s, v = torch.svd_lowrank(matrix, q=3)
    torch.testing.assert_close((u * s) @ v.T, matrix, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["x[i]", "softmax", "layer_norm", "cross_entropy", "matmul"])
def test_backward_keeps_no_float32_copy(name, half, device):
    inputs, function = CASES[name]
    inputs = [t.to(half).requires_grad_() if t.is_floating_point() else t for t in inputs()]
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        hw.autocast(half),
    ):
        function(*inputs)
    assert saved
    assert all(t.numel() < inputs[0].numel() / 2 for t in saved if t.dtype == torch.float32)


@pytest.mark.parametrize(
    "name",
    ["softmax", "softmin", "log_softmax", "batch_norm", "group_norm", "instance_norm", "rms_norm"],
)
def test_a_policy_reaches_the_native_kernels(name, half):
    inputs, function = CASES[name]
    x, before = inputs()[0].to(half).requires_grad_(), kernels.native_calls()
    hw.autocast(half)(function)(x).sum().backward()
    assert kernels.native_calls() == before + 2
