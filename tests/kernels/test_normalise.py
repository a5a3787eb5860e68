import itertools
import math

import pytest
import torch
from rounding import roundings
from torch._subclasses import FakeTensorMode

from halfwise import kernels
from halfwise.kernels.normalise import ChannelNorm, RowNorm, norm_backward, norm_forward

EPS = 1e-5
ALL = (True, True, True)


def rows(shape, centred=True):
    return RowNorm(shape[1:], centred, EPS), shape, False


def channels(shape, groups=0, last=False, training=True):
    return ChannelNorm(groups, training, EPS, 0.25), shape, last


# Tiles, rows with tails, and wide rows; planes and columns, whole and in pieces.
ROWS = [
    *((130, width) for width in (3, 5, 11, 23, 24, 63, 65)),
    *((2100, 3), (40, 4, 9), (35, 2049), (3, 8193), (2, 20_001)),
]
IMAGES = [
    *((3, 6, 7, 7), (2, 6, 2, 3), (70, 6, 1, 1), (60, 24, 7, 7), (1, 1026, 3, 4)),
    *((2, 6, 9, 37), (1, 3, 181, 191), (11, 3, 60, 61), (1, 33, 41, 43), (2, 3, 2, 3, 5)),
]
CASES = {
    "layer": [rows(shape) for shape in ROWS],
    "rms": [rows(shape, centred=False) for shape in ROWS],
    "flat": [channels((301, 5)), channels((64, 1100)), channels((50, 48), 4)],
    **{
        f"{name}{'-last' * last}": [channels(s, groups(s), last, name != "eval") for s in shapes]
        for name, groups, shapes in (
            ("batch", lambda _: 0, IMAGES),
            ("eval", lambda _: 0, IMAGES),
            ("group", lambda shape: 1 if shape[1] % 2 else 2, IMAGES),
            ("instance", lambda shape: shape[1], [s for s in IMAGES if s[2] > 1]),
        )
        for last in (False, True)
    },
}
SMALL = [
    *(rows((9, width), centred) for width in (5, 70) for centred in (False, True)),
    rows((3, 8200)),
    *(
        channels((4, 6, 5, 7), groups, last, training)
        for groups, training in ((0, True), (0, False), (2, True), (6, True))
        for last in (False, True)
    ),
]


def make(case, half, mean=0.5, std=2.0):
    """Return the plan, input, gradient, weight, bias and running statistics."""
    plan, shape, last = case
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}[len(shape)] if last else None
    x = (mean + std * torch.randn(shape)).to(half, memory_format=layout or torch.contiguous_format)
    size = plan.shape if isinstance(plan, RowNorm) else shape[1:2]
    running = None
    if isinstance(plan, ChannelNorm) and plan.groups in (0, shape[1]):
        running = torch.randn(size), torch.rand(size) + 0.5
    bias = torch.randn(size) if getattr(plan, "centred", True) else None
    return plan, x, torch.randn_like(x), torch.randn(size), bias, running


def run(plan, x, grad, weight, bias, running, wanted=ALL):
    """Return the result, three gradients and the new running statistics."""
    running = running and tuple(t.clone() for t in running)
    y, mean, rstd = norm_forward(plan, x, weight, bias, running)
    wanted = *wanted[:2], wanted[2] and mean is not None
    return y, *norm_backward(plan, grad, x, weight, mean, rstd, wanted), *(running or ())


def exact(plan, x, grad, weight, bias, running):
    x, weight = x.double().requires_grad_(), weight.double().requires_grad_()
    shift = torch.zeros_like(weight).requires_grad_() if bias is None else bias.double()
    shift.requires_grad_()
    updated = []
    if isinstance(plan, RowNorm):
        sets, view = x.flatten(1), plan.shape
    else:
        view = (-1, *[1] * (x.ndim - 2))
        sets = x.reshape(len(x) * plan.groups, -1) if plan.groups else x.transpose(0, 1).flatten(1)
    variance, mean = torch.var_mean(sets, 1, correction=0, keepdim=True)
    if not getattr(plan, "centred", True):
        variance, mean = variance + mean**2, 0
    if running and plan.training:
        seen = mean, sets.var(1)
        for old, new in zip(running, seen, strict=True):
            updated.append(old.double().lerp(new.reshape(-1, len(old)).mean(0), plan.momentum))
    elif running:
        updated = [t.double() for t in running]
        mean, variance = (t[:, None] for t in updated)
    z = (sets - mean) / (variance + plan.eps).sqrt()
    is_batch = getattr(plan, "groups", None) == 0
    z = z.view(x.transpose(0, 1).shape).transpose(0, 1) if is_batch else z.view(x.shape)
    y = z * weight.view(view) + shift.view(view)
    return y, *torch.autograd.grad(y, [x, weight, shift], grad.double()), *updated


def check(inputs, tolerance):
    x = inputs[1]
    actual, wanted = run(*inputs), exact(*inputs)
    for got, want in zip(actual[:2], wanted, strict=False):
        assert got.dtype == x.dtype
        assert got.stride() == x.stride()
        best = roundings(want.to(x.dtype), want)
        assert roundings(got, want) <= 1.02 * best + 0.02, (inputs[0], x.shape)
    for got, want in zip(actual[2:], wanted[2:], strict=True):
        if got is not None:
            assert got.shape == want.shape
            assert (got - want).norm() <= tolerance * want.norm(), (inputs[0], x.shape)


@pytest.mark.parametrize("name", CASES)
def test_one_rounding(backend, half, name):
    for case in CASES[name]:
        check(make(case, half), 1e-5 if backend == "reference" else 2e-6)


@pytest.mark.parametrize(("mean", "std"), [(100, 1), (0, 0.01), (0, 300)])
def test_statistics_are_stable(backend, half, mean, std):
    for case in SMALL:
        check(make(case, half, mean, std), 1e-4)


@pytest.mark.parametrize("name", kernels.instruction_sets())
@pytest.mark.parametrize("last", [False, True])
def test_an_outlier_in_first_place_and_a_huge_mean(name, last):
    inputs = make(channels((2, 4, 100, 100), last=last), torch.float16, 30_000, 50)
    inputs[1][:, :2, 0, 0] = 0
    with kernels.use(name):
        torch.testing.assert_close(run(*inputs)[-1].double(), exact(*inputs)[-1], rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", kernels.instruction_sets())
def test_constant_values_give_the_bias(name, half):
    for case in SMALL:
        plan, x, _, weight, bias, running = make(case, half, 1234.5, 0)
        if bias is not None and getattr(plan, "training", True):
            with kernels.use(name):
                y = norm_forward(plan, x, weight, bias, running)[0]
            assert (y.movedim(1, -1) == bias.to(half)).all()


def test_only_what_is_wanted_is_computed(backend):
    for case, wanted in itertools.product(SMALL, itertools.product([False, True], repeat=3)):
        inputs = make(case, torch.bfloat16)
        expected = [g if keep else None for g, keep in zip(run(*inputs)[1:], wanted, strict=False)]
        torch.testing.assert_close(list(run(*inputs, wanted)[1:4]), expected)


def test_absent_half_and_strided_parameters(backend, half):
    for case in SMALL:
        plan, x, grad, weight, bias, running = make(case, half)
        ones, zeros = torch.ones_like(weight), None if bias is None else torch.zeros_like(bias)
        torch.testing.assert_close(
            run(plan, x, grad, None, None, running), run(plan, x, grad, ones, zeros, running)
        )
        narrow = torch.stack([weight, weight], -1).to(half)[..., 0]
        torch.testing.assert_close(
            run(plan, x, grad, narrow, bias, running),
            run(plan, x, grad, narrow.float(), bias, running),
        )


@pytest.mark.parametrize("place", [0, 1], ids=["weight", "bias"])
def test_parameters_in_any_layout(backend, half, dtype, restrided, place):
    for case in [*SMALL, rows((5, 4, 9)), rows((5, 4, 9), centred=False)]:
        plan, x, grad, *parameters, running = make(case, half)
        if parameters[place] is None:
            continue
        for view in restrided(parameters[place].to(dtype)):
            parameters[place] = view
            inputs = plan, x, grad, *parameters, running
            for got, want in zip(run(*inputs), exact(*inputs), strict=False):
                assert got is None or roundings(got, want, half) < 2, (case, view.stride())


def test_statistics_in_any_layout(backend, half, restrided):
    for case in SMALL:
        plan, x, grad, weight, bias, running = make(case, half)
        for views in zip(*map(restrided, running or ()), strict=True):
            if plan.training and not views[0].stride(0):
                continue  # Channels that share an element cannot each update it.
            want, _, _, _, *updated = exact(plan, x, grad, weight, bias, views)
            got = norm_forward(plan, x, weight, bias, views)[0]
            assert roundings(got, want) < 2, case
            torch.testing.assert_close(list(views), [t.float() for t in updated])
        saved = norm_forward(plan, x, weight, bias, running)[1:]
        gaps = [None if t is None else next(itertools.islice(restrided(t), 1, 2)) for t in saved]
        wanted = True, True, bias is not None
        got, want = (norm_backward(plan, grad, x, weight, *s, wanted) for s in (gaps, saved))
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_strided_inputs(backend):
    for case in SMALL:
        plan, x, grad, *others = make(case, torch.float16)
        gaps = [torch.stack([t, t], -1)[..., 0] for t in (x, grad)]
        expected = run(plan, x.contiguous(), grad.contiguous(), *others)
        torch.testing.assert_close(run(plan, *gaps, *others), expected, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("position", [0, -1])
def test_nan_and_inf_stay_in_their_set(backend, half, bad, position):
    for case in SMALL:
        inputs = make(case, half)
        inputs[1][(position,) * inputs[1].ndim] = bad
        if getattr(inputs[0], "centred", True) or math.isnan(bad):
            for got, want in zip(run(*inputs)[:2], exact(*inputs), strict=False):
                assert torch.equal(got.isfinite(), want.isfinite()), case


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), FakeTensorMode])
def test_tensors_without_values(context):
    for case in SMALL:
        expected = run(*make(case, torch.float16))
        before = kernels.native_calls()
        with context():
            actual = run(*make(case, torch.float16))
        assert kernels.native_calls() == before
        assert [t is None or t.shape for t in actual] == [t is None or t.shape for t in expected]


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(130, 5), (130, 65), (3, 8193)])
def test_rows_may_be_float32(shape, centred, backend):
    given = make(rows(shape, centred), torch.float32)
    for found, wanted in zip(run(*given), exact(*given), strict=True):
        if found is not None:
            assert found.dtype == torch.float32
            assert roundings(found, wanted) < 16


def test_bad_arguments(any_kernels):
    x, plan = torch.randn(4, 6, 5).half(), ChannelNorm(2, True, EPS)
    running = torch.ones(6), torch.ones(6)
    with pytest.raises(TypeError, match="not float32"):
        norm_forward(plan, x.float(), None, None)
    for bad_plan, bad in [
        (plan, x[:0]),
        (plan, x[:, :5]),
        (plan, x[0, 0]),
        (RowNorm((6,), True, EPS), x),
    ]:
        with pytest.raises(ValueError, match="cannot take"):
            norm_forward(bad_plan, bad, None, None)
    with pytest.raises(ValueError, match="must have shape"):
        norm_forward(plan, x, None, torch.ones(5))
    with pytest.raises(ValueError, match="only batch and instance"):
        norm_forward(plan, x, None, None, running)
    with pytest.raises(ValueError, match="outside training"):
        norm_forward(ChannelNorm(0, False, EPS), x, None, None)
    _, mean, rstd = norm_forward(plan, x, None, None)
    with pytest.raises(ValueError, match="grad must"):
        norm_backward(plan, x[:2], x, None, mean, rstd, ALL)
    with pytest.raises(ValueError, match="statistics"):
        norm_backward(plan, x, x, None, None, rstd, ALL)


def test_thread_count(same_on_any_threads):
    cases = [rows((20_001, 5)), rows((301, 333)), rows((9, 9001))]
    for groups, last in itertools.product((0, 1, 6), (False, True)):
        cases += [channels(shape, groups, last) for shape in ((1, 6, 190, 190), (70, 6, 15, 15))]
    inputs = [make(case, torch.bfloat16) for case in cases]
    same_on_any_threads(lambda: [run(*one) for one in inputs])
