"""A folder with a model and an example, and the command line."""

import numpy as np
import onnx
import pytest
from model_files import X, original

from halfwise.cli import main


@pytest.fixture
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
