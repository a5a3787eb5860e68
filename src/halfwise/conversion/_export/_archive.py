"""Opening a `.pt2` file without unpickling code."""

import io
import json
import warnings
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram

from halfwise import _torch_export
from halfwise._errors import first_line
from halfwise.conversion._logs import muted

_OWN_LOAD = "If you trust it, pass torch.export.load(path) to halfwise.convert."


def load(path: Path) -> tuple[ExportedProgram, dict[str, bytes]]:
    """Return the program in a file, and its extra files. A fault in it is a `ValueError`."""
    # The loader logs a traceback before it raises.
    with path.open("rb") as file, muted("torch.export"), warnings.catch_warnings(action="ignore"):
        try:
            entries = _entries(file)
            _check_sums(path)
            _check(entries)
            file.seek(0)
            return torch.export.load(file), {}
        except Exception as error:  # A damaged archive can trip any step of the loader.
            start = "" if type(error) is ValueError else "PyTorch cannot load it: "
            raise ValueError(f"Cannot convert {path}: {start}{first_line(error)}") from error


def _entries(file: BinaryIO) -> dict[str, Any]:
    try:
        return dict(_torch_export.archive_entries(file))
    except (RuntimeError, OSError, ValueError):
        raise ValueError("it is truncated, or not a .pt2 file.") from None


def _check_sums(path: Path) -> None:
    """PyTorch writes checksums but never reads them, so it would load a damaged weight."""
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # Writing them can be switched off.
                    with archive.open(entry) as data:
                        while data.read(1 << 22):
                            pass
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is damaged: {first_line(error)}") from None


def _check(entries: dict[str, Any]) -> None:
    if "data.pkl" in entries:
        raise ValueError("it comes from torch.save or TorchScript, not from torch.export.save.")
    if "models/model.json" not in entries or "archive_format" not in entries:
        raise ValueError("it holds no program in torch.export.save's present format.")
    for name, read in entries.items():
        if name.startswith("data/aotinductor/"):
            raise ValueError(f"it holds compiled code. {_OWN_LOAD}")
        if name.endswith(("_weights_config.json", "_constants_config.json")):
            for key, payload in json.loads(read())["config"].items():
                is_plain = payload["path_name"].startswith(("weight_", "tensor_"))
                if payload["use_pickle"] or not is_plain:
                    raise ValueError(f"{key!r} in it is pickled, and could run code. {_OWN_LOAD}")
        elif name.startswith("data/") and name.endswith(".pt") and (data := read()):
            try:  # PyTorch tries this too, but then falls back on a full unpickling.
                torch.load(io.BytesIO(data), weights_only=True)
            except Exception:
                raise ValueError(
                    f"{name!r} in it is damaged, or holds more than tensors. {_OWN_LOAD}"
                ) from None
