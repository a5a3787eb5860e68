"""`.pt2` files: opening them safely, and what a saved one holds."""

import io
import zipfile

import numpy as np
import pytest
import torch
from model_files import Planted, X
from torch import nn

pytestmark = pytest.mark.usefixtures("folder")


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


def test_nothing_is_unpickled(refuses, folder):
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), "m.pt2")
    torch.save(Planted(), payload := io.BytesIO())
    with zipfile.ZipFile("m.pt2") as old, zipfile.ZipFile("bad.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, payload.getvalue() if "sample_inputs" in name else old.read(name))
    refuses("bad.pt2", "more than tensors")
    np.savez("bad.npz", x=np.array([Planted()]))
    refuses("m.onnx --examples bad.npz", "pickle")
    assert not (folder / "planted").exists()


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
