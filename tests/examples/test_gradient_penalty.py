"""The gradient-penalty example learns in float16."""

import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).parents[2] / "examples" / "gradient_penalty.py")


def test_it_learns_in_float16(device):
    outcome = runpy.run_path(SCRIPT)["train"](50, "float16", device)
    assert outcome.distance_after < outcome.distance_before / 2
    assert 0.5 < outcome.slope < 2
    assert outcome.skipped < 10


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_command_line(dtype, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--steps", "2", "--dtype", dtype])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert "Skipped 0 of 6 optimizer steps." in capsys.readouterr().out
