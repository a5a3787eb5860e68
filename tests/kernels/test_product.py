"""Products of half matrices with a float32 result, on each path that a CPU can take."""

import itertools

import pytest
import torch

from halfwise import kernels
from halfwise._compat import torch_kernels
from halfwise.kernels.product import wide_product

SIZES = [(1, 1, 1), (7, 3, 65), (97, 769, 130), (13, 33, 401), (200, 2050, 17)]
FEATURES = {"ours": {"avx512_bf16"}, "amx": {"avx512_bf16", "amx_bf16"}, "widened": set()}


def check(rows, depth, columns, turns, adds):
    left, right = (
        torch.randn(b, a + 1).bfloat16()[:, 1:].t() if turn else torch.randn(a, b).bfloat16()
        for (a, b), turn in zip([(rows, depth), (depth, columns)], turns, strict=True)
    )
    room = torch.randn(rows + 1, columns + 1)
    before = room.double()
    before[:-1, :-1] = left.double() @ right.double() + before[:-1, :-1] * adds
    if not adds:
        room[:-1, :-1] = torch.nan
    wide_product(left, right, room[:-1, :-1], adds)
    assert (room - before).abs().max() < 5e-5 * depth**0.5  # Rounding would cost 4e-3.


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_our_kernel_in_every_layout(backend, sizes, monkeypatch):
    monkeypatch.setattr(torch_kernels, "cpu_features", lambda: FEATURES["ours"])
    for *turns, adds in itertools.product([False, True], repeat=3):
        check(*sizes, turns, adds)


@pytest.mark.parametrize("path", ["amx", "widened"])
def test_stock_products_lose_nothing_either(path, monkeypatch):
    monkeypatch.setattr(torch_kernels, "cpu_features", lambda: FEATURES[path])
    calls = kernels.native_calls()
    for adds in False, True:
        check(20, 2050, 17, (True, False), adds)
    assert kernels.native_calls() == calls


def test_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr(torch_kernels, "cpu_features", lambda: FEATURES["ours"])
    left, right = torch.randn(300, 900).bfloat16(), torch.randn(900, 500).bfloat16()
    results = []
    for threads in 1, 3:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(wide_product(left, right, torch.empty(300, 500)))
    assert kernels.active() == "reference" or torch.equal(*results)


def test_sizes_are_checked():
    with pytest.raises(ValueError, match="cannot multiply"):
        wide_product(torch.ones(2, 3).bfloat16(), torch.ones(4, 2).bfloat16(), torch.ones(2, 2))
