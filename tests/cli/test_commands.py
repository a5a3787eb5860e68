"""What the commands print, and how they end."""

import itertools
import subprocess
import sys
import types

import pytest
import torch

import halfwise as hw
from halfwise import kernels
from halfwise.cli import _demo, _race, _training
from halfwise.kernels._triton import support

TINY = ("--width", 32, "--batch-size", 1)
RUNS = ("float32", "torch.autocast", "halfwise")


def table(out):
    rows = (line.replace(",", "").removesuffix(" MiB").split() for line in out.splitlines())
    return {row[0]: list(map(float, row[1:])) for row in rows if row and row[0] in RUNS}


@pytest.mark.parametrize(("dtype", "weights"), [("bf16", "stochastic"), ("FP16", "master")])
def test_demo_compares_three_runs(dtype, weights, text_file, run):
    path = text_file.rename(text_file.with_name("[red]:cat:.txt"))
    options = "--dtype", dtype, "--weights", weights, "--steps", 20
    status, out, err = run("demo", "--text", path, *options, *TINY)
    assert status == 0
    assert str(path) in out
    assert "\x1b" not in out + err
    assert err.count("20/20 steps") == 3
    rows = table(out)
    assert tuple(rows) == RUNS
    for steps, loss, speed, memory in rows.values():
        assert steps == 20
        assert loss == pytest.approx(rows["float32"][1], rel=0.02)
        assert loss < 3  # It starts at log(64), over 4.
        assert min(speed, memory) > 0


def test_a_slow_run_stops_early_and_stays_comparable(text_file, run, monkeypatch):
    """On a made-up clock, an autocast step takes a fifth of the allowance."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_demo, "SECONDS", 20)
    costs = {None: 1 / 64, torch.bfloat16: 4, "halfwise": 1}
    step = _training.Run.step

    def slow_step(self):
        step(self)
        clock.now += costs[getattr(self, "_dtype", "halfwise")]

    monkeypatch.setattr(_race, "time", clock)
    monkeypatch.setattr(_training.Run, "step", slow_step)
    status, out, _ = run("demo", "--text", text_file, "--device", "cpu", *TINY)
    steps, losses, common, speeds, _ = zip(*table(out).values(), strict=True)
    assert status == 0
    assert steps == (300, 5, 20)
    assert speeds == (4096, 16, 64)
    assert losses[0] < losses[2] < losses[1] == common[1]
    assert common == pytest.approx([common[0]] * 3, rel=0.002)
    assert "compare losses at step 5" in out
    assert "Against float32, halfwise ran at 0.02x the speed" in out

    _, out, _ = run("demo", "--text", text_file, "--device", "cpu", "--steps", 8, *TINY)
    assert [row[0] for row in table(out).values()] == [8, 8, 8]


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
    assert _demo.choose_policy(None, "master", _demo.choose_device(None)).dtype == torch.float16


def test_version_and_help(run):
    assert run("--version") == (0, f"halfwise {hw.__version__}\n", "")
    assert run() == run("--help")


def test_python_dash_m_runs_the_demo_quietly(tmp_path):
    command = [sys.executable, "-m", "halfwise", "demo", "--steps", "3", *map(str, TINY)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert tuple(table(done.stdout)) == RUNS
    assert [line.split()[0] for line in done.stderr.splitlines()] == list(RUNS)
