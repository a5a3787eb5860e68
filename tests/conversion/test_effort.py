"""Conversion ends: export has a budget, and the search takes no more runs for a deeper model."""

import time

import numpy as np
import pytest
import sympy
import torch
from onnx_models import model, normal, weight
from torch import nn

import halfwise as hw
from halfwise.conversion._export import _budget
from halfwise.conversion._onnx import OnnxSource


class Slow(nn.Linear):
    """Its export takes a minute and fails, if one of its dimensions is dynamic."""

    def forward(self, x):
        end = time.process_time() + 60
        while isinstance(x.shape[self.dim], torch.SymInt):
            sympy.expand((sympy.Dummy() + 1) ** 20)
            if time.process_time() > end:
                pytest.fail("The export was not stopped.")
        return super().forward(x)


@pytest.mark.parametrize(
    ("dim", "note"),
    [(1, "Only the batch"), (0, "Every size is fixed")],
)
def test_an_export_that_takes_too_long(dim, note, monkeypatch):
    original, x = Slow(16, 16).eval(), torch.randn(3, 5, 16)
    hw.convert(nn.Linear(16, 16), [(x,)])  # The first export also loads its modules.
    monkeypatch.setattr(_budget, "_SECONDS", 1.0)
    original.dim = dim
    result = hw.convert(original, [(x[:1] if dim else x,)])
    (said,) = result.notes
    assert said.startswith(note)
    assert "stopped after 1 s" in said
    torch.testing.assert_close(result.model(x), original(x), atol=5e-3, rtol=0)


def blocks(depth, faulty=()):
    """A faulty block adds a large number before its second product, and takes it off after."""
    body, weights = "", {}
    for n in range(depth):
        body += f"""a{n} = MatMul(x{n}, v{n})  b{n} = Add(a{n}, up{n})  c{n} = MatMul(b{n}, w{n})
            d{n} = Sub(c{n}, down{n})  e{n} = Tanh(d{n})  x{n + 1} = Add(x{n}, e{n}) """
        up, second = np.full(16, 300.0 * (n in faulty)), weight(n) / 4
        weights |= {f"v{n}": weight(99 + n), f"w{n}": second, f"up{n}": up, f"down{n}": up @ second}
    return model(body, "float[8,16] x0", f"float[8,16] x{depth}", **weights)


@pytest.mark.slow
def test_the_runs_do_not_grow_with_the_depth(monkeypatch):
    run, counts, examples = OnnxSource.run, [], [(normal(8, 16),)]

    def counted(*args, **kwargs):
        counts[-1] += 1
        return run(*args, **kwargs)

    monkeypatch.setattr(OnnxSource, "run", counted)
    for depth in 5, 20:
        counts.append(0)
        tolerance = hw.convert(blocks(depth), examples).error / 2
        assert hw.convert(blocks(depth), examples, tolerance=tolerance).error <= tolerance
    assert 20 < counts[1] <= 1.3 * counts[0]


def test_a_few_faulty_blocks_are_still_found():
    result = hw.convert(blocks(20, faulty=(2, 9, 16)), [(normal(8, 16),)], tolerance=4e-3)
    assert {name for name in result.float32_nodes if name[0] in "ac"} == {"c2", "c9", "c16"}
