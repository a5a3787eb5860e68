import math

import pytest
import torch
import torch.nn.functional as F

from halfwise import kernels
from halfwise.kernels.max_pool import Pool, max_pool_backward, max_pool_forward, pooled_size

# Windows that tile, overlap, leave gaps, leave an edge, hang over it, and hold one pixel.
PLANS = [
    Pool((4, 6), (2, 2), (2, 2), (0, 0)),
    Pool((7, 8), (3, 3), (2, 2), (1, 1)),
    Pool((6, 5), (5, 4), (1, 1), (2, 2)),
    Pool((9, 11), (2, 1), (3, 4), (0, 0)),
    Pool((5, 7), (2, 3), (2, 1), (1, 0)),
    Pool((1, 1), (2, 3), (1, 9), (1, 1)),
    Pool((3, 3), (3, 1), (2**31 - 1, 1), (0, 0)),
]


def run(plan, x, grad):
    y, choices = max_pool_forward(plan, x)
    return y, max_pool_backward(plan, grad, choices)


def gradient_for(plan, x):
    return torch.randn(*x.shape[:2], *pooled_size(plan)).to(x.dtype)


@pytest.fixture
def check(assert_rounded):
    def check(plan, x, grad):
        y, dx = run(plan, x, grad)
        wide = x.double().contiguous().requires_grad_()
        exact_y = F.max_pool2d(wide, *plan[1:])
        exact_dx, scale = (
            torch.autograd.grad(exact_y, wide, each, retain_graph=True)[0]
            for each in (grad.double(), grad.double().abs())
        )
        torch.testing.assert_close(y, exact_y.to(x.dtype), rtol=0, atol=0, equal_nan=True)
        assert dx.dtype == x.dtype
        assert_rounded(dx, exact_dx, units=4, scale=scale)
        assert all(each.movedim(1, -1).is_contiguous() for each in (y, dx))

    return check


def test_one_rounding(backend, half, check):
    for plan in PLANS:
        for channels in 1, 3, 16, 37:
            x = torch.randn(2, channels, *plan.size).to(half)
            check(plan, x, gradient_for(plan, x))


@pytest.mark.parametrize(
    "values", [[-math.inf], [-0.0, 0.0], [-math.inf, -1, 1, 1, math.inf, math.nan]], ids=str
)
def test_ties_nan_and_inf_go_where_stock_sends_them(backend, half, check, values):
    for plan in PLANS:
        x = torch.tensor(values, dtype=half)[torch.randint(len(values), (2, 19, *plan.size))]
        check(plan, x, gradient_for(plan, x))


def test_a_bad_gradient_reaches_only_the_chosen_pixel(backend, half, check):
    x = torch.randn(2, 19, *PLANS[1].size).to(half)
    grad = gradient_for(PLANS[1], x)
    grad[0, :, 1, 1], grad[1, :, 2, 3] = math.nan, math.inf
    check(PLANS[1], x, grad)


def test_many_windows_choose_one_pixel(backend):
    plan, x = Pool((21, 21), (21, 21), (1, 1), (10, 10)), torch.zeros(1, 1, 21, 21).bfloat16()
    x[..., 10, 10] = 1
    assert run(plan, x, torch.ones_like(x))[1][..., 10, 10] == torch.tensor(441).bfloat16()


def test_the_last_place_of_the_largest_window(backend, half, check):
    plan, x = Pool((151, 217), (151, 217), (1, 1), (0, 0)), torch.zeros(1, 1, 151, 217).to(half)
    x[..., -1, -1] = 1
    check(plan, x, gradient_for(plan, x))


@pytest.mark.parametrize("plan", [PLANS[1], PLANS[5]])
@pytest.mark.parametrize("channels", [1, 5])
def test_strides(any_kernels, half, check, restrided, plan, channels):
    x = torch.randn(2, channels, *plan.size).to(half)
    grad = gradient_for(plan, x)
    for views in zip(restrided(x), restrided(grad), strict=True):
        check(plan, *views)
    last = [each.contiguous(memory_format=torch.channels_last) for each in (x, grad)]
    check(plan, *last)
    check(plan, *(each._neg_view() for each in last))


@pytest.mark.parametrize("name", kernels.instruction_sets())
def test_choices_outside_the_window_reach_nothing(name):
    grad = torch.ones(1, 3, 2, 3).half()
    for choice in -1, 4, 32_767:
        choices = torch.full_like(grad, choice, dtype=torch.int16)
        with kernels.use(name):
            assert not max_pool_backward(PLANS[0], grad, choices).any()


def test_an_empty_batch(any_kernels, check):
    x = torch.empty(0, 3, *PLANS[0].size).half()
    check(PLANS[0], x, gradient_for(PLANS[0], x))


@pytest.mark.parametrize(
    "change",
    [
        {"size": (0, 6)},
        {"window": (0, 2)},
        {"window": (-2, -2)},
        {"window": (5, 2)},
        {"stride": (0, 1)},
        {"stride": (1, 1 << 31)},
        {"padding": (-1, 0)},
        {"padding": (0, 2)},
        {"size": (256, 128), "window": (256, 128)},
    ],
    ids=str,
)
def test_bad_plans(change):
    plan = PLANS[0]._replace(**change)
    assert pooled_size(plan) is None
    with pytest.raises(ValueError, match="cannot take"):
        max_pool_forward(plan, torch.zeros(1, 1, *plan.size).half())


def test_bad_tensors(any_kernels):
    plan, x = PLANS[0], torch.randn(2, 3, 4, 6).half()
    grad, choices = max_pool_forward(plan, x)
    for wrong in x.float(), x[0], x[None], x[..., :5]:
        with pytest.raises(ValueError, match="cannot take"):
            max_pool_forward(plan, wrong)
    for wrong in x, grad.float():
        with pytest.raises(ValueError, match="cannot take"):
            max_pool_backward(plan, wrong, choices)
    for wrong in choices[:1], choices.long():
        with pytest.raises(ValueError, match="choices must"):
            max_pool_backward(plan, grad, wrong)


def test_thread_count(same_on_any_threads):
    plan, x = PLANS[1]._replace(size=(45, 31)), torch.randn(3, 19, 45, 31).bfloat16()
    grad = gradient_for(plan, x)
    same_on_any_threads(lambda: run(plan, x, grad))
