"""Giving a program's flat outputs their names, and the nesting that the model returns."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind, TensorArgument

from halfwise._compat import torch_export
from halfwise._core import STATE, Outputs


class Labels:
    """A run's arrays are the new values of any state, and then the numbers that it returns."""

    def __init__(self, program: ExportedProgram, paths: Sequence[str]) -> None:
        specs, self._nesting = program.graph_signature.output_specs, program.call_spec.out_spec
        self._results = [spec.arg for spec in specs if spec.kind is OutputKind.USER_OUTPUT]
        self._names = [
            re.sub(r"^\['(\w+)'\]", r"\1", path) if path[1:2].strip("0123456789")
            else f"output{path}"
            for path, result in zip(paths, self._results, strict=True)
            if _is_number(result)
        ]  # fmt: skip

    def __call__(self, arrays: Sequence[Any]) -> Outputs:
        states = len(arrays) - len(self._names)
        return Outputs(
            [STATE] * states + self._names, arrays, lambda: self._nested(arrays[states:])
        )

    def _nested(self, arrays: Sequence[Any]) -> Any:
        given, flat = iter(arrays), []
        for result in self._results:
            value = next(given) if _is_number(result) else result.value
            if isinstance(result, TensorArgument):
                flat.append(torch.from_numpy(value.copy()))
            else:
                flat.append(value.item() if _is_number(result) else value)
        return torch_export.unflatten(flat, self._nesting)


def _is_number(result: Any) -> bool:
    return not isinstance(result, ConstantArgument) or isinstance(result.value, int | float)
