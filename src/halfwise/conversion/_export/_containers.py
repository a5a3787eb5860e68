"""Classes that a `.pt2` file takes or returns, and that this process has not registered.

Importing what a file names would run code of its choice. Conversion needs only the tensors inside a
result, so a plain container stands in for the class until the file is written again.
"""

import contextlib
import json
from typing import Any

from halfwise._compat import torch_archive
from halfwise.conversion._export._entries import quoted


def stand_in(record: Any, notes: list[str]) -> str | None:
    """Replace the classes in a program's results. If there were any, return the old nesting."""
    calls = record.graph_module.module_call_graph
    for call in calls[1:]:  # The converted program does not keep these.
        call.signature = None
    if not calls or (signature := calls[0].signature) is None:
        return None
    if taken := _replace(json.loads(signature.in_spec)[1]):
        raise ValueError(
            f"it takes a {quoted(taken[0])}, which cannot be built here. In Python, import or "
            "register that class, and pass torch.export.load(path) to halfwise.convert."
        )
    original, spec = signature.out_spec, json.loads(signature.out_spec)
    if not (returned := _replace(spec[1])):
        return None
    signature.out_spec = json.dumps(spec)
    notes.append(
        f"It returns a {quoted(returned[0])}. Import or register that class before you load the "
        "saved file."
    )
    return original


def _is_a_recipe(spec: dict[str, Any]) -> bool:
    """Transformers' exporter rebuilds a cache by importing and calling what its record names."""

    def has_record(value: Any) -> bool:
        is_record = isinstance(value, dict) and "__enum__" not in value
        return is_record or (isinstance(value, list) and any(map(has_record, value)))

    with contextlib.suppress(TypeError, ValueError):
        return has_record(json.loads(spec["context"]))
    return False


def _replace(spec: dict[str, Any]) -> list[str]:
    """Put a dict or a tuple in the place of each unknown class, and return their names."""
    name, parts = spec["type"], spec["children_spec"]
    found = [inner for part in parts for inner in _replace(part)]
    if name is None or (torch_archive.is_registered(name) and not _is_a_recipe(spec)):
        return found
    context, spec["type"], spec["context"] = spec["context"], "builtins.tuple", "null"
    with contextlib.suppress(TypeError, ValueError):
        keys = json.loads(context)
        keys = keys[0] if keys and isinstance(keys, list) and isinstance(keys[0], list) else keys
        if len(set(keys)) == len(parts) and all(map(str.isidentifier, keys)):
            spec["type"], spec["context"] = "builtins.dict", json.dumps(list(keys))
    return [name, *found]
