"""Products of half matrices, wide or rounded once, on each path that a CPU can take."""

import itertools

import pytest
import torch
from rounding import roundings

from halfwise import kernels
from halfwise._compat import torch_kernels
from halfwise.kernels.product import rounded_product, wide_product

# Between them, they pass the edge of each tile and block.
SIZES = [(1, 1, 1), (7, 3, 65), (97, 769, 130), (13, 33, 401), (200, 2050, 17), (775, 771, 9)]
TURNS = [*itertools.product([False, True], repeat=2)]


@pytest.fixture(autouse=True)
def no_amx(monkeypatch):
    monkeypatch.setattr(torch_kernels, "cpu_features", frozenset)


def factors(rows, depth, columns, turns, half):
    return [
        torch.randn(b, a + 1).to(half)[:, 1:].t() if turn else torch.randn(a, b).to(half)
        for (a, b), turn in zip([(rows, depth), (depth, columns)], turns, strict=True)
    ]


def check_wide(rows, depth, columns, turns, adds, half):
    left, right = factors(rows, depth, columns, turns, half)
    room = torch.randn(rows + 1, columns + 1)
    before = room.double()
    before[:-1, :-1] = left.double() @ right.double() + before[:-1, :-1] * adds
    if not adds:
        room[:-1, :-1] = torch.nan
    wide_product(left, right, room[:-1, :-1], adds)
    assert (room - before).abs().max() < 5e-5 * depth**0.5  # Rounding would cost 4e-3 or 5e-4.


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_a_wide_product_in_every_layout(backend, sizes, half):
    for turns, adds in itertools.product(TURNS, [False, True]):
        check_wide(*sizes, turns, adds, half)


def test_two_half_passes_lose_nothing_either(monkeypatch):
    monkeypatch.setattr(torch_kernels, "cpu_features", lambda: {"amx_bf16"})
    calls = kernels.native_calls()
    for adds in False, True:
        check_wide(20, 2050, 17, (True, False), adds, torch.bfloat16)
    assert kernels.native_calls() == calls


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_a_rounded_product_in_every_layout(backend, sizes, half):
    for turns, has_bias in itertools.product(TURNS, [False, True]):
        left, right = factors(*sizes, turns, half)
        bias = (torch.randn(sizes[2], 2) * sizes[1] ** 0.5).to(half)[:, 0] if has_bias else None
        exact = left.double() @ right.double() + (bias.double() if has_bias else 0)
        # Adding the bias to a rounded product would take 1.3 roundings.
        assert roundings(rounded_product(left, right, bias), exact) < (
            1.1 if sizes[0] > 1 else 3**0.5
        )


@pytest.mark.parametrize(
    "view",
    [lambda t: t[::2, ::2], lambda t: t[:1, :20].expand(20, 20), lambda t: t[0, 0].expand(20, 20)],
    ids=["stepped", "one row", "one value"],
)
def test_factors_with_any_strides(backend, view):
    left, right = (view(torch.randint(-3, 4, (40, 40)).bfloat16()) for _ in range(2))
    for a, b in (left, right), (left.t(), right.t()), (left.unflatten(0, (4, 5)), right):
        assert torch.equal(rounded_product(a, b, None).double(), a.double() @ b.double())


def test_a_sum_may_pass_the_half_range_on_its_way(backend):
    left = torch.tensor([[300.0] * 1000 + [-300.0] * 999]).half()
    assert rounded_product(left, torch.full((1999, 1), 2.0).half(), None).item() == 600


@pytest.mark.parametrize("name", kernels.instruction_sets())
def test_a_long_sum_does_not_stall(name):
    left = torch.ones(1, 1 << 18).bfloat16()
    left[0, 0] = 2.0**25  # From there on, float32 cannot add 1.
    with kernels.use(name):
        total = rounded_product(left, torch.ones(1 << 18, 1).bfloat16(), None)
    assert total.item() == 2**25 + 2**18


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_value_reaches_its_own_row_and_column_only(backend, value, half):
    for turns in TURNS:
        left, right = factors(13, 35, 19, turns, half)
        left[6, 34] = right[0, 17] = value
        is_bad = (torch.arange(13)[:, None] == 6) | (torch.arange(19) == 17)
        assert torch.equal(~rounded_product(left, right, None).isfinite(), is_bad)


@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=str)
def test_empty_factors(sizes):
    left, right = factors(*sizes, TURNS[0], torch.bfloat16)
    bias = torch.randn(sizes[2]).bfloat16()
    assert torch.equal(rounded_product(left, right, bias), bias.expand(sizes[0], -1))


def test_threads_change_no_bit(same_on_any_threads):
    left, right = factors(300, 900, 500, (True, False), torch.bfloat16)
    same_on_any_threads(
        lambda: [
            wide_product(left, right, torch.empty(300, 500)),
            rounded_product(left, right, None),
        ]
    )


def test_arguments_are_checked():
    left, right = factors(2, 3, 4, TURNS[0], torch.bfloat16)
    with pytest.raises(ValueError, match="cannot multiply"):
        wide_product(left, left, torch.ones(2, 3))
    with pytest.raises(ValueError, match="cannot multiply"):
        rounded_product(left, left, None)
    with pytest.raises(TypeError, match="both"):
        rounded_product(left, right.half(), None)
    for bias in right[:, 0], right[0].float():
        with pytest.raises(ValueError, match="bias"):
            rounded_product(left, right, bias)
