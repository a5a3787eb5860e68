"""`halfwise convert`: its options, its report and its errors."""

import io
import threading

import numpy as np
import onnx
import pytest
from model_files import X, original
from onnx_models import F16, error, model
from safetensors.numpy import save_file

import halfwise as hw
from halfwise._core import _progress

pytestmark = pytest.mark.usefixtures("folder")


def test_the_command_converts_and_reports(command, folder):
    save_file({"0/x": X[:1], "1/x": 2 * X}, "more.SafeTensors")
    np.savez_compressed("unnamed.npz", X.astype(">f4"))
    files = "--examples x.npz --examples more.SafeTensors --examples unnamed.npz"
    status, out, _ = command(f"m.onnx -o out.onnx {files}")
    assert status == 0
    for text in "on 4 examples", "100.0% in half", "33.", "x: float32 [n, 64]", "Wrote out.onnx":
        assert text in out
    assert error(onnx.load("out.onnx"), original(), x=X) < 2e-3


def test_the_policy_file_and_the_type(command, folder):
    (folder / "p.toml").write_text('dtype = "bfloat16"\n[modules]\ny = "float32"\n')
    for option, kind in ("", onnx.TensorProto.BFLOAT16), ("--dtype FP16", F16):
        status, out, _ = command(f"m.onnx -o out.onnx --policy p.toml {option}")
        assert status == 0
        assert "y (MatMul)" in out
        assert onnx.load("out.onnx").graph.initializer[1].data_type == kind


def test_wrong_files_and_options(refuses, folder):
    whole = (folder / "m.onnx").read_bytes()
    for data, message in [
        (b"", "is empty"),
        (b"\x1b[31mhello", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        *((whole[:length], "truncated") for length in (2, 40, 20_000, len(whole) - 1)),
    ]:
        (folder / "bad.onnx").write_bytes(data)
        refuses("bad.onnx", message)
    for name in "bad.npz", "bad.safetensors":
        (folder / name).write_bytes((folder / "x.npz").read_bytes()[:100])
        refuses(f"m.onnx --examples {name}", "cannot be read")
    refuses("missing.onnx", "no such model file")
    refuses("x.npz", "must end in .onnx or .pt2")
    refuses("m.onnx --policy missing.toml", "missing.toml")
    refuses("m.onnx --dtype int8", "int8")
    refuses("m.onnx --tolerance -1", "above 0")
    refuses("m.onnx --examples x.npz --tolerance 1e-9", "cannot be met")
    refuses("m.onnx -o nowhere/out.onnx", "no folder")
    refuses("m.onnx -o out.pt2", "format does not change")
    (folder / "link.onnx").symlink_to("m.onnx")
    refuses("m.onnx -o link.onnx", "overwrite the input")
    refuses("m.onnx --examples x.npz -o x.npz", "overwrite the input")


def test_names_in_the_report_stay_text():
    source = model("y = Exp(x)")
    source.graph.node[0].name = "\x1b[2J[bold]\n"
    assert r"\x1b[2J[bold]\n (Exp)" in str(hw.convert(source))


def test_progress_in_a_terminal_is_erased_and_leaves_prints_alone(monkeypatch, capsys):
    shown = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "halfwise: [bold]" in text:
                shown.set()
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0.001)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with _progress.Progress(True) as show:
        show("[bold]")
        assert shown.wait(20)
        print("mine")
    assert capsys.readouterr().out == "mine\n"
    assert terminal.getvalue().endswith("\x1b[2K")


def test_a_long_run_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0.001)
    hw.convert("m.onnx", "x.npz", progress=False)
    assert not capsys.readouterr().err
    hw.convert("m.onnx", "x.npz")
    assert capsys.readouterr().err.startswith("halfwise: ")
