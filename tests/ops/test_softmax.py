import functools

import pytest
import torch
from rounding import roundings, worst_roundings

from halfwise import kernels
from halfwise.ops._softmax import softmax


def either(x, dim, log, temperature=1.0, dtype=None):
    """Run ours on half inputs, and the stock op on float64."""
    if x.dtype == torch.float64:
        return (torch.log_softmax if log else torch.softmax)(x / temperature, dim)
    return softmax(x, dim, log=log, temperature=temperature, dtype=dtype)


@pytest.fixture(params=[False, True], ids=["softmax", "log_softmax"])
def log(request):
    return request.param


@pytest.mark.parametrize(
    ("shape", "std", "options"),
    [
        ((64, 1000), 1, {"dim": -1}),
        ((64, 1000), 30, {"dim": 1}),
        ((2, 128_000), 0.1, {"dim": 1}),
        ((2000, 33), 1, {"dim": 0}),
        ((20, 7, 30), 3, {"dim": -2}),
        ((500, 3), 1, {"dim": 1}),
        ((64, 100), 3, {"dim": 1, "temperature": 0.3}),
        ((64, 100), 3, {"dim": 0, "temperature": 7.0, "dtype": torch.float32}),
        ((64, 100), 3, {"dim": 1, "dtype": torch.float32}),
    ],
)
def test_three_orders_round_once(device, half, log, shape, std, options):
    fn = functools.partial(either, log=log, **options)
    assert max(worst_roundings(fn, [std * torch.randn(shape)], half)) < 1.5


def test_third_order(device, half, log):
    x, a, b, c = torch.randn(4, 30, 40).to(half)

    def third(x):
        result = either(x.requires_grad_(), 1, log)
        for direction in (a, b, c):
            (result,) = torch.autograd.grad(result, x, direction.to(x.dtype), create_graph=True)
        return result

    assert roundings(third(x.clone()), third(x.double())) < 1.5


def test_a_float32_result_and_gradient_are_not_rounded(device, half, log):
    x = torch.randn(50, 60).to(half).requires_grad_()
    wide = x.detach().double().requires_grad_()
    y, exact = either(x, 1, log, dtype=torch.float32), either(wide, 1, log)
    assert y.dtype == torch.float32
    assert roundings(y, exact) < 16
    grad = torch.randn(50, 60) + (0 if log else 100)  # Half would lose most of this.
    y.backward(grad)
    exact.backward(grad.double())
    assert roundings(x.grad, wide.grad) < 1.5


def test_saves_only_its_input_and_allows_changes_in_place(device, half, log):
    x = torch.randn(5, 40).to(half).requires_grad_()
    grad, saved = torch.randn_like(x), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = either(x, 1, log)
    assert [t.data_ptr() for t in saved] == [x.data_ptr()]
    (expected,) = torch.autograd.grad(either(x, 1, log), x, 2 * grad)
    assert torch.equal(torch.autograd.grad(y.mul_(2), x, grad)[0], expected)


@pytest.mark.parametrize("graph", [False, True])
def test_batched_gradients_and_autocast(device, half, log, graph):
    x = torch.randn(5, 40).to(half).requires_grad_()
    grads = torch.randn(3, 5, 40).to(half)
    with torch.autocast(device, half):
        y = either(x, 1, log, 2.0)
        grad = functools.partial(torch.autograd.grad, y, x, retain_graph=True, create_graph=graph)
        each = torch.stack([grad(one)[0] for one in grads])
        (batched,) = grad(grads, is_grads_batched=True)
    wide = x.detach().double().requires_grad_()
    exact = either(wide, 1, log, 2.0)
    (exact,) = torch.autograd.grad(exact, wide, grads.double(), is_grads_batched=True)
    assert y.dtype == half
    assert max(roundings(each, exact), roundings(batched, exact)) < 1.5


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3)])
@pytest.mark.parametrize("graph", [False, True])
def test_no_dimensions_or_no_elements(device, log, shape, graph):
    x = torch.randn(shape).half().requires_grad_()
    y = either(x, -1, log)
    assert torch.equal(y, torch.full_like(x, 0 if log else 1))
    assert torch.equal(torch.autograd.grad(y.sum(), x, create_graph=graph)[0], torch.zeros_like(x))


def test_the_native_kernels_run():
    x, before = torch.randn(4, 5).half().requires_grad_(), kernels.native_calls()
    either(x.T, 0, False).sum().backward()
    assert kernels.native_calls() - before == (0 if kernels.active() == "reference" else 2)


def test_what_it_does_not_serve(device):
    x = torch.randn(3, 4).half()
    assert softmax(x.float(), 0, log=False) is NotImplemented
    for dim in (2, -3, None, True):
        assert softmax(x, dim, log=False) is NotImplemented
    for options in ({"dtype": torch.float64}, {"dtype": torch.bfloat16}, {"temperature": 1e-60}):
        assert softmax(x, 0, log=False, **options) is NotImplemented
    assert softmax(x.to_sparse(), 0, log=False) is NotImplemented
