"""Writing a `.pt2` file."""

import warnings
from pathlib import Path

import torch
from torch.export import ExportedProgram

from halfwise import _torch_export
from halfwise._files import refuse_overwrite, replacing


def save(
    program: ExportedProgram, extras: dict[str, bytes], originals: list[Path], path: Path
) -> None:
    refuse_overwrite(path, originals)
    if path.suffix.lower() == ".onnx":
        raise ValueError(f"{path}: this is a PyTorch program, so name the file .pt2.")
    with replacing(path, "model") as file, warnings.catch_warnings(action="ignore"):
        torch.export.save(_torch_export.savable(program), file)
