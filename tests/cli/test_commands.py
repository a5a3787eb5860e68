"""What the commands print, and how they end."""

import itertools
import re
import subprocess
import sys
import types

import pytest
import torch

import halfwise as hw
from halfwise import kernels
from halfwise.cli import _demo, _training
from halfwise.diagnosis._compare import _contest
from halfwise.kernels._triton import support

TINY = ("--width", 32, "--batch-size", 1)


def table(out):
    """Return each setting's error of the outputs and of the gradient."""
    rows = re.findall(r"^[* ] (\w.*?)  +(\S+) +(\S+) .* m?s .*x .*iB$", out, re.M)
    return {name: (float(error), float(gradient)) for name, error, gradient in rows}


@pytest.mark.parametrize(
    ("dtype", "name", "weights"),
    [("bf16", "bfloat16", "stochastic"), ("FP16", "float16", "master")],
)
def test_demo_trains_and_compares(dtype, name, weights, text_file, run, monkeypatch):
    monkeypatch.setattr(_contest, "_MOST_ROUNDS", 1)
    path = text_file.rename(text_file.with_name("[red]:cat:.txt"))
    options = "--dtype", dtype, "--weights", weights, "--steps", 20
    status, out, err = run("demo", "--text", path, *options, *TINY)
    assert status == 0
    assert str(path) in out
    assert "\x1b" not in out + err
    before, after = re.search(rf"20 steps in {name} .* from (\S+) to (\S+)", out).groups()
    assert float(after) < 3 < float(before)
    rows, ours = table(out), f"halfwise {name}"
    assert [*rows] == ["float32", f"autocast {name}", ours, f"{ours}, {weights}"]
    assert all(0 < error < 0.05 for errors in [*rows.values()][1:] for error in errors)
    assert "Recommended: " in out


def test_slow_training_stops_early_unless_steps_are_given(text_file, run, monkeypatch):
    monkeypatch.setattr(_contest, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(_demo, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr(_demo, "SECONDS", 2)
    options = "demo", "--text", text_file, "--weights", "float32", *TINY
    assert " 2 steps" in run(*options).out
    assert " 4 steps" in run(*options, "--steps", 4).out


def test_ctrl_c_ends_cleanly(text_file, run, monkeypatch):
    calls, step = itertools.count(), _training.Run.step

    def interrupted(self):
        if next(calls) == 3:
            raise KeyboardInterrupt
        step(self)

    monkeypatch.setattr(_training.Run, "step", interrupted)
    status, out, err = run("demo", "--text", text_file, *TINY)
    assert (status, table(out)) == (130, {})
    assert err.endswith("halfwise: interrupted.\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--dtype float32", "Choose from 'bfloat16', 'float16'"),
        ("--weights mastr", "Did you mean 'master'"),
        ("--dtype fp16 --weights stochastic", "needs bfloat16"),
        ("--width 100", "multiple of 32"),
        ("--device tpu", "Unknown device"),
        ("--device cuda:99", "no cuda:99"),
        ("--encoding cp1252", "--text"),
    ],
)
def test_a_bad_option_gets_one_line(options, cause, refusal):
    assert cause in refusal("demo", *options.split())


@pytest.mark.parametrize("command", ["info", "demo"])
@pytest.mark.parametrize("name", ["KERNELS", "ACCUMULATE", "CPU_PRODUCTS"])
def test_a_bad_variable_gets_one_line(command, name, refusal, monkeypatch):
    monkeypatch.setenv(f"HALFWISE_{name}", "nonsense")
    line = refusal(command)
    assert f"HALFWISE_{name}" in line
    assert "nonsense" in line


@pytest.mark.parametrize(
    ("products", "route"),
    [("stock", "use PyTorch's half kernels"), ("widened", "widen to float32")],
)
def test_info_shows_what_was_chosen(products, route, run, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", products)
    for name in [*kernels.instruction_sets(), "reference"]:
        monkeypatch.setenv("HALFWISE_KERNELS", name)
        status, out, _ = run("info")
        lines = [" ".join(line.split()) for line in out.splitlines()]
        assert status == 0
        assert {f"CPU kernels {name}", f"PyTorch {torch.__version__}"} <= set(lines)
        assert out.count(f"arithmetic; matrix products {route}") == 2
        assert 'float8 no arithmetic; products="float8" runs in float32, no faster' in lines


def test_info_says_why_the_binary_is_missing(run, monkeypatch):
    monkeypatch.setattr(kernels, "load_error", lambda: "no libgomp")
    assert "did not load (no libgomp)" in run("info").out


def test_info_describes_a_gpu(run, monkeypatch):
    gpu = types.SimpleNamespace(name="Tesla T4", total_memory=15 << 30, major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    # What is known about a real GPU 0 must neither be used nor be overwritten.
    monkeypatch.setattr(support, "_obstacle", support._obstacle.__wrapped__)
    monkeypatch.setattr(support, "_failures", {})
    monkeypatch.delenv("HALFWISE_KERNELS", raising=False)
    out = " ".join(run("info").out.split())
    assert "Tesla T4, 15 GiB, capability 7.5 kernels reference" in out
    assert "(its compute capability is 7.5) bfloat16 no tensor cores" in out
    assert " float16 tensor cores" in out
    assert "half kernels int8 no arithmetic" in out.partition("Tesla")[2]
    assert _demo.choose_policies(None, None, _demo.choose_device(None))[0].dtype == torch.float16


def test_version_and_help(run):
    assert run("--version") == (0, f"halfwise {hw.__version__}\n", "")
    assert run() == run("--help")


def test_python_dash_m_runs_the_demo_quietly(tmp_path):
    command = [sys.executable, "-m", "halfwise", "demo", "--steps", "3", *map(str, TINY)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert len(table(done.stdout)) >= 4
    assert all("% done" in line for line in done.stderr.splitlines())
