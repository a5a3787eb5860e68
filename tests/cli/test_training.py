"""The comparison is fair, and half precision learns as well as float32."""

import runpy
from pathlib import Path

import torch

import halfwise as hw
from halfwise.cli import _corpus
from halfwise.cli._memory import peak_bytes
from halfwise.cli._model import Transformer
from halfwise.cli._training import HalfwiseRun, Recipe, StockRun

MIB = 1 << 20


def test_every_setting_converges_like_float32():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "convergence.py"))
    recipe = Recipe(steps=40, width=32, batch_size=2)
    settings, losses, differences = zip(*benchmark["rows"](recipe), strict=True)
    untrained = StockRun(_corpus.python_documentation(), recipe).held_out_loss()
    assert len(set(settings)) == 6
    assert len(set(losses)) == 4  # "master" has the bits of "float32".
    assert all(loss < untrained - 1 for loss in losses)
    assert all(difference <= 0.01 for difference in differences)


def test_runs_differ_only_in_precision(prose):
    corpus, recipe = _corpus.from_text("prose", prose), Recipe(steps=5, width=32, batch_size=2)
    runs = StockRun(corpus, recipe), HalfwiseRun(corpus, recipe, hw.Policy("float32"))
    for run in runs * recipe.steps:
        run.step()
    torch.testing.assert_close(*(run.model.state_dict() for run in runs), rtol=0, atol=0)


def test_skipped_steps_are_counted(prose):
    corpus, recipe = _corpus.from_text("prose", prose), Recipe(width=32, batch_size=1)
    stock = StockRun(corpus, recipe, torch.float16)
    for run in (stock, HalfwiseRun(corpus, recipe, hw.Policy("float16"))):
        with run.model.positions.register_hook(lambda grad: grad * torch.inf):
            run.step()
        assert run.skipped_steps() == 1
        for _ in range(3):
            run.step()
        assert run.skipped_steps() < run.steps


def test_the_model_cannot_see_ahead():
    model, tokens = Transformer(50, 8, 32), torch.arange(8)[None]
    before = model(tokens)
    after = model(tokens.index_fill(1, torch.tensor([5]), 40))
    assert torch.equal(before[:, :5], after[:, :5])
    assert not torch.equal(before[:, 6], after[:, 6])


def test_peak_memory_is_the_works_own(device):
    def block(mebibytes):
        return torch.empty(mebibytes * MIB, dtype=torch.uint8)

    def work():
        first, _second = block(12), block(16)
        del first
        block(10)

    kept = []
    assert peak_bytes(lambda: kept.append(block(64)), torch.device(device)) >= 64 * MIB
    assert 28 * MIB <= peak_bytes(work, torch.device(device)) <= 30 * MIB
