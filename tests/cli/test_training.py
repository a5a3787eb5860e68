"""The demo's model learns as well in half precision as in float32."""

import runpy
from pathlib import Path

import torch

import halfwise as hw
from halfwise.cli import _corpus
from halfwise.cli._model import Transformer
from halfwise.cli._training import Recipe, Run


def test_every_setting_converges_like_float32():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "convergence.py"))
    recipe = Recipe(steps=40, width=32, batch_size=2)
    settings, losses, differences = zip(*benchmark["rows"](recipe), strict=True)
    untrained = Run(_corpus.python_documentation(), recipe, hw.Policy()).held_out_loss()
    assert len(set(settings)) == 6
    assert len(set(losses)) == 4  # "master" has the bits of "float32".
    assert all(loss < untrained - 1 for loss in losses)
    assert all(difference <= 0.01 for difference in differences)


def test_the_model_cannot_see_ahead():
    model, tokens = Transformer(50, 8, 32), torch.arange(8)[None]
    before = model(tokens)
    after = model(tokens.index_fill(1, torch.tensor([5]), 40))
    assert torch.equal(before[:, :5], after[:, :5])
    assert not torch.equal(before[:, 6], after[:, 6])
