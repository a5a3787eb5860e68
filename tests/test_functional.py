import inspect

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings, worst_roundings

import halfwise as hw
from halfwise import functional as hf
from halfwise.ops._compute import warn_native

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def check_gradient(read, table, exact):
    """Check `.grad` after backward writes it, and after backward adds to it."""
    for count in 1, 2:
        output = read(table)
        output.backward(torch.ones_like(output))
        assert torch.equal(table.grad, (count * exact).to(table.dtype))


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64, torch.int8, *FLOATS], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("mode", ["raise", "clip", "wrap"])
def test_take_sums_10_000_gradients_into_4_rows(mode, dim, dtype, index_type, device):
    index = torch.randint(-4, 4, (100, 100)) * (1 if mode == "raise" else 3)
    rows = index.clamp(0, 3) if mode == "clip" else index % 4
    table = torch.randn(4, 4, 4).to(dtype).requires_grad_()

    def read(table):
        return hf.take(table, index.to(index_type), dim, mode=mode)

    assert torch.equal(read(table), table[(slice(None),) * (dim % 3) + (rows,)])
    counts = rows.flatten().bincount(minlength=4).double()
    check_gradient(read, table, counts.expand(4, 4, 4).movedim(-1, dim))


@pytest.mark.parametrize("padding", [None, 0, -1])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_embedding_sums_10_000_gradients_into_4_rows(dtype, index_type, padding, device):
    index = torch.randint(4, (100, 100), dtype=index_type)
    counts = index.flatten().bincount().double()
    if padding is not None:
        counts[padding] = 0
    table = torch.randn(4, 9).to(dtype).requires_grad_()
    check_gradient(lambda w: hf.embedding(index, w, padding), table, counts[:, None].expand(4, 9))


def classes(x):
    return torch.arange(len(x)) % x.shape[1]


# Each takes the namespace to call, an input of shape (48, 16, 5), and keyword arguments.
CALLS = {
    "embedding": lambda f, x, **k: f.embedding(torch.arange(900) % 48, x.flatten(1), **k),
    "cross_entropy": lambda f, x, **k: f.cross_entropy(x.flatten(1), classes(x), **k),
    "softmax": lambda f, x, **k: f.softmax(x, 1, **k),
    "log_softmax": lambda f, x, **k: f.log_softmax(x, 1, **k),
    "norm": lambda f, x, **k: getattr(f, "norm", torch.linalg.vector_norm)(x, 3, 1, True, **k),
    "batch_norm": lambda f, x, **k: f.batch_norm(x, None, None, training=True, **k),
    "instance_norm": lambda f, x, **k: f.instance_norm(x, **k),
    "group_norm": lambda f, x, **k: f.group_norm(x, 4, **k),
    "layer_norm": lambda f, x, **k: f.layer_norm(x, (16, 5), **k),
    "rms_norm": lambda f, x, **k: f.rms_norm(x, (5,), eps=1e-6, **k),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def with_gradient(call, x):
    x = x.detach().requires_grad_()
    output = call(x)
    seed = (torch.arange(output.numel()).view(output.shape) % 7 + 1) / 8
    return output, torch.autograd.grad(output, x, seed.to(output.dtype))[0]


@each_call
def test_half_rounds_once(call, half, device):
    assert max(worst_roundings(lambda x: call(hf, x), [5 * torch.randn(48, 16, 5)], half)) < 2


@each_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_types_keep_stock_bits(call, dtype, device):
    x = torch.randn(48, 16, 5, dtype=dtype)
    ours, stock = (with_gradient(lambda x, f=f: call(f, x), x) for f in (hf, F))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


@each_call
@pytest.mark.parametrize("source", ["argument", "environment", "policy"])
def test_float32_sums_in_float64_when_asked(call, source, monkeypatch, device):
    x = torch.randn(48, 16, 5)
    exact = with_gradient(lambda x: call(F, x.double()).float(), x)
    if source == "environment":
        monkeypatch.setenv("HALFWISE_ACCUMULATE", "float64")

    def run(x):
        return call(hf, x, accumulate="float64" if source == "argument" else None)

    if source == "policy":
        run = hw.autocast(hw.Policy("float32", accumulate="float64"))(run)
    torch.testing.assert_close(with_gradient(run, x), exact, rtol=0, atol=0)


def test_native_runs_stock_kernels_and_warns_once():
    warn_native.cache_clear()
    table, index = torch.ones(1, 1).half().requires_grad_(), torch.zeros(10_000, dtype=torch.long)
    with pytest.warns(hw.PrecisionWarning, match="stalls at 2048"):
        hf.embedding(index, table, accumulate="native")
    with hw.autocast(hw.Policy("fp16", accumulate="native")):
        F.embedding(index, table).sum().backward()
    assert table.grad == 2048


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "norm"])
@pytest.mark.parametrize("result", FLOATS[:3], ids=str)
@pytest.mark.parametrize("source", FLOATS[:3], ids=str)
def test_an_output_type_only_rounds_the_result(name, source, result, device):
    x = (8 * torch.randn(48, 16, 5)).to(source)
    output = CALLS[name](hf, x, dtype=result)
    assert output.dtype == result
    assert roundings(output, CALLS[name](F, x.double())) < (8 if result == torch.float32 else 1.3)


def test_a_dtype_given_by_position_is_honoured(half):
    with hw.autocast(half):
        assert torch.softmax(torch.ones(3, dtype=half), 0, torch.float32).dtype == torch.float32


def test_a_norm_beyond_float16():
    x = torch.full((10_000,), 1000.0).half()
    assert hf.norm(x, dtype=torch.float32).item() == pytest.approx(100_000, rel=1e-5)
    assert hf.norm(x[:100]) == 10_000


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_temperature_is_applied_in_float32(name, half, device):
    def tempered(x):
        return getattr(hf, name)(x, temperature=0.07)

    x = torch.randn(64, 100)
    torch.testing.assert_close(tempered(x), getattr(F, name)(x / 0.07, -1), rtol=0, atol=0)
    assert max(worst_roundings(tempered, [x], half)) < 2
    assert tempered(torch.tensor([6e4, 6e4]).to(half)).isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("name", "blank"), [("softmax", 0), ("log_softmax", -torch.inf)])
@pytest.mark.parametrize("temperature", [2.0, "learned"])
def test_length_hides_the_rest_of_a_row(temperature, name, blank, dtype, device):
    lengths, x = [5, 2, 0], torch.randn(3, 5, 4).to(dtype)
    x[1, 2:] = x[2] = torch.nan
    leaves = [x.requires_grad_()]
    if temperature == "learned":
        leaves.append(temperature := torch.tensor(2.0, requires_grad=True))
    output = getattr(hf, name)(x, 1, temperature=temperature, length=lengths)
    grads = torch.autograd.grad(output, leaves, torch.randn_like(output))
    assert all(grad.isfinite().all() for grad in grads)
    for row, length in enumerate(lengths):
        exact = getattr(F, name)(x[row, :length].double() / 2, 0)
        torch.testing.assert_close(output[row, :length], exact.to(dtype))
        assert output[row, length:].eq(blank).all()
        assert not grads[0][row, length:].any()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_takes_every_option(smoothing, reduction, half, device):
    target, weight = torch.randint(7, (20, 9)), torch.rand(7)

    def loss(x):
        options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": smoothing}
        wide = weight.to(torch.promote_types(x.dtype, torch.float32))
        return hf.cross_entropy(x, target, wide, **options)

    assert max(worst_roundings(loss, [4 * torch.randn(20, 7, 9)], half)) < 2


def test_half_running_statistics_are_updated(half, device):
    x, mean, variance = torch.full((4, 2), 10.0).to(half), *torch.zeros(2, 2).to(half)
    hf.batch_norm(x, mean, variance, training=True)
    assert mean.tolist() == [1, 1]


@pytest.mark.parametrize(
    "name",
    "embedding cross_entropy batch_norm group_norm instance_norm layer_norm rms_norm".split(),  # noqa: SIM905
)
def test_signatures_are_pytorchs(name):
    ours, stock = (
        [(p.name, p.default) for p in inspect.signature(getattr(f, name)).parameters.values()]
        for f in (hf, F)
    )
    assert ours == [*stock, ("accumulate", None)]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: hf.take(x, torch.tensor([4])), IndexError, "4 is out of range for size 4"),
        (lambda x: hf.take(x, torch.tensor([0.5])), ValueError, "whole numbers, not 0.5"),
        (lambda x: hf.take(x, torch.tensor([True])), TypeError, "must hold integers"),
        (lambda x: hf.take(x, torch.tensor([0]), 2), IndexError, "dim 2 is out of range"),
        (lambda x: hf.take(x, torch.tensor([0]), mode="wrapp"), ValueError, "Did you mean 'wrap'"),
        (lambda x: hf.embedding(torch.tensor([4]), x), IndexError, "out of range"),
        (lambda x: hf.cross_entropy(x, torch.full((4,), 3)), IndexError, "3 is out of"),
        (lambda x: hf.softmax(x, temperature=0), ValueError, "above zero"),
        (lambda x: hf.softmax(x, length=[1, 2]), ValueError, r"have shape \(4,\)"),
        (lambda x: hf.softmax(x, length=4), ValueError, "from 0 to 3, not 4"),
        (lambda x: hf.norm(x, dtype=torch.int32), TypeError, "floating-point"),
        (lambda x: hf.norm(x, accumulate="float"), ValueError, "Did you mean 'float"),
    ],
)
def test_bad_input_names_the_cause(call, error, cause, half):
    with pytest.raises(error, match=cause):
        call(torch.ones(4, 3, dtype=half, requires_grad=True))
