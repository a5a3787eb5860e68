"""Small `.pt2` files, and ways to alter them."""

import functools
import io
import json
import os
import zipfile
from pathlib import Path

import torch
from torch import nn

PROGRAM, SAMPLE = "models/model.json", "data/sample_inputs/model.pt"
WEIGHTS = "data/weights/model_weights_config.json"
VARIABLE = "HALFWISE_RAN"
# An expression with no quotes, which sets the variable.
_CODE = f"import os;os.environ[{VARIABLE!r}]=''"
MARKER = "exec(" + "+".join(f"chr({ord(letter)})" for letter in _CODE) + ")"


def marker_ran():
    return os.environ.pop(VARIABLE, None) is not None


class Varied(nn.Module):
    """It has one of most things that a file can hold."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("shift", torch.ones(8), persistent=False)

    def forward(self, batch, mode, *, gain):
        y = self.layer(batch["x"]) + self.shift
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        return {"y": y.reshape(y.shape[0] * 2, 4) * gain}


def call():
    return ({"x": torch.ones(4, 8)}, "fast"), {"gain": torch.ones(1)}


@functools.cache
def _varied():
    shapes = {"x": {0: torch.export.Dim("n")}}, None, None
    return saved(torch.export.export(Varied(), *call(), dynamic_shapes=shapes))


def varied():
    return unzipped(_varied())


def saved(program, **options):
    torch.export.save(program, file := io.BytesIO(), **options)
    return file.getvalue()


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(entries, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method, compresslevel=1) as archive:
        for name, data in entries.items() if isinstance(entries, dict) else entries:
            archive.writestr(f"archive/{name}", data)
    return file.getvalue()


def written(entries, method=zipfile.ZIP_STORED):
    (path := Path("altered.pt2")).write_bytes(zipped(entries, method))
    return path


def changed(entries, place, value, name=PROGRAM):
    """Return the entries with one JSON value, such as `graph_module/graph/nodes/0`, replaced."""
    root = inner = json.loads(entries[name])
    *steps, last = (int(s) if s.lstrip("-").isdigit() else s for s in place.split("/"))
    for step in steps:
        inner = inner[step]
    inner[last] = value(inner[last]) if callable(value) else value
    return entries | {name: json.dumps(root).encode()}


def renamed(entries, old, new):
    """Return the entries with every JSON string that equals `old` replaced."""
    old, new = json.dumps(old).encode(), json.dumps(new).encode()
    assert old in entries[PROGRAM]
    return {k: v.replace(old, new) if k.endswith(".json") else v for k, v in entries.items()}
