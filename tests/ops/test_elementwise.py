"""Dropout and GELU on the CPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops.stand_ins import HALF, assert_like_stock, nodes, run
from torch import nn

import halfwise as hw

pytestmark = pytest.mark.usefixtures("fast_paths")


def on_a_view(x):
    x = x.clone()
    F.dropout(x[:, ::2], 0.3, inplace=True)
    return x


DROPOUTS = {
    "module": nn.Dropout(0.3),
    "torch": lambda x: torch.dropout(x, 0.3, True),
    "keywords": lambda x: torch.dropout(input=x, p=0.3, train=True),
    "NumPy's keyword": lambda x: torch.dropout(x=x, p=0.3, train=True),
    "NumPy's number": lambda x: F.dropout(x, np.float64(0.3)),
    "in place": lambda x: torch.dropout_(x.clone(), 0.3, True),
    "in place on a view": on_a_view,
    "transposed": lambda x: F.dropout(x.mT),
    "with gaps": lambda x: F.dropout(x[:, ::2]),
    "expanded": lambda x: F.dropout(x.expand(2, -1, -1)),
    "one number": lambda x: F.dropout(x[0, 0], 0.01),
}


@pytest.mark.parametrize("drop", DROPOUTS.values(), ids=DROPOUTS)
def test_dropout_has_the_mask_of_stock_float32(drop, half):
    assert_like_stock(drop, [torch.randn(70, 90)], "_Masked", half, roundings=1.5)


@pytest.mark.parametrize("p", [0, 1, np.float32(0.5), torch.tensor(0.5)], ids=repr)
def test_other_chances(p):
    assert_like_stock(lambda x: F.dropout(x, p), [torch.randn(70, 90)])


@pytest.mark.parametrize("policy", [hw.Policy(), hw.Policy(ops={"dropout": "half"})], ids=str)
def test_dropout_does_not_round_its_scale(policy):
    x = torch.randn(1 << 16).to(HALF)
    (exact,) = run(nn.Dropout(0.1), [x.float()])
    assert torch.equal(run(nn.Dropout(0.1), [x], hw.autocast(policy))[0], exact.to(HALF))


@pytest.mark.parametrize(("size", "is_ours"), [(100, False), (10_000, True)])
def test_float32_dropout_keeps_its_bits(size, is_ours):
    x = torch.randn(size, requires_grad=True)
    (output,) = run(nn.Dropout(0.1), [x], hw.autocast())
    assert ("_Masked" in nodes(output)) == is_ours
    assert torch.equal(output, run(nn.Dropout(0.1), [x])[0])


def test_dropout_in_place_returns_its_input_and_refuses_a_leaf():
    x = torch.ones(99, dtype=HALF)
    with hw.autocast():
        assert F.dropout(x, inplace=True) is x
        with pytest.raises(RuntimeError, match="leaf Variable"):
            F.dropout(x.requires_grad_(), inplace=True)


GELUS = {
    "module": nn.GELU(),
    "tanh": nn.GELU("tanh"),
    "keyword": lambda x: F.gelu(input=x),
    "NumPy's keyword": lambda x: F.gelu(x=x),
    "transposed": lambda x: F.gelu(x.mT),
    "with gaps": lambda x: F.gelu(x[:, ::2]),
}


@pytest.mark.parametrize("gelu", GELUS.values(), ids=GELUS)
def test_gelu(gelu, half):
    assert_like_stock(gelu, [torch.randn(130, 520) * 2], "_Gelu", half)


def test_bad_arguments_get_the_stock_errors():
    x = torch.ones(1 << 16, dtype=HALF)
    with hw.autocast():
        with pytest.raises(RuntimeError, match="approximate"):
            F.gelu(x, approximate="sigmoid")
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            torch.dropout(x, 1.5, True)
