"""Opening a `.pt2` file so that none of it runs as code.

PyTorch never opens the file. It is given the checked record and tensors that were read here, so
there is no second parser to disagree with, and no entry is used that was not checked.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from halfwise._compat import torch_archive, torch_export
from halfwise._core import first_line, printable
from halfwise.conversion._export import _containers, _fields, _original, _pickles, _stored
from halfwise.conversion._export._entries import Allowance, Entries, quoted
from halfwise.conversion._export._stored import OWN_LOAD
from halfwise.conversion._source import MARK

PROGRAM, SAMPLE = "models/model.json", "data/sample_inputs/model.pt"


class Opened(NamedTuple):
    """A program, and what else of its file is written back with it."""

    program: ExportedProgram
    extras: dict[str, bytes]
    results: str | None  # how its results nest, if that takes a class which the program lacks
    notes: list[str]


def load(path: Path) -> Opened:
    """Open a file. A fault in it is a `ValueError`."""
    with path.open("rb") as file, _original.quiet():
        try:
            entries = Entries(file, Allowance(os.fstat(file.fileno()).st_size))
            _check_kind(entries)
            extras = {name: entries.read(name) for name in entries if name.startswith("extra/")}
            record = _fields.program_record(entries.json(PROGRAM), entries.allowance)
            notes: list[str] = []
            results = _containers.stand_in(record, notes)
            return Opened(_program(entries, record), extras, results, notes)
        except Exception as error:  # A damaged archive can trip any step of PyTorch's builder.
            start = "" if type(error) is ValueError else "PyTorch cannot load it: "
            reason = printable(first_line(error))
            raise ValueError(f"Cannot convert {path}: {start}{reason}") from error


def _check_kind(entries: Entries) -> None:
    if "data.pkl" in entries:
        raise ValueError("it comes from torch.save or TorchScript, not from torch.export.save.")
    if any(name.startswith(("data/aotinductor/", "data/executorch/")) for name in entries):
        raise ValueError(f"it holds compiled code. {OWN_LOAD}")
    if PROGRAM not in entries or "archive_format" not in entries:
        raise ValueError("it holds no program in torch.export.save's present format.")
    if "archive_version" not in entries or entries.read("archive_version") != b"0":
        raise ValueError("it is damaged, or in the format of a newer PyTorch.")
    for name in entries:
        if name.startswith("models/") and name != PROGRAM:
            raise ValueError(
                f"it holds a second program, {quoted(name)}, which would be lost. "
                "Save each program in a file of its own."
            )


def _program(entries: Entries, record: Any) -> ExportedProgram:
    nodes = record.graph_module.graph.nodes
    # A converted program's sample is zeros, which take little room in the file.
    is_converted = any(MARK in node.metadata.get("custom", "") for node in nodes)
    sample = _pickles.load(entries, SAMPLE, are_blanks=is_converted)
    if sample is not None:
        _check_sample(sample)
    state, constants = _weights(entries, "weights"), _weights(entries, "constants")
    program = torch_archive.program_from(record, state, constants, sample)
    _fields.check_weight_names([*state, *constants], program.graph_module)
    _check_inputs(program)
    program.module()  # PyTorch finds some faults only here, such as two arguments with one name.
    return program


def _weights(entries: Entries, kind: str) -> dict[str, Tensor]:
    if (pickled := f"data/{kind}/model.pt") not in entries:
        return _stored.listed(entries, f"data/{kind}", f"data/{kind}/model_{kind}_config.json")
    weights = _pickles.load(entries, pickled) or {}  # This is how PyTorch 2.8 saved them.
    if not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in weights.items()):
        raise ValueError(f"it is damaged: its {kind} are not all named tensors.")
    return dict(weights)


def _check_sample(sample: Any) -> None:
    """PyTorch writes its guards with the sample's keys."""
    if type(sample) is not tuple or [type(part) for part in sample] != [tuple, dict]:
        raise ValueError("it is damaged: its sample input is not arguments and keywords.")
    _fields.check_input_keys(sample, sample[1])


def _check_inputs(program: ExportedProgram) -> None:
    """Check that the graph, the weights and the sample all describe the same inputs."""
    stored, given = {**program.state_dict, **program.constants}, []
    nodes = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
        wanted = node.meta["val"]
        if spec.kind is InputKind.USER_INPUT:
            given.append(isinstance(wanted, Tensor))
        elif spec.target is not None:
            found = stored[spec.target]
            if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
                raise ValueError(f"its weight {quoted(spec.target)} does not fit its graph.")
    leaves = torch_export.flatten(program.example_inputs)[0]
    fits = program.example_inputs is None or given == [isinstance(v, Tensor) for v in leaves]
    if not fits or len(given) != program.call_spec.in_spec.num_leaves:
        raise ValueError("it is damaged: its parts differ on what its inputs are.")
