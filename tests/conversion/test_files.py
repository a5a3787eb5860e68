"""Model and example files: as people save them, damaged, and through the command line."""

import io
import os
import zipfile

import numpy as np
import onnx
import pytest
import torch
from onnx_models import F16, error, model, normal, stored, weight
from safetensors.numpy import save_file
from torch import nn

import halfwise as hw
from halfwise.cli import main
from halfwise.conversion import _progress
from halfwise.conversion._onnx import _blobs, _edit

X = normal(4, 64)


def original():
    shapes, arrays = ("float[n,64] x", "float[n,64] y"), {"w": weight(1, 64), "v": weight(2, 64)}
    return model(
        "h = MatMul(x, w)  a = Add(h, b)  y = MatMul(a, v)", *shapes, b=normal(64), **arrays
    )


def save_external(path, location="weights.bin"):
    onnx.save(original(), path, save_as_external_data=True, location=location, size_threshold=0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    onnx.save(original(), "m.onnx")
    np.savez("x.npz", x=X)
    return tmp_path / "work"


@pytest.fixture
def command(capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(["convert", *line.split()])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def refuses(command, folder):
    def check(line, message):
        before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
        status, out, err = command(line if " -o " in line else f"{line} -o out")
        (complaint,) = [line for line in err.splitlines() if not line.endswith(" s)")]
        assert (status, out) == (1, "")
        assert message in complaint
        assert before == {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    return check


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


def test_a_program_file(command, refuses, folder):
    layer = nn.Linear(64, 64)
    shapes = [{0: torch.export.Dim.AUTO}]
    torch.export.save(
        torch.export.export(layer, (torch.ones(2, 64),), dynamic_shapes=shapes), "m.pt2"
    )
    np.savez("input.npz", input=X)
    assert command("m.pt2 -o out.pt2 --examples input.npz")[0] == 0
    converted, x = torch.export.load("out.pt2").module(), torch.randn(7, 64)
    assert converted.weight.dtype == torch.float16
    torch.testing.assert_close(converted(x), layer(x), atol=5e-3, rtol=0)

    refuses("m.pt2 --examples x.npz", "unknown input 'x'")
    np.savez("wide.npz", input=X.astype(np.float64))
    refuses("m.pt2 --examples wide.npz", "wrong type")
    refuses("m.pt2 -o m.pt2", "overwrite the input")
    (folder / "cut.pt2").write_bytes((folder / "m.pt2").read_bytes()[:-200])
    refuses("cut.pt2", "truncated")
    torch.save(layer.state_dict(), "state.pt2")
    refuses("state.pt2", "torch.save")


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


def test_nothing_is_unpickled(refuses, folder):
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), "m.pt2")
    torch.save(Planted(), payload := io.BytesIO())
    with zipfile.ZipFile("m.pt2") as old, zipfile.ZipFile("bad.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, payload.getvalue() if "sample_inputs" in name else old.read(name))
    refuses("bad.pt2", "more than tensors")
    np.savez("bad.npz", x=np.array([Planted()]))
    refuses("m.onnx --examples bad.npz", "Object arrays")
    assert not (folder / "planted").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X}, "unknown input 'X'. Did you mean 'x'?"),
        ({"x": X.astype(np.float64)}, "wrong type: it gives x: float64 [4, 64]; the model takes"),
        ({"x": X[:, :5]}, "wrong shape"),
        ({"x": X[0]}, "wrong shape"),
        ({"0/x": X, "1/x": X[0]}, "Example 2 has the wrong shape"),
        ({}, "holds no arrays"),
    ],
)
def test_wrong_examples(refuses, arrays, message):
    np.savez("bad.npz", **arrays)
    refuses("m.onnx --examples bad.npz", message)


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


def test_invalid_graphs(refuses, caplog):
    header = '<domain: "local", opset_import: ["local": 1]>'
    endless = model("y = local.F(x)", functions=f"{header} F (a) => (b) {{ b = local.F(a) }}")
    short = original()
    short.graph.initializer[1].raw_data = bytes(5000)
    for broken, message in [
        (model("y = Relu(nowhere)"), "nowhere"),
        (model("y = Relu(a)  a = Relu(y)"), "cycle"),
        (endless, "call themselves"),
        (short, "its shape needs 16,384"),
    ]:
        onnx.save(broken, "bad.onnx")
        refuses("bad.onnx", message)
    assert not caplog.records


def test_a_damaged_weight_in_a_program_file(command, refuses, folder):
    layer = nn.Linear(64, 64)
    program = torch.export.export(layer, (torch.ones(2, 64),))
    torch.export.save(program, "m.pt2")
    data = bytearray((folder / "m.pt2").read_bytes())
    data[data.index(layer.weight.detach().numpy().tobytes()) + 2] ^= 1
    (folder / "bad.pt2").write_bytes(data)
    refuses("bad.pt2", "it is damaged")
    torch.serialization.set_crc32_options(False)
    try:
        torch.export.save(program, "unsummed.pt2")
    finally:
        torch.serialization.set_crc32_options(True)
    assert command("unsummed.pt2 -o out.pt2")[0] == 0


def test_names_in_the_report_stay_text():
    source = model("y = Exp(x)")
    source.graph.node[0].name = "\x1b[2J[bold]\n"
    assert r"\x1b[2J[bold]\n (Exp)" in str(hw.convert(source))


def test_external_data_is_converted_a_chunk_at_a_time(folder, monkeypatch):
    save_external("big.onnx")
    lengths, read = [], _blobs.DataFile.read
    monkeypatch.setattr(_blobs, "CHUNK", 500)
    monkeypatch.setattr(_edit, "_MOST_ROUNDED_ELEMENTS", 1000)
    monkeypatch.setattr(
        _blobs.DataFile, "read", lambda f, at, n: lengths.append(n) or read(f, at, n)
    )
    result = hw.convert("big.onnx", "x.npz")
    with pytest.raises(ValueError, match="overwrite the input"):
        result.save("weights.bin")
    (folder / "weights.bin").unlink()
    result.save("out.onnx")
    assert max(lengths) == 2000
    assert (folder / "out.onnx.data").stat().st_size == 2 * 2 * 64 * 64
    onnx.checker.check_model("out.onnx", full_check=True)
    assert set(stored(result).values()) == {F16}
    for converted in result, onnx.load("out.onnx"):
        assert error(converted, original(), x=X) == pytest.approx(result.error, rel=0.01)


def test_external_data_stays_in_the_folder(refuses, folder):
    save_external("big.onnx")
    outside = (folder / "weights.bin").rename(folder.parent / "weights.bin")
    refuses("big.onnx", "is missing")
    (folder / "weights.bin").symlink_to(outside)
    refuses("big.onnx", "outside the model's folder")
    skeleton = onnx.load("big.onnx", load_external_data=False)
    with pytest.raises(ValueError, match="Pass the model's path"):
        hw.convert(skeleton)
    for location in "../weights.bin", r"..\weights.bin", str(outside):
        for tensor in skeleton.graph.initializer:
            tensor.external_data[0].value = location
        (folder / "bad.onnx").write_bytes(skeleton.SerializeToString())
        refuses("bad.onnx", "outside the model's folder")


def test_truncated_or_changed_external_data(refuses):
    save_external("big.onnx")
    result = hw.convert("big.onnx")
    os.truncate("weights.bin", 20_000)
    refuses("big.onnx", "is truncated")
    with pytest.raises(ValueError, match="has changed"):
        result.save("out.onnx")
    assert sorted(os.listdir()) == ["big.onnx", "m.onnx", "weights.bin", "x.npz"]


def test_a_download_cache_of_links(folder):
    (folder.parent / "blobs").mkdir()
    save_external(folder.parent / "blobs" / "big.onnx")
    for name, hashed in ("big.onnx", "1a"), ("weights.bin", "2b"):
        blob = (folder.parent / "blobs" / name).rename(folder.parent / "blobs" / hashed)
        (folder / name).symlink_to(blob)
    assert 0 < hw.convert("big.onnx", "x.npz").error < 2e-3


def test_a_long_run_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0.001)
    hw.convert("m.onnx", "x.npz", progress=False)
    assert not capsys.readouterr().err
    hw.convert("m.onnx", "x.npz")
    assert capsys.readouterr().err.startswith("halfwise: ")
