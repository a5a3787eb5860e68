import functools

import pytest
import torch
import torch.nn.functional as F
from rounding import derivatives, roundings, worst_roundings

from halfwise import kernels
from halfwise.ops import _norm_blocks
from halfwise.ops._norm_formulas import Formulas
from halfwise.ops._op import describe

IMAGES, ROWS = (4, 16, 12, 12), (96, 64)


def either(func, x, *args, **kwargs):
    """Run ours on half inputs, and the stock op on wider ones."""
    result = (describe(func).kernel if x.itemsize == 2 else func)(x, *args, **kwargs)
    assert result is not NotImplemented
    return result


def last(x):
    # Stock channels-last group norm crashes in backward if only its parameters need gradients.
    return x if x.dtype == torch.float64 else x.contiguous(memory_format=torch.channels_last)


def frozen(x, w=None, b=None):
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, variance = (torch.arange(16, dtype=dtype) / 8 + start for start in (-1, 0.5))
    return either(F.batch_norm, x, mean, variance, w, b)


CHANNEL_NORMS = {
    "batch": lambda x, w=None, b=None: either(F.batch_norm, x, None, None, w, b, True),
    "frozen": frozen,
    "group": lambda x, w=None, b=None: either(F.group_norm, x, 4, w, b),
    "instance": lambda x, w=None, b=None: either(F.instance_norm, x, weight=w, bias=b),
}
NORMS = {
    "layer": (ROWS, lambda x, w=None, b=None: either(F.layer_norm, x, (64,), w, b)),
    "rms": (ROWS, lambda x, w=None: either(F.rms_norm, x, (64,), w, 1e-6)),
    **{name: (IMAGES, fn) for name, fn in CHANNEL_NORMS.items()},
    **{
        f"{name}-last": (IMAGES, lambda x, *args, fn=fn: fn(last(x), *args))
        for name, fn in CHANNEL_NORMS.items()
    },
    "batch-flat": ((500, 16), CHANNEL_NORMS["batch"]),
    "group-flat": ((100, 32), CHANNEL_NORMS["group"]),
    "reshaped": ((64, 16, 9), lambda x, *a: CHANNEL_NORMS["batch"](x.reshape(4, 16, 12, 12), *a)),
}
each_norm = pytest.mark.parametrize("name", NORMS)


def case(name, mean=0.0, std=1.0):
    shape, fn = NORMS[name]
    parameters = [1 + 0.3 * torch.randn(shape[1]), torch.randn(shape[1])]
    return fn, [mean + std * torch.randn(shape), *parameters[: 1 if name == "rms" else 2]]


def leaves(inputs, half, dtype=None):
    return [t.to(half).to(dtype or half).requires_grad_() for t in inputs]


@each_norm
@pytest.mark.parametrize(("mean", "std"), [(0, 1), (100, 1), (0, 0.01), (0, 300)])
@pytest.mark.parametrize("mixed", [(), (1, 2)], ids=["half", "mixed"])
def test_three_orders_round_once(device, half, name, mean, std, mixed):
    assert max(worst_roundings(*case(name, mean, std), half, mixed=mixed)) < 2


@each_norm
def test_without_parameters_and_on_the_reference(device, half, name):
    fn, inputs = case(name)
    assert max(worst_roundings(fn, inputs[:1], half)) < 1.5
    with kernels.use("reference"):
        assert max(worst_roundings(fn, inputs, half, mixed=(1,))) < 2


@each_norm
@pytest.mark.parametrize("count", [1, 3], ids=["bare", "with parameters"])
def test_second_derivative_in_blocks(half, name, count, monkeypatch):
    blocks = []
    monkeypatch.setattr(_norm_blocks, "is_large", lambda _: True)
    monkeypatch.setattr(_norm_blocks, "_BLOCK_ELEMENTS", 1800)
    monkeypatch.setattr(_norm_blocks, "Formulas", lambda *a: blocks.append(a) or Formulas(*a))
    fn, inputs = case(name, mean=100)
    assert max(worst_roundings(fn, inputs[:count], half, mixed=(1, 2))) < 2
    assert (len(blocks) > 1) == (name not in ("batch-last", "frozen-last"))


def test_many_rows_and_several_dimensions(device, half):
    inputs = [torch.randn(2, 4096, 4, 8), torch.randn(4, 8), torch.randn(4, 8)]
    layer = lambda x, w, b: either(torch.layer_norm, x, [4, 8], w, b)  # noqa: E731
    assert max(worst_roundings(layer, inputs, half)) < 2
    rms = lambda x, w: either(torch.rms_norm, x, [4, 8], w, 1e-6)  # noqa: E731
    assert max(worst_roundings(rms, inputs[:2], half)) < 2


def plain(name, x, w, b=0):
    """The norm in elementary ops, whose derivatives hold to any order."""
    if name in ("layer", "rms"):
        x = x - x.mean(1, keepdim=True) if name == "layer" else x
        eps = 1e-5 if name == "layer" else 1e-6
        return x * (x.square().mean(1, keepdim=True) + eps).rsqrt() * w + b
    groups = x.unflatten(1, (4 if name == "group" else 16, -1))
    dims = (0, 2, 3, 4) if name == "batch" else (2, 3, 4)
    variance, mean = torch.var_mean(groups, dims, correction=0, keepdim=True)
    z = ((groups - mean) * (variance + 1e-5).rsqrt()).flatten(1, 2)
    return z * w[:, None, None] + b[:, None, None]


@pytest.mark.parametrize("name", ["layer", "rms", "batch", "group", "instance"])
def test_third_order(device, half, name):
    fn, inputs = case(name)
    directions = torch.randn(3, *inputs[0].shape).to(half)

    def third(fn, x, w, *others):
        result = fn(x, w, *others)
        for direction in directions.to(x.dtype):
            result, by_w = torch.autograd.grad(result, (x, w), direction, create_graph=True)
        return result, by_w

    exact = third(functools.partial(plain, name), *leaves(inputs, half, torch.float64))
    for got, want in zip(third(fn, *leaves(inputs, half)), exact, strict=True):
        assert roundings(got, want) < 2


@each_norm
@pytest.mark.parametrize("position", [0, 1, -1])
def test_one_input_needs_a_gradient(device, name, position):
    fn, inputs = case(name)
    results = []
    for dtype in (torch.float16, torch.float64):
        held = [t.half().to(dtype) for t in inputs]
        held[position].requires_grad_()
        results.append([t for order in derivatives(fn, held, torch.float16) for t in order])
    for got, want in zip(*results, strict=True):
        assert got.dtype == torch.float16
        assert roundings(got, want) < 2


@each_norm
def test_batched_gradients_under_autocast(device, half, name):
    fn, inputs = case(name)
    directions = torch.randn(2, 3, inputs[0].numel()).to(half)

    def run(dtype):
        held = leaves(inputs, half, dtype)
        y = fn(*held)
        seeds = directions[0].to(dtype).view(3, *y.shape)
        along = directions[1].to(dtype).view(3, *held[0].shape)
        grad = functools.partial(torch.autograd.grad, retain_graph=True)
        (first,) = grad(y, held[0], seeds[0], create_graph=True)
        if dtype == half:
            batched = functools.partial(grad, is_grads_batched=True)
            return *batched(y, held, seeds), *batched(first, held[1], along)
        each = [(*grad(y, held, seeds[i]), *grad(first, held[1], along[i])) for i in range(3)]
        return [torch.stack(results) for results in zip(*each, strict=True)]

    with torch.autocast(device, half):
        actual = run(half)
    for got, want in zip(actual, run(torch.float64), strict=True):
        assert got.dtype == half
        assert roundings(got, want) < 2


@each_norm
@pytest.mark.parametrize("reference", [False, True])
def test_saves_half_and_allows_changes_in_place(device, half, name, reference):
    fn, inputs = case(name)
    x, *parameters = inputs = [inputs[0].to(half), *inputs[1:]]
    saved = []
    for tensor in inputs:
        tensor.requires_grad_()
    with kernels.use("reference" if reference else kernels.active()):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = fn(*inputs)
        assert [t.dtype for t in saved if t.numel() >= x.numel() / 4] == [half]
        expected = torch.autograd.grad(fn(*inputs).relu().sum(), inputs)
        actual = torch.autograd.grad(y.relu_().sum(), inputs)
    torch.testing.assert_close(actual, expected)
    assert [g.dtype for g in actual] == [half, *[torch.float32] * len(parameters)]


@pytest.mark.parametrize("func", [F.batch_norm, F.instance_norm])
@pytest.mark.parametrize("layout", [torch.clone, last])
@pytest.mark.parametrize("narrow", [False, True])
def test_running_statistics(device, half, func, layout, narrow):
    x = layout((3 + 2 * torch.randn(3, 40, 2, 3)).to(half))
    ours = [t.to(half if narrow else torch.float32) for t in torch.rand(2, 40) + 1]
    exact = [t.double() for t in ours]
    either(func, x, *ours, None, None, True, 0.3)
    either(func, x.double(), *exact, None, None, True, 0.3)
    for got, want in zip(ours, exact, strict=True):
        assert roundings(got, want) < (1.5 if narrow else 8)
    before = [t.clone() for t in ours]
    y = either(func, x, *ours, None, None, False)
    assert roundings(y, func(x.double(), *(t.double() for t in ours), None, None, False)) < 1.5
    torch.testing.assert_close(ours, before, rtol=0, atol=0)


def test_backward_uses_the_running_statistics_of_its_forward(device):
    x = torch.randn(8, 4).half().requires_grad_()
    weight, running = torch.ones(4, requires_grad=True), (torch.zeros(4), torch.ones(4))
    y = either(F.batch_norm, x, *running, weight)
    expected = torch.autograd.grad(y.sum(), (x, weight), retain_graph=True)
    either(F.batch_norm, x + 5, *running, training=True)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), (x, weight)), expected)


def test_every_spelling_gives_the_stock_values_and_layout(device):
    base = torch.randn(3, 4, 6, 4).half()
    inputs = [base, last(base), last(base.view(3, 4, 2, 12))[..., :4], base.transpose(0, 1)[:, :2]]
    inputs += [base.transpose(2, 3), base[0].mT, base[:1].expand(2, -1, -1, -1)]
    inputs += [base.view(3, 4, 3, 2, 4).contiguous(memory_format=torch.channels_last_3d)]
    spellings = set()
    for x in inputs:
        w, b, mean, variance = torch.rand(4, x.shape[1]) + 0.5
        row = torch.randn(x.shape[-1])
        for func, *args in [
            *((func, row.shape, row, row, 0.1) for func in (F.layer_norm, torch.layer_norm)),
            *((func, row.shape, row) for func in (F.rms_norm, torch.rms_norm)),
            *((func, 2, w, b, 0.1) for func in (F.group_norm, torch.group_norm)),
            (F.batch_norm, None, None, None, b, True),
            (F.instance_norm, None, None, w),
            (torch.batch_norm, w, b, mean, variance, False, 0.1, 0.2, False),
            (torch.instance_norm, w, b, mean, variance, False, 0.1, 0.2, False),
        ]:
            spellings.add(func)
            y, expected = either(func, x, *args), func(x.float(), *args)
            assert roundings(y, expected) < 1.5
            if device == "cpu":  # Elsewhere, the stock layout depends on the library that runs.
                assert y.stride() == expected.stride(), (func, x.stride())
    assert all(describe(func).kernel for func in spellings)


def test_rms_norm_has_the_stock_default_eps(device, half):
    x = (3e-4 * torch.randn(20, 30)).to(half)
    assert roundings(either(F.rms_norm, x, (30,)), F.rms_norm(x.float(), (30,))) < 1.5


@each_norm
def test_the_native_kernels_run(name):
    fn, inputs = case(name)
    before = kernels.native_calls()
    fn(*leaves(inputs, torch.bfloat16)).sum().backward()
    assert kernels.native_calls() - before == (0 if kernels.active() == "reference" else 2)


def test_odd_calls_are_left_to_the_stock_op(device):
    x, w = torch.randn(2, 4, 3).half(), torch.ones(4)
    for func, *args in [
        *((F.layer_norm, x, shape) for shape in ((), (4,), 3, (3.0,), (1, 2, 4, 3))),
        (F.layer_norm, x, (3,), w),
        (F.layer_norm, x, (3,), w[:3].double()),
        (F.layer_norm, x, (3,), w[:3].to("meta")),
        (F.layer_norm, x, (3,), 1.0),
        (F.layer_norm, x, (3,), None, None, None),
        (F.layer_norm, x[:0], (3,)),
        (F.rms_norm, x.float(), (3,)),
        (F.rms_norm, x.to_sparse(), (3,)),
        *((F.group_norm, x, groups) for groups in (0, -2, 3, 2.0)),
        (F.group_norm, x[0, 0], 1),
        (F.group_norm, x, 2, w[:, None]),
        (F.instance_norm, x[..., :1]),
        (F.instance_norm, x, None, None, None, None, False),
        (F.batch_norm, x, None, None),
        (F.batch_norm, x, w, None, None, None, True),
        (F.batch_norm, x, w, w[:3]),
        (F.batch_norm, x, w.clone().requires_grad_(), w),
        (F.batch_norm, x[:1, :, :1], None, None, None, None, True),
        (F.batch_norm, x, None, None, None, None, True, None),
        (F.batch_norm, x, None, None, None, None, True, 0.1, 0.0),
    ]:
        assert describe(func).kernel(*args) is NotImplemented, (func, args)
