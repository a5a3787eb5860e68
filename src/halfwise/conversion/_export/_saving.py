"""Writing a `.pt2` file that holds the model, and nothing of its examples or of this machine."""

import functools
import io
import json
import shutil
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from halfwise._compat import torch_archive, torch_export
from halfwise._core import refuse_overwrite, replacing
from halfwise.conversion._export._archive import PROGRAM, SAMPLE, Opened
from halfwise.conversion._export._describe import identity
from halfwise.conversion._export._fields import KEPT_METADATA


def save(program: ExportedProgram, old: Opened | None, originals: list[Path], path: Path) -> None:
    refuse_overwrite(path, originals)
    if path.suffix.lower() == ".onnx":
        raise ValueError(f"{path}: this is a PyTorch program, so name the file .pt2.")
    copies: dict[Any, Tensor] = {}

    def alone(weight: Any) -> Any:
        """PyTorch would save the whole storage behind a view."""
        if not isinstance(weight, Tensor) or weight.untyped_storage().nbytes() <= weight.nbytes:
            return weight
        if (key := identity(weight)) not in copies:
            copies[key] = weight.detach().clone()
        is_parameter = isinstance(weight, nn.Parameter)
        return nn.Parameter(copies[key], weight.requires_grad) if is_parameter else copies[key]

    # Without a sample PyTorch drops the program's guards. Users also compile from it, and the
    # compiler fixes its strides, so these are whole tensors and not one zero expanded.
    blanks = torch_export.map_only(Tensor, torch.zeros_like, program.example_inputs)
    extras, results = (old.extras, old.results) if old else ({}, None)
    edited = functools.partial(_edited, results)
    with replacing(path, "model") as file, warnings.catch_warnings(action="ignore"):
        torch_archive.write(torch_archive.savable(program, alone, blanks), extras, edited, file)


def _edited(results: str | None, name: str, data: bytes) -> bytes:
    if name == PROGRAM:
        record = json.loads(data, object_hook=_without_sources)
        if results:
            record["graph_module"]["module_call_graph"][0]["signature"]["out_spec"] = results
        return json.dumps(record).encode()
    return _compressed(data) if name == SAMPLE and data else data


def _without_sources(record: dict[str, Any]) -> dict[str, Any]:
    if isinstance(record.get("target"), str):  # Only a node has one.
        record["metadata"] = {k: v for k, v in record["metadata"].items() if k in KEPT_METADATA}
    return record


def _compressed(data: bytes) -> bytes:
    """Deflate what `torch.save` wrote. PyTorch reads that, though it never writes it."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for entry in old.infolist():
            copy = zipfile.ZipInfo(entry.filename)
            copy.compress_type, copy.file_size = zipfile.ZIP_DEFLATED, entry.file_size
            del entry.CRC  # Writing checksums may be switched off.
            with old.open(entry) as source, new.open(copy, "w") as target:
                shutil.copyfileobj(source, target)
    return result.getvalue()
