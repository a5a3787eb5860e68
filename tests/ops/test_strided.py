"""The gradient of a view that shows each element many times."""

import pytest
import torch
from rounding import worst_roundings

import halfwise as hw

WINDOWS = (60, 300), (1, 1)
VIEWS = {
    "method": lambda x: x.as_strided(*WINDOWS),
    "keywords": lambda x: torch.as_strided(input=x, size=(60, 300), stride=(1, 1)),
    "copy": lambda x: torch.as_strided_copy(x, *WINDOWS),
    "no stride": lambda x: x.as_strided((300, 40), (0, 2), 7),
    "of a slice": lambda x: x[100:].as_strided(*WINDOWS),
    "of a transpose": lambda x: x.view(30, 30).T.as_strided(*WINDOWS),
    "beyond its input": lambda x: x[100:400].as_strided(*WINDOWS, 0),
    "of an expansion": lambda x: x.expand(2, 900).as_strided(*WINDOWS),
    "unfold_copy": lambda x: torch.unfold_copy(x[:400], 0, 60, 1),
}


@pytest.mark.parametrize("name", VIEWS)
def test_it_rounds_once(name, half):
    errors = worst_roundings(VIEWS[name], [torch.randn(900)], half, hw.autocast(half))
    assert max(errors) < 1.2


def test_it_is_still_a_view():
    x = torch.ones(900, dtype=torch.bfloat16, requires_grad=True)
    with hw.autocast("bfloat16"):
        base = x * 1
        view = base.as_strided(*WINDOWS)
        base *= 2
    assert view.unique().tolist() == [2]
    view.sum().backward()


@pytest.mark.parametrize("way", ["torch.func", "compiled"])
def test_traced_code(way):
    def total(x):
        with hw.autocast("bfloat16"):
            return (x * 1)[4:].as_strided((512, 512), (1, 1)).sum()

    x = torch.ones(1100, dtype=torch.bfloat16, requires_grad=True)
    if way == "compiled":
        (grad,) = torch.autograd.grad(
            torch.compile(total, backend="aot_eager", fullgraph=True)(x), x
        )
    else:
        grad = torch.func.grad(total)(x)
    assert grad[:5].tolist() == [0, 0, 0, 0, 1]
    assert grad.max() == 512
