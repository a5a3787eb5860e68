"""The private or version-dependent parts of PyTorch's `.pt2` format."""

import copy
import dataclasses
import enum
import functools
import io
import types
import typing
from collections.abc import Callable
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.export import ExportedProgram

# A check is given a place in the schema and its value, and returns the value to use.
Check = Callable[[str, Any], Any]


def record(name: str, data: Any, check: Check = lambda place, value: value) -> Any:
    """Build one of the schema's records from JSON, checking the types as PyTorch does not.

    `check` sees each string as `Record.field`, each key as `Record.field key`, and then each
    whole record as `Record`.
    """
    from torch._export.serde import schema

    return _built(getattr(schema, name), data, name, check)


def _built(kind: Any, data: Any, place: str, check: Check) -> Any:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if data is None else _built(inner[0], data, place, check)
    if origin is list and type(data) is list:
        return [_built(inner[0], item, place, check) for item in data]
    if origin is dict and type(data) is dict:
        return {
            check(f"{place} key", key): _built(inner[1], item, place, check)
            for key, item in data.items()
        }
    if dataclasses.is_dataclass(kind) and type(data) is dict:
        return _record(kind, data, check)
    if kind is str and type(data) is str:
        return check(place, data)
    if kind is float and (type(data) in (int, float) or data in ("Infinity", "-Infinity", "NaN")):
        return float(data)
    if kind in (int, bool) and isinstance(data, int) and data.bit_length() <= 128:
        return data
    if isinstance(kind, enum.EnumType) and data in list(kind):
        return data
    raise ValueError(f"it is damaged: {place} holds the wrong kind of value.")


def _record(kind: Any, data: dict[str, Any], check: Check) -> Any:
    name, known = kind.__name__, _fields(kind)
    given = {k: _built(known[k], v, f"{name}.{k}", check) for k, v in data.items() if k in known}
    is_union = hasattr(kind, "create")
    try:
        result = kind.create(**given) if is_union else kind(**given)
    except (AssertionError, TypeError):
        raise ValueError(f"it is damaged, or from a newer PyTorch: see its {name}.") from None
    return check(name, result)


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def layout(meta: Any) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int, torch.device]:
    """Return the type, sizes, strides, offset and device in a weight's `TensorMeta` record."""
    from torch._export.serde import serialize

    return (
        serialize.deserialize_scalar_type(meta.dtype),
        serialize.deserialize_size(meta.sizes),
        serialize.deserialize_stride(meta.strides),
        serialize.deserialize_storage_offset(meta.storage_offset),
        serialize.deserialize_device(meta.device),
    )


def program_from(
    checked: Any, state: dict[str, Tensor], constants: dict[str, Tensor], sample: Any
) -> ExportedProgram:
    """Build a program from its record. This evaluates the record's text."""
    from torch._export.serde.serialize import ExportedProgramDeserializer

    return ExportedProgramDeserializer().deserialize(checked, state, constants, sample)


def dispatched_schema(library: str, op: str, overload: str) -> Any:
    """Return an op's schema, or None. TorchScript's built-ins, such as `save`, have none here."""
    try:
        name = f"{library}::{op}", "" if overload == "default" else overload
        return torch._C._dispatch_find_schema_or_throw(*name).schema()
    except RuntimeError:
        return None


def containers() -> dict[str, type]:
    """Return the types that are registered as containers of inputs, by pickle's names for them."""
    from torch.utils import _pytree

    return {f"{kind.__module__} {kind.__qualname__}": kind for kind in _pytree.SUPPORTED_NODES}


def is_registered(name: str) -> bool:
    """Tell whether a container's type is known, by the name that a file has for it."""
    from torch.utils import _pytree

    return name in _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


def stored_type(name: str) -> torch.dtype | None:
    """Return the type of the numbers in a storage class, such as `FloatStorage`."""
    return torch.storage._storage_type_to_dtype_map().get(name)


def savable(program: ExportedProgram, weight: Callable[[Any], Any], sample: Any) -> ExportedProgram:
    """Return a program with `weight` of each weight, another sample, and the same graph.

    Results such as `topk`'s, which no file can hold, become plain tuples.
    """
    from torch.utils import _pytree

    def plain(spec: Any) -> Any:
        if spec.is_leaf():
            return spec
        is_named = getattr(spec.type, "__module__", "") == "torch.return_types"
        kind, context = (tuple, None) if is_named else (spec.type, spec.context)
        return _pytree.TreeSpec(kind, context, [*map(plain, spec.children())])

    result = copy.copy(program)
    result._module_call_graph = [copy.copy(call) for call in program.module_call_graph]
    for call in result.module_call_graph:
        if call.signature is not None:
            spec = plain(call.signature.out_spec)
            call.signature = dataclasses.replace(call.signature, out_spec=spec)
    result._state_dict = {name: weight(value) for name, value in program.state_dict.items()}
    result._constants = {name: weight(value) for name, value in program.constants.items()}
    result._example_inputs = sample
    return result


def write(
    program: ExportedProgram,
    extras: dict[str, bytes],
    edited: Callable[[str, bytes], bytes],
    file: BinaryIO,
) -> None:
    """Write an archive of `extras` and a program, whose entries go through `edited`.

    PyTorch's writer aborts the process after its file has raised. So it writes to memory, and each
    entry is moved to `file` from here. It then also names the root folder `archive`.
    """
    from torch.export.pt2_archive import _package

    pending = io.BytesIO()

    def move() -> None:
        file.write(pending.getvalue())
        pending.seek(0)
        pending.truncate()

    class Writer(_package.PT2ArchiveWriter):
        def write_bytes(self, name: str, data: bytes) -> None:
            if data := edited(name, data):  # PyTorch copies bytes once more, but not a storage.
                storage: Any = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
                self.archive_file.write_record(name, storage, len(data))
            else:
                super().write_bytes(name, data)
            move()

    writer = Writer(pending)
    with writer:
        _package._package_exported_programs(writer, program)
        for name, data in extras.items():
            writer.write_bytes(name, data)
    move()
