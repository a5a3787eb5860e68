import math

import pytest
import torch
import torch.nn.functional as F

from halfwise.kernels.cross_entropy import cross_entropy_backward, cross_entropy_forward

IGNORE = -100


def run(logits, target, grad, weight=None, smoothing=0.0, ignore=IGNORE):
    options = target, weight, ignore, smoothing
    losses, stats = cross_entropy_forward(logits, *options)
    return losses, cross_entropy_backward(grad, logits, stats, *options)


def exact(logits, target, grad, weight=None, smoothing=0.0, ignore=IGNORE):
    logits = logits.detach().double().requires_grad_()
    weight = None if weight is None else weight.double()
    losses = F.cross_entropy(
        logits, target, weight, ignore_index=ignore, reduction="none", label_smoothing=smoothing
    )
    return losses.detach(), torch.autograd.grad(losses, logits, grad.double())[0]


@pytest.fixture
def check(assert_rounded):
    def compare(logits, target, grad, weight=None, smoothing=0.0, ignore=IGNORE):
        arguments = logits, target, grad, weight, smoothing, ignore
        (losses, grads), (exact_losses, exact_grads) = run(*arguments), exact(*arguments)
        assert (losses.dtype, grads.dtype) == (torch.float32, logits.dtype)
        assert not losses.requires_grad
        assert not grads.requires_grad
        # Float64's own answer cancels near zero, hence the floors.
        assert_rounded(losses, exact_losses, units=24, scale=exact_losses.abs() + 1e-8)
        floor = smoothing * 2 / logits.shape[1] + 1e-8
        scale = exact_grads.abs() + floor * grad.double().abs()[:, None]
        assert_rounded(grads, exact_grads, units=32, scale=scale)

    return compare


@pytest.mark.parametrize("classes", [1, 2, 10, 31, 32, 33, 100, 1031])
def test_against_float64(backend, dtype, check, classes):
    rows = 20_000 // (classes + 30)
    logits = (torch.randn(rows, classes) * 2).to(dtype)
    target = torch.randint(classes, (rows,))
    target[:3] = torch.tensor([0, classes - 1, IGNORE])
    for weight in (None, torch.rand(classes) + 0.5):
        for smoothing in (0.0, 0.1):
            check(logits, target, torch.randn(rows), weight, smoothing)


def test_large_vocabulary(backend, check):
    logits = torch.randn(23, 50_257).bfloat16()
    check(logits, torch.randint(50_257, (23,)), torch.ones(23), smoothing=0.1)


@pytest.mark.parametrize("classes", [5, 70])
def test_large_logits(backend, dtype, check, classes):
    for offset in (-60_000, 1000):
        logits = (torch.randn(9, classes) + offset).to(dtype)
        check(logits, torch.randint(classes, (9,)), torch.ones(9))


@pytest.mark.parametrize("classes", [5, 70])
def test_confident_rows_do_not_cancel(backend, assert_rounded, classes):
    logits = torch.zeros(1, classes).bfloat16()
    logits[0, 3] = 50
    losses, grads = run(logits, torch.tensor([3]), torch.ones(1))
    others = torch.tensor([(classes - 1) * math.exp(-50)], dtype=torch.float64)
    assert_rounded(losses, others, units=8)
    assert_rounded(grads[:, 3], -others, units=8)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("classes", [5, 70])
def test_nan_and_inf(backend, dtype, check, classes, smoothing):
    logits = torch.randn(11, classes).to(dtype)
    for i, value in enumerate([-math.inf, math.inf, math.nan]):
        logits[3 * i, 1] = logits[3 * i + 1, 0] = logits[3 * i + 2, -1] = value
    logits[9] = -math.inf
    check(logits, torch.ones(11, dtype=torch.int64), torch.ones(11), smoothing=smoothing)


@pytest.mark.parametrize("classes", [5, 70])
def test_ignored_rows_are_zero_whatever_they_hold(backend, classes):
    logits = torch.full((2, classes), math.nan).half()
    losses, grads = run(logits, torch.tensor([2, 2]), torch.full((2,), math.inf), None, 0.1, 2)
    assert not losses.any()
    assert not grads.any()


@pytest.mark.parametrize("classes", [5, 70])
def test_strides(backend, check, classes):
    base = torch.randn(150, 150).half().requires_grad_()
    target = torch.randint(classes, (14,))[::2]
    weight, grad = (torch.rand(2 * classes) + 0.5)[::2], torch.tensor(0.5).expand(7)
    for view in (base[:, 1:], base.T, base[::2, ::2], base[0].expand(7, 150)):
        check(view[:7, :classes], target, grad, weight)


@pytest.mark.parametrize("bad", [5, -1, 2**62])
def test_target_out_of_range(backend, bad):
    logits, options = torch.ones(2, 5).half(), (torch.tensor([0, bad]), None, IGNORE, 0.0)
    with pytest.raises(IndexError, match=f"target {bad} .* 5 classes"):
        cross_entropy_forward(logits, *options)
    with pytest.raises(IndexError, match=f"target {bad} .* 5 classes"):
        cross_entropy_backward(torch.ones(2), logits, torch.ones(2, 3), *options)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)])
def test_empty(any_kernels, shape):
    rows = shape[0]
    losses, grads = run(torch.ones(shape).half(), torch.full((rows,), IGNORE), torch.ones(rows))
    assert torch.equal(losses, torch.zeros(rows))
    assert grads.shape == shape


def test_float64(any_kernels):
    arguments = torch.randn(4, 9).double(), torch.randint(9, (4,)), torch.randn(4).double()
    torch.testing.assert_close(run(*arguments), exact(*arguments), rtol=1e-13, atol=0)


def test_bad_arguments(any_kernels):
    logits, target, grad = torch.ones(3, 4), torch.zeros(3, dtype=torch.int64), torch.ones(3)
    with pytest.raises(ValueError, match="target must have shape"):
        run(logits, target[:2], grad)
    with pytest.raises(TypeError, match="target must be int64"):
        run(logits, target.int(), grad)
    with pytest.raises(ValueError, match="weight must have shape"):
        run(logits, target, grad, torch.ones(3))
    with pytest.raises(ValueError, match="grad_losses must have shape"):
        run(logits, target, grad[:2])
    with pytest.raises(ValueError, match="stats must have shape"):
        cross_entropy_backward(grad, logits, grad, target, None, IGNORE, 0.0)


@pytest.mark.parametrize("shape", [(20_000, 10), (50, 5001)])
def test_thread_count(same_on_any_threads, shape):
    logits, target = torch.randn(shape), torch.randint(shape[1], shape[:1])
    same_on_any_threads(lambda: run(logits, target, torch.ones(shape[0]), smoothing=0.1))


@pytest.mark.parametrize("gap", [0, 27])
def test_a_gradient_with_aligned_rows(backend, gap):
    logits, target = torch.randn(3, 101 + gap).bfloat16()[:, :101], torch.tensor([0, IGNORE, 100])
    options = target, None, IGNORE, 0.1
    losses, stats = cross_entropy_forward(logits, *options)
    padded = cross_entropy_backward(losses, logits, stats, *options, 64)
    assert padded.stride() == (128, 1)
    assert torch.equal(padded, cross_entropy_backward(losses, logits.contiguous(), stats, *options))
