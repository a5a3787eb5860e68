"""ONNX files: damaged ones, external data, and saving."""

import os

import onnx
import pytest
from model_files import X, original
from onnx_models import F16, error, model, stored

import halfwise as hw
from halfwise.conversion._onnx import _blobs, _edit

pytestmark = pytest.mark.usefixtures("folder")


def save_external(path, location="weights.bin"):
    onnx.save(original(), path, save_as_external_data=True, location=location, size_threshold=0)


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
