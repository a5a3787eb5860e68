"""Ops whose stock kernels sum in half, although their names do not suggest a long sum."""

import pytest
import torch
import torch.nn.functional as F
from rounding import roundings, worst_roundings
from torch import rand, randn

import halfwise as hw

CASES = {
    "addbmm": (torch.addbmm, [(3, 3), (1000, 3, 2), (1000, 2, 3)]),
    "bilinear": (F.bilinear, [(20, 3), (20, 4), (600, 3, 4), (600,)]),
    "conv_tbc": (torch.conv_tbc, [(400, 4, 2), (300, 2, 3), (3,)]),
    "cross": (torch.linalg.cross, [(1, 3), (9000, 3)]),
    "combinations": (torch.combinations, [(300,)]),
    "tanhshrink": (lambda x: F.tanhshrink(x / 4), [(100,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_rounds_once(name, half, device):
    function, shapes = CASES[name]
    inputs = [randn(shape) for shape in shapes]
    assert max(worst_roundings(function, inputs, half, hw.autocast(half))) < 2


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_node_with_thousands_of_neighbours(layout, half, device):
    edges, features = torch.ones(2, 6000), rand(6000, 8).to(half).requires_grad_()
    with hw.autocast(half):
        sums = edges.to_sparse(layout=layout) @ features
    sums.sum().backward()
    assert sums.dtype == half
    assert roundings(sums, edges.double() @ features.double()) < 2
    assert features.grad.eq(2).all()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("total", [lambda t: t.to_dense(), lambda t: t.coalesce().values()])
def test_repeated_entries_of_a_sparse_tensor(total, half, device):
    values = torch.ones(4096, dtype=half, requires_grad=True)
    with hw.autocast(half):
        result = total(torch.sparse_coo_tensor(torch.zeros(1, 4096).long(), values, (1,)))
    result.backward()
    assert (result.item(), result.dtype) == (4096, half)
    assert values.grad.eq(1).all()
