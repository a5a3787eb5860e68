"""The process that runs ONNX Runtime: its limits, and that it leaves nothing behind."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
import pytest
from model_files import X
from onnx_models import model, weight

import halfwise as hw
from halfwise.conversion import _memory_limit, _time_limit

pytestmark = pytest.mark.usefixtures("folder")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's /proc or limits.")

SHAPES = "float[n,64] x", "float[n,64] y"


def endless():
    body = """g (int64 i, bool go, float[n,64] s) => (bool on, float[n,64] t) {
        on = Identity(go)  m = MatMul(s, w)  t = Tanh(m) }"""
    return model(f'y = Loop<body = {body}>("", c, x)', *SHAPES, c=True, w=weight(1, 64))


def test_a_run_that_never_ends_is_stopped(refuses, monkeypatch):
    started, popen = [], subprocess.Popen

    def start(*arguments, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    onnx.save(endless(), "loop.onnx")
    refuses("loop.onnx --examples x.npz --time-limit 0.6", "--time-limit")
    monkeypatch.setattr(_time_limit, "_SECONDS", 0.2)
    with pytest.raises(_time_limit.TookTooLong):
        hw.convert("loop.onnx", "x.npz")
    assert [process.returncode for process in started] == [-signal.SIGKILL] * 2


def test_any_time_limit_is_taken():
    assert hw.convert("m.onnx", "x.npz", time_limit=1e300).error < 2e-3


@linux_only
def test_a_small_model_cannot_take_the_machines_memory(monkeypatch):
    huge = model(
        "z = ConstantOfShape(s)  m = ReduceSum<keepdims=0>(z)  y = Add(x, m)", *SHAPES, s=[1 << 30]
    )
    with pytest.raises(ValueError, match=r"ran out of memory. One run of this model may take \d"):
        hw.convert(huge, [(X,)])
    monkeypatch.setattr(_memory_limit, "_BYTES", 300 << 20)
    monkeypatch.setattr(_memory_limit, "_BYTES_PER_THREAD", 8 << 20)
    body = """g (int64 i, bool go) => (bool on, float[a,b,c] t) {
        on = Identity(go)  t = Expand(x, s) }"""
    growing = model(
        f'y = Loop<body = {body}>("", c)', SHAPES[0], "float[i,a,b,c] y", c=True, s=[4096, 1, 1]
    )
    with pytest.raises(ValueError, match="ran out of memory"):
        hw.convert(growing, [(X,)])


def test_a_full_disk_is_named(refuses, folder, monkeypatch):
    (spill := folder / "spill").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spill))
    # The limit holds for every file of the process, the captured output included.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        refuses("m.onnx --examples x.npz", f"the temporary folder, {spill} (TMPDIR): there is no")
        refuses("m.onnx", f"Cannot save the model in {folder}: there is no room")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(spill)


def _status(pid):
    """Return a process's state, and the seconds that it has computed for."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[0], int(fields[11]) / os.sysconf("SC_CLK_TCK")
    return "Z", 0


def _wait_until(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


@linux_only
def test_a_terminated_program_leaves_no_worker_and_no_weights(folder):
    (spill := folder / "spill").mkdir()
    onnx.save(endless(), "loop.onnx")
    script = """
import subprocess, threading, halfwise
class Reported(subprocess.Popen):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        if "_worker" in str(arguments):
            print(self.pid, flush=True)
subprocess.Popen = Reported
options = {"time_limit": 600, "progress": False}
threading.Thread(target=halfwise.convert, args=("loop.onnx", "x.npz"), kwargs=options).start()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdout=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(spill)},
    ) as program:
        try:
            worker = int(program.stdout.readline())
            assert _wait_until(lambda: _status(worker)[1] > 1)
        finally:
            program.terminate()
    has_ended = _wait_until(lambda: _status(worker)[0] == "Z")
    if not has_ended:
        os.kill(worker, signal.SIGKILL)
    assert (has_ended, program.returncode) == (True, -signal.SIGTERM)
    assert not [path for path in spill.rglob("*") if path.is_file() and path.stat().st_size > 9999]
    assert not list(spill.glob("halfwise*"))
