"""Example files: as people save them, and damaged."""

import io
import json
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from model_files import X
from mutations import check_reader, mutants, peak_under

from halfwise.conversion import _example_files
from halfwise.conversion._example_files import read_example_file as read

pytestmark = pytest.mark.usefixtures("folder")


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


def npy(array, **header):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, np.lib.format.header_data_from_array_1_0(array) | header
    )
    return file.getvalue() + array.tobytes()


def npz(*entries, method=zipfile.ZIP_DEFLATED, claimed=None):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in entries:
            archive.writestr(name, data)
            archive.filelist[-1].file_size = claimed or len(data)
    return file.getvalue()


def with_names(*names):
    """Return a safetensors file that has an empty array for each name."""
    array = json.dumps({"dtype": "F32", "shape": [0], "data_offsets": [0, 0]})
    index = "{" + ",".join(f'"{name}":{array}' for name in names) + "}"
    return struct.pack("<Q", len(index)) + index.encode()


def assert_refused(name, data, cause):
    Path(name).write_bytes(data)
    with peak_under(2 << 20), pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(Path(name))


SMALL = np.arange(6, dtype="f")
LONG_HEADER = b"\x93NUMPY\x02\0\xff\xff\xff\xff"
TRAPS = {
    "compression": (lambda: npz(("x", npy(SMALL)), claimed=1 << 30), "expands to 1,024 MiB"),
    "many entries": (lambda: npz(*((n, b"") for n in "abcdefgh"), claimed=1 << 27), "expands"),
    "over all": (lambda: npz(("x", b""), claimed=1 << 40), "at most 4 GiB"),
    "shape": (lambda: npz(("x", npy(SMALL, shape=(1 << 30,)))), "not fit its shape"),
    "empty items": (lambda: npz(("x", npy(SMALL, shape=(1 << 60,), descr="V0"))), "not fit"),
    "zip header": (lambda: npz(("x", npy(SMALL) + bytes(1 << 23)), claimed=152), "CRC"),
    "long header": (lambda: npz(("x", LONG_HEADER + bytes(1 << 23))), "header"),
    "bzip2": (lambda: npz(("x", npy(SMALL)), method=zipfile.ZIP_BZIP2), "compression"),
    "pickle": (lambda: npz(("x", npy(SMALL, descr="O"))), "pickled objects"),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_an_npz_that_asks_for_too_much(trap):
    make, cause = TRAPS[trap]
    assert_refused("a.npz", make(), cause)


def test_a_compressed_mask_of_zeros_opens():
    np.savez_compressed("a.npz", mask=np.zeros((2, 2048, 2048), "f"), x=X.astype(">f4").T)
    assert Path("a.npz").stat().st_size < 40_000
    (example,) = read(Path("a.npz"))
    assert (example["mask"].shape, example["mask"].any()) == ((2, 2048, 2048), False)
    np.testing.assert_array_equal(example["x"], X.T, strict=True)


def test_arrays_are_counted_before_they_are_built(monkeypatch):
    monkeypatch.setattr(_example_files, "MAX_ARRAYS", 100)
    Path("a.safetensors").write_bytes(with_names(*range(100)))
    assert len(read(Path("a.safetensors"))[0]) == 100
    for count in 101, 10_000:
        assert_refused("a.safetensors", with_names(*range(count)), "at most 100,000 arrays")
    assert_refused("a.npz", npz(*((str(n), b"") for n in range(101))), "at most 100,000 arrays")


def test_a_long_index_is_not_read(monkeypatch):
    monkeypatch.setattr(_example_files, "MAX_INDEX_BYTES", 1000)
    assert_refused("a.safetensors", with_names("x" * 1000), "names and shapes")
    assert_refused("a.npz", npz(("x" * 1000, npy(SMALL))), "names and shapes")


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("names", [("x", "x"), ("0/x", "0/x"), ("01/x", "1/x")])
def test_a_name_given_twice(names):
    cause = f"(?=.*twice)(?=.*'{names[0]}')(?=.*'{names[1]}')"
    assert_refused("a.safetensors", with_names(*names), cause)
    assert_refused("a.npz", npz(*((f"{name}.npy", npy(SMALL)) for name in names)), cause)
    assert_refused("a.npz", npz((names[0], npy(SMALL)), (f"{names[1]}.npy", npy(SMALL))), cause)


def test_bfloat16_comes_through():
    first, second = torch.randn(2, 3).bfloat16(), torch.randn(4).bfloat16()
    safetensors.torch.save_file({"10/x": second, "2/x": first}, "a.safetensors", {"by": "me"})
    wanted = [{"x": first}, {"x": second}]
    torch.testing.assert_close(read(Path("a.safetensors")), wanted, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")  # NumPy's and Python's, about odd headers
def test_a_damaged_file_opens_or_is_named():
    words = b"(", b",", b"[", b"O", b"U0", b"BOOL", b"F4", b"0/"
    entries = ("0/x.npy", npy(SMALL)), ("1/x.npy", npy(SMALL))
    files = [*mutants(npz(*entries), 200), *mutants(npz(*entries, method=zipfile.ZIP_STORED), 100)]
    # These get past the checksum.
    files += [npz(("x.npy", data)) for data in mutants(npy(SMALL), 200, words)]
    check_reader(read, Path("a.npz"), files)
    data = safetensors.torch.save({"0/x": torch.ones(2, 3), "1/x": torch.ones(0).bfloat16()})
    check_reader(read, Path("a.safetensors"), mutants(data, 500, words))
