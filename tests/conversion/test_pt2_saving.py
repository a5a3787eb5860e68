"""What a saved `.pt2` file holds, and what happens when it cannot be written."""

import contextlib
import io
import os
import resource
import signal
import zipfile
from pathlib import Path

import pytest
import torch
from program_files import SAMPLE, saved, unzipped, written
from torch import nn

import halfwise as hw
from halfwise.conversion._export import _archive, _entries, _saving

pytestmark = pytest.mark.usefixtures("folder")


class Private(nn.Linear):
    def forward(self, x, scale=2):
        y = super().forward(x) * scale  # an unpublished remark
        return torch.cond(y.sum() > 0, lambda v: v.relu(), lambda v: v.abs(), (y,))


class Halves(nn.Linear):
    def forward(self, x, scale):
        return super().forward(x).reshape(x.shape[0] // 2, -1) * scale


def everything(path):
    entries = unzipped(Path(path).read_bytes())
    return b"".join([Path(path).read_bytes(), *unzipped(entries[SAMPLE]).values()])


@pytest.mark.parametrize("source", ["module", "program", "file"])
def test_a_file_holds_no_example_and_no_source(source):
    model, data = Private(8, 8).eval(), torch.randn(3, 4, 8)
    if source != "module":
        model = torch.export.export(model, (data[0],)).run_decompositions({})
    if source == "file":
        torch.export.save(model, model := Path("m.pt2"))
    hw.convert(model, [(data[1],)]).save("private-name.pt2")
    held = everything("private-name.pt2")
    assert not any(row.numpy().tobytes() in held for row in data.flatten(0, 1))
    for text in os.path.dirname(__file__), ".py", "unpublished", "private-name", "from_node":
        assert text.encode() not in held


def test_the_storage_behind_a_weight_is_not_saved():
    model, data = nn.Linear(8, 8), torch.randn(9, 8)
    model.bias = nn.Parameter(data[0])
    program = torch.export.export(model, (torch.ones(8),))
    nodes = {node: dict(node.meta) for node in program.graph.nodes}
    _saving.save(program, None, [], Path("m.pt2"))
    assert data[1].numpy().tobytes() not in everything("m.pt2")
    assert torch.equal(torch.export.load("m.pt2").state_dict["bias"], data[0])
    assert program.state_dict["bias"].data_ptr() == data.data_ptr()
    assert program.example_inputs[0][0].all()
    assert all(node.meta.keys() == meta.keys() for node, meta in nodes.items())


def test_blanks_keep_the_guards(monkeypatch):
    x = torch.randn(8, 2048, 64).transpose(1, 2).contiguous().transpose(1, 2)
    shapes = {0: torch.export.Dim.AUTO}, None
    program = torch.export.export(Halves(64, 2), (x, 3), dynamic_shapes=shapes)
    hw.convert(program, [(x, 3)]).save("m.pt2")
    assert Path("m.pt2").stat().st_size < x.nbytes / 100
    loaded = torch.export.load("m.pt2")
    blank, scale = loaded.example_inputs[0]
    assert (blank.shape, blank.stride(), blank.dtype, scale) == (x.shape, x.stride(), x.dtype, 3)
    assert not blank.any()
    for wrong in (x[:, :5], 3), (x[:7], 3), (x, 4):
        with pytest.raises(AssertionError, match="Guard failed"):
            loaded.module()(*wrong)

    monkeypatch.setattr(_entries, "_ALLOWANCE", 1 << 20)  # Blanks open, however large they are.
    nodes = _archive.load(Path("m.pt2"))[0].graph.nodes
    assert {"halfwise.converted": "float16"} in [node.meta.get("custom") for node in nodes]


def test_extra_files_and_custom_metadata_are_kept():
    program = torch.export.export(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), (torch.randn(4, 8),))
    program.graph_module.meta["custom"] = {"licence": ["MIT"]}
    for node in program.graph.nodes:
        node.meta["custom"] = {"was": node.name}
    texts = {"labels": "cat 狗", "a/b.txt": ""}
    hw.convert(written(unzipped(saved(program, extra_files=texts)))).save("m.pt2")
    loaded = torch.export.load("m.pt2", extra_files=(found := {"labels": ""}))
    assert found == texts
    assert loaded.graph_module.meta["custom"] == {"licence": ["MIT"]}
    assert {"linear", "relu"} <= {n.meta.get("custom", {}).get("was") for n in loaded.graph.nodes}

    hw.convert(written(unzipped(saved(program)) | {"extra/bytes": b"\xff\0"})).save("m.pt2")
    assert zipfile.ZipFile("m.pt2").read("archive/extra/bytes") == b"\xff\0"


@pytest.fixture(scope="module")
def result():
    return hw.convert(nn.Linear(256, 256), [(torch.randn(2, 256),)])


@pytest.mark.parametrize("room", [0, 50_000, 133_000])
def test_a_full_disk_is_an_error(result, room, folder):
    Path("m.pt2").write_bytes(b"old")
    before, limits = set(folder.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=folder.name):
            result.save("m.pt2")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (set(folder.iterdir()), Path("m.pt2").read_bytes()) == (before, b"old")


@pytest.mark.parametrize("writes", [0, 3, 7])
def test_ctrl_c_during_a_write_is_an_interrupt(result, writes, monkeypatch):
    left = iter(range(writes))

    class Interrupted(io.BytesIO):
        def write(self, data):
            if next(left, None) is None:
                signal.default_int_handler(signal.SIGINT, None)
            return super().write(data)

    monkeypatch.setattr(_saving, "replacing", lambda *_: contextlib.nullcontext(Interrupted()))
    with pytest.raises(KeyboardInterrupt):
        result.save("m.pt2")
