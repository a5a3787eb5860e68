import math

import pytest
import torch

from halfwise import kernels
from halfwise.kernels.lstm import Steps, lstm_backward, lstm_forward

# Hidden sizes and step sizes. Units go in one or two vectors, tiles are 6 sequences by 1 to 4
# vectors, sums go 96 words at a time, and a task has at most 48 sequences.
CASES = [
    (1, [1]),
    (3, [6, 5, 4, 3, 2, 1]),
    (8, [7, 7, 7]),
    (16, [48, 1]),
    (21, [101, 60, 30, 30]),
    (45, [2, 2]),
    (64, [3, 1]),
    (195, [7, 2]),
]


def problem(half, hidden, sizes):
    rows, first = sum(sizes), (sizes[0], hidden)
    weight = (torch.randn(4 * hidden, hidden) * hidden**-0.5).to(half)
    inputs = (2 * torch.randn(rows, 4 * hidden)).to(half), torch.randn(4 * hidden), weight
    grads = torch.randn(rows, hidden).to(half), torch.randn(first), torch.randn(first)
    return [*inputs, torch.randn(first), torch.randn(first), *grads]


def run(steps, inputs, bias, weight, state, cell, *grads):
    found = lstm_forward(steps, inputs, bias, weight, state, cell)
    return found, lstm_backward(steps, *grads, weight, found.gates, found.old_cells)


def advance(gates, cell):
    admit, forget, candidate, show = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def rows_of(steps):
    """Return each step's rows, in the order in which the steps are taken."""
    rows = torch.arange(sum(steps.sizes)).split(steps.sizes)
    return rows[::-1] if steps.reverse else rows


@pytest.fixture
def check(assert_rounded):
    """Check each step in float64, from the half values that the step before it stored."""

    def forward(steps, found, inputs, bias, weight, state, cell):
        size = torch.zeros_like(state)
        for rows in rows_of(steps):
            n, old = len(rows), found.old_states[rows].double()
            assert_rounded(found.old_states[rows], state[:n], units=8, scale=size[:n])
            assert_rounded(found.old_cells[rows], cell[:n], units=8, scale=size[:n])
            gates = old @ weight.T + inputs[rows] + bias
            terms = old.abs() @ weight.abs().T + inputs[rows].abs() + bias.abs()
            assert_rounded(found.gates[rows], gates, units=8, scale=terms)
            state[:n], cell[:n] = advance(gates, found.old_cells[rows].double())
            size[:n] = 1 + cell[:n].abs() + terms.unflatten(1, (4, -1)).mean(1)
            assert_rounded(found.output[rows], state[:n], units=8, scale=size[:n])
        assert_rounded(found.state, state, units=8, scale=size)
        assert_rounded(found.cell, cell, units=8, scale=size)

    def backward(steps, found, grads, weight, grad, by_state, by_cell):
        state_size, cell_size = by_state.abs(), by_cell.abs()
        for rows in rows_of(steps)[::-1]:
            n = len(rows)
            leaves = [t[rows].double().requires_grad_() for t in (found.gates, found.old_cells)]
            given = by_state[:n] + grad[rows], by_cell[:n]
            by_gates, by_cell[:n] = torch.autograd.grad(advance(*leaves), leaves, given)
            cell_size[:n] += state_size[:n] + grad[rows].abs()
            scale = cell_size[:n] * (1 + leaves[1].detach().abs())
            assert_rounded(grads[0][rows], by_gates, units=8, scale=scale.repeat(1, 4))
            stored = grads[0][rows].double()
            by_state[:n], state_size[:n] = stored @ weight, stored.abs() @ weight.abs()
        assert_rounded(grads[1], by_state, units=16, scale=state_size)
        assert_rounded(grads[2], by_cell, units=8, scale=cell_size)

    def check(steps, *tensors):
        found, grads = run(steps, *tensors)
        half = tensors[0].dtype
        assert (found.output.dtype, found.gates.dtype, grads[0].dtype) == (half,) * 3
        wide = [tensor.double().contiguous() for tensor in tensors]
        forward(steps, found, *wide[:5])
        backward(steps, found, grads, wide[2], *wide[5:])

    return check


@pytest.mark.parametrize("reverse", [False, True])
def test_one_rounding_in_each_step(backend, half, check, reverse):
    for hidden, sizes in CASES:
        check(Steps(sizes, reverse), *problem(half, hidden, sizes))


def test_it_is_the_stock_recurrence(backend):
    inputs, bias, weight, state, cell, *_ = problem(torch.float16, 5, [3] * 4)
    found = lstm_forward(Steps([3] * 4, False), inputs, bias, weight, state, cell)
    weights = torch.eye(20), weight.float(), bias, torch.zeros(20)
    options = True, 1, 0.0, False, False, False
    out, *_ = torch.lstm(
        inputs.float().view(4, 3, 20), (state[None], cell[None]), weights, *options
    )
    torch.testing.assert_close(found.output.float(), out.flatten(0, 1), rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", kernels.instruction_sets())
def test_native_activations_keep_their_small_values(name, assert_rounded):
    # Each unit has one gate at x, and a cell or a candidate that shows it.
    x = torch.cat([-torch.logspace(-6, 1.8, 150), torch.logspace(-6, 1.8, 150)]).half()[:, None]
    gates = torch.cat([torch.full_like(x, 99), x, x, x], 1)
    steps, zeros = Steps([len(x)], False), torch.zeros(len(x), 1)
    for cell in (zeros, zeros + 1e30):
        with kernels.use(name):
            found = lstm_forward(steps, gates, zeros[:4, 0], zeros[:4].half(), zeros, cell)
        state, cell = advance(gates.double(), cell.double())
        size = cell.abs() + x.double().tanh().abs()
        assert_rounded(found.cell, cell, units=16, scale=size)
        assert_rounded(found.state, state, units=16, scale=x.double().sigmoid() * size.clamp(max=1))


def test_infinite_gates_saturate(backend, half):
    steps, tensors = Steps([16, 16], False), problem(half, 1, [16, 16])
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 4).repeat(2, 1).to(half)
    (found, grads), (large, expected) = (
        run(steps, signs * x, *tensors[1:]) for x in (math.inf, 999)
    )
    torch.testing.assert_close((found[:5], grads), (large[:5], expected), rtol=0, atol=0)


@pytest.mark.parametrize("which", [0, 3, 4, 5, 6, 7])
def test_a_nan_stays_in_its_sequence(backend, half, which):
    # The second task's sequences use the first one's scratch memory.
    steps, tensors = Steps([50] * 3, False), problem(half, 5, [50] * 3)
    expected = run(steps, *tensors)
    tensors[which][2, 4] = math.nan
    found, grads = run(steps, *tensors)
    for actual, clean in zip((*found, *grads), (*expected[0], *expected[1]), strict=True):
        others = torch.arange(len(actual)) % 50 != 2
        assert torch.equal(actual[others], clean[others])
    assert grads[1][2].isnan().all()
    assert found.state[2].isnan().all() == (which < 5)


@pytest.mark.parametrize(("hidden", "sizes"), [(5, [3, 2]), (1, [1])])
def test_strides(backend, half, check, restrided, hidden, sizes):
    steps, tensors = Steps(sizes, False), problem(half, hidden, sizes)
    layouts = [list(restrided(tensor)) for tensor in tensors]
    for i in range(len(layouts[0])):
        check(steps, *(views[i % len(views)] for views in layouts))


def test_other_types_and_negative_views(any_kernels, half, check):
    steps, tensors = Steps([3, 2], False), problem(half, 5, [3, 2])
    check(steps, *(tensor.to(half) for tensor in tensors))
    for i, tensor in enumerate(tensors):
        check(steps, *tensors[:i], tensor._neg_view(), *tensors[i + 1 :])


def test_the_arguments_are_left_alone(backend, half):
    tensors = problem(half, 5, [3, 2])
    before = [tensor.clone() for tensor in tensors]
    run(Steps([3, 2], False), *tensors)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)


def test_bad_arguments(any_kernels):
    steps, good = Steps([3, 2], False), problem(torch.float16, 4, [3, 2])
    for sizes in [], [3], [3, 3], [2, 3], [3, 2, 0], [3, 3, -1], [3, 0, 2], [4, 1], [3.0, 2.0]:
        with pytest.raises(ValueError, match="do not go together"):
            run(Steps(sizes, False), *good)
    for i, tensor in enumerate(good):
        for wrong in (tensor[1:], tensor[..., 1:], tensor[None]):
            with pytest.raises(ValueError, match=r"do not go together|must have shape"):
                run(steps, *good[:i], wrong, *good[i + 1 :])
    for i in (0, 2):
        with pytest.raises(TypeError, match="both be float16"):
            run(steps, *good[:i], good[i].bfloat16(), *good[i + 1 :])
    with pytest.raises(ValueError, match="the gates' type"):
        run(steps, *good[:5], good[5].float(), *good[6:])
    with pytest.raises(ValueError, match="old_cells must"):
        lstm_backward(steps, *good[5:], good[2], good[0], good[4])


@pytest.mark.parametrize("sizes", [[101, 100, 60, 60, 7] + [2] * 99, [3] * 170])
def test_thread_count(same_on_any_threads, half, sizes):
    tensors = problem(half, 33, sizes)
    same_on_any_threads(lambda: run(Steps(sizes, True), *tensors))
