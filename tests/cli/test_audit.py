"""`halfwise audit`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import halfwise as hw
from halfwise.diagnosis._report import Report
from halfwise.diagnosis._steps import Steps

TRAINING = """\
import os, sys, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
torch.nn.init.ones_(model[0].weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step(size=1.0, dtype=torch.bfloat16):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = model(torch.full((2, 8), size)).float().mean()
    loss.backward()
    optimizer.step()

"""
OVERFLOW = "step(30000.0, torch.float16)\n"


@pytest.fixture
def audit(run, tmp_path, monkeypatch):
    """Audit `TRAINING` and then some code, and undo what a script does to its process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def audit(code, *options, script="train.py"):
        (tmp_path / "train.py").write_text(TRAINING + code)
        return run("audit", *options, script)

    return audit


def test_a_clean_script(audit):
    status, out, err = audit("step(); print('mine'); sys.exit(0)")
    assert (status, err) == (0, "")
    assert out.startswith("mine\n\nNo findings in bfloat16 (1 step")


def test_saved_reports_hold_no_folder(audit, tmp_path):
    code = f"{OVERFLOW}open({str(tmp_path / 'data' / 'x.csv')!r})"
    _, out, _ = audit(code, "--json", "a.json", "--html", "a.html")
    assert str(tmp_path) in out
    for name in "a.json", "a.html":
        text = (tmp_path / name).read_text()
        assert tmp_path.name not in text
        assert "train.py:9" in text
        assert "x.csv" in text


def test_validation_ahead_of_training_uses_up_no_steps(audit):
    code = "for _ in range(5): model(torch.ones(8))\nfor i in range(9): step(); print('step', i)"
    _, out, _ = audit(code, "--steps", "2")
    assert out.startswith("step 0\nstep 1\n\n")


UNROLLED = """\
cell, top, words = torch.nn.GRUCell(8, 8), torch.nn.GRUCell(8, 8), torch.nn.Embedding(4, 8)
for i in range(9):
    h = g = torch.zeros(8)
    for t in torch.arange(4):
        h = {}
    if {}:
        h.sum().backward()
        with torch.no_grad():
            cell.weight_hh -= 0.1 * cell.weight_hh.grad
    print('sequence', i)
"""


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        "cell(torch.ones(8), h)",
        "cell(torch.ones(8), hx=h.tanh())",
        "cell(words(t), h)",
        "cell(words(t), h); g = top(h, g)",
    ],
)
def test_a_loop_over_a_cell_is_one_step(call, trains, audit, monkeypatch):
    monkeypatch.setattr(Steps, "_will_train", False)  # Other tests leave optimizers about.
    _, out, _ = audit(UNROLLED.format(call, trains), "--steps", 2)
    assert out.startswith("sequence 0\nsequence 1\n\n")
    assert "stopped by --steps after 2 steps" in out


@pytest.mark.parametrize("call", ["model(x)", "x = model[0](x).detach()", "total += model(x)"])
def test_calls_that_share_no_graph_are_steps(call, audit, monkeypatch):
    monkeypatch.setattr(Steps, "_will_train", False)
    code = f"x, total = torch.ones(8), 0\nfor _ in range(9): {call}; print('call')"
    assert audit(code, "--steps", 3).out.count("call\n") == 3


def test_findings_reach_every_output_wherever_the_script_goes(audit, tmp_path):
    options = "--html", "a.htm", "--json", "a.json", "--policy-out", "a.toml"
    status, out, err = audit(f"os.mkdir('away'); os.chdir('away')\n{OVERFLOW}", *options)
    assert (status, err.count("wrote")) == (1, 3)
    assert "1. Overflow in linear" in out
    assert "source  train.py:9\n           loss = model(" in out
    assert "Overflow in linear" in (tmp_path / "a.htm").read_text()
    assert hw.Policy.load(tmp_path / "a.toml") == Report.load(tmp_path / "a.json").policy


def test_a_forecast(audit):
    status, out, _ = audit("step(30000.0, None)", "--target", "fp16")
    assert status == 1
    assert "forecast for float16" in out


def test_no_half_type_means_no_policy(audit):
    status, out, err = audit("step(1.0, None)", "--policy-out", "a.toml")
    assert (status, os.path.exists("a.toml")) == (0, False)
    assert "--target" in err
    assert "--target float16" in out


def test_steps_stop_an_endless_script(audit):
    code = "while True:\n try: step(); print('step')\n except Exception: pass"
    status, out, err = audit(code, "--steps", 2)
    assert (status, err, out.count("step\n")) == (0, "", 2)
    assert "stopped by --steps after 2 steps" in out


@pytest.mark.parametrize(
    ("ending", "failure", "said"),
    [
        ("{}['key']", "KeyError: 'key'", "KeyError: 'key'"),
        ("sys.exit(2)", "SystemExit: 2", ""),
        ("sys.exit('no data')", "SystemExit: no data", "no data"),
        ("sys.excepthook = lambda *_: sys.exit(0); 1 / 0", "ZeroDivisionError", "1 / 0"),
    ],
)
def test_a_failure_never_looks_clean(ending, failure, said, audit):
    status, out, err = audit(f"step()\n{ending}", "--json", "a.json")
    assert status == 1
    assert "but the run failed" in out
    assert f"Failure: {failure}" in out
    assert said in err
    assert json.loads(Path("a.json").read_text())["failure"].startswith(failure)


def test_the_traceback_has_only_the_scripts_frames(audit):
    code = "try: torch.ones(2) @ torch.ones(3)\nexcept RuntimeError as e: raise OSError from e"
    status, out, err = audit(OVERFLOW + code)
    assert status == 1
    assert "1. Overflow" in out
    files = [line for line in err.splitlines() if line.startswith("  File")]
    assert ["train.py" in line for line in files] == [True, True]


def test_ctrl_c_still_reports(audit):
    status, out, _ = audit(OVERFLOW + "raise KeyboardInterrupt", "--json", "a.json")
    assert status == 130
    assert "1. Overflow" in out
    assert "interrupted" in Report.load("a.json").notes[-1]


def test_an_output_that_fails_late_does_not_cost_the_report(audit):
    os.mkdir("gone")
    status, out, err = audit("os.rmdir('gone'); step()", "--html", "gone/a", "--json", "a.json")
    assert (status, os.path.exists("a.json")) == (2, True)
    assert "No findings" in out
    assert "could not write" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.py", "Cannot read missing.py"),
        (".", "is a folder"),
        ("broken.py", "broken.py, line 2: SyntaxError"),
        ("binary.py", "binary.py"),
        ("book.ipynb", "is a notebook"),
        ("--steps 0 train.py", "--steps"),
        ("--stepz 1 train.py", "--stepz"),
        ("--target fp17 train.py", "fp17"),
        ("--html train.py train.py", "overwrite the script"),
        ("--json link train.py", "overwrite the script"),
        ("--html a --policy-out ./a train.py", "overwrite --html"),
        ("--json broken.py train.py", "name of a script"),
        ("--json missing/a.json train.py", "no folder"),
        ("--json . train.py", "is a folder"),
        (f"--json {os.devnull} train.py", "not an ordinary file"),
        (f"--json {'a' * 300} train.py", "Cannot write"),
    ],
    ids=lambda value: value[:30],
)
def test_misuse_is_refused_before_the_script_runs(arguments, cause, audit):
    files = {"broken.py": b"\ndef", "binary.py": b"\0\xff", "book.ipynb": b"{}", "train.py": b""}
    for name, data in files.items():
        Path(name).write_bytes(data)
    os.link("train.py", "link")
    *options, script = arguments.split()
    status, out, err = audit("print('ran')", *options, script=script)
    assert (status, out) == (2, "")
    assert cause in err


AS_PYTHON = """\
import atexit, io, pickle, sys, warnings
import neighbour

class Mine: ...
def typed(x: int): ...

print(__name__, __file__, __spec__, sys.argv, sys.path[0], typed.__annotations__, sorted(dir()))
warnings.warn("old", DeprecationWarning)
atexit.register(lambda: print(pickle.dumps(Mine()), sys.argv, file=sys.stderr))
sys.stdout.flush()
sys.stdout = io.StringIO()
raise ValueError("the end")
"""


def test_the_script_runs_as_under_python(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").touch()
    (tmp_path / "code" / "main.py").write_text(AS_PYTHON)
    arguments = "code/main.py", "--steps", "0", "-h", "--", "--help", ""
    plain, audited = (
        subprocess.run(
            [sys.executable, *start, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        for start in ([], ["-m", "halfwise", "audit"])
    )
    assert "DeprecationWarning: old" in plain.stderr
    assert (audited.returncode, audited.stderr) == (1, plain.stderr)
    assert audited.stdout.startswith(plain.stdout)
    assert "Failure: ValueError: the end" in audited.stdout
