"""Exporting a module for inference, with every size dynamic that can be."""

import contextlib
import inspect
import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from halfwise import _torch_export
from halfwise._errors import LIBRARIES, first_line
from halfwise.conversion._distance import distance
from halfwise.conversion._examples import Example
from halfwise.conversion._export import _calls
from halfwise.conversion._export._calls import Call
from halfwise.conversion._export._programs import functional, leaves, repeatable
from halfwise.conversion._export._sizes import grown, tensors_in
from halfwise.runtime._attach import detached

# The exported graph runs the module's own kernels, so only the order of sums may differ.
_MOST_DRIFT = 1e-3
_PACKED = (
    "It takes no packed sequences. Give the layer the padded tensor, or convert the model's "
    "ONNX export, from torch.onnx.export(..., dynamo=False)."
)

_UNKNOWN_TYPE = re.compile(r"(?:(?:Found|Unsupported input type) <class|unhashable type:) '(.+?)'")


def capture(
    module: nn.Module, examples: list[Example], dynamic_shapes: Any, notes: list[str]
) -> tuple[ExportedProgram, list[Example]]:
    """Return a program that gives the module's results on the examples, and those in one form."""
    if not examples:
        raise ValueError(
            "A module needs at least one example, to export it: convert(model, [(x,)]). "
            "Only an ExportedProgram or an ONNX model can do without."
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError("torch.export cannot export TorchScript. Convert the module it came from.")
    with detached(module), _evaluating(module, notes):
        calls = _alike(module, examples)
        wanted = _results(module, calls, "The model fails on example")
        fault: Exception | None = None
        for call, shapes in _attempts(module, calls, dynamic_shapes):
            try:
                with _quiet(), _torch_export.whole_recurrent_layers():
                    program = functional(torch.export.export(module, *call, dynamic_shapes=shapes))
                _compare(program, calls, wanted)
            except Exception as error:  # Tracing runs the user's code.
                fault = error if fault is None or shapes is not None else fault
                continue
            if shapes is None:
                notes.append(f"Every size is fixed: export failed otherwise. {_cause(fault)}")
            return program, [kwargs or args for args, kwargs in calls]
    raise ValueError(f"torch.export cannot export the model. {_cause(fault)}") from fault


def _cause(error: Exception | None) -> str:
    if error is None:
        return ""
    frames = list(traceback.walk_tb(error.__traceback__))
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    own = [
        f"At {file}:{line}: "
        for file, line in places
        if not file.startswith((*LIBRARIES, "<", contextlib.__file__))
    ]
    values = (value for frame, _ in frames for value in frame.f_locals.values())
    is_packed = any(type(value) is PackedSequence for value in values)
    cause = _PACKED if is_packed else first_line(error)
    if unknown := _UNKNOWN_TYPE.search(cause):
        cause = (
            f"It takes or returns a {unknown[1]}, which export does not know. Register a dataclass "
            "with torch.export.register_dataclass; leave a cache out, as with use_cache=False."
        )
    return "".join([*own[-1:], cause])


@contextlib.contextmanager
def _evaluating(model: nn.Module, notes: list[str]) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    if training and not isinstance(model, fx.GraphModule):
        notes.append("The model was in training mode. It is converted as in eval mode.")
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _alike(module: nn.Module, examples: list[Example]) -> list[Call]:
    """Return the examples as calls: all by position, or else all by name."""
    signature, calls = inspect.signature(module.forward), []
    is_named = any(isinstance(example, dict) for example in examples)
    for number, example in enumerate(map(_calls.tensors, examples), 1):
        args, kwargs = ((), example) if isinstance(example, dict) else (example, {})
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise ValueError(f"Example {number} does not fit forward({names}): {error}.") from None
        named = dict(zip(signature.parameters, args, strict=False)) | kwargs
        order = [*(name for name in signature.parameters if name in named), *sorted(named)]
        calls.append(((), {name: named[name] for name in order}) if is_named else (args, {}))
    return calls


class _NoFastPath(TorchFunctionMode):
    """Under any mode, transformer layers take the path that is exported.

    Their inference-only path gives other numbers at padded places.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def _results(module: nn.Module, calls: list[Call], failure: str) -> list[Any]:
    """Run the module on copies of its buffers and of the inputs, which it may change."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    results = []
    for number, call in enumerate(calls, 1):
        try:
            with repeatable(), _NoFastPath():
                results.append(
                    leaves(torch.func.functional_call(module, buffers, *_calls.tensors(call)))
                )
        except Exception as error:
            raise ValueError(f"{failure} {number}: {first_line(error)}") from error
    return results


def _compare(program: ExportedProgram, calls: list[Call], wanted: list[Any]) -> None:
    with _quiet():
        got = _results(program.module(), calls, "The exported program refuses example")
    for number, drift in enumerate(map(distance, got, wanted), 1):
        if drift > _MOST_DRIFT:
            raise ValueError(f"The exported program differs from the model on example {number}.")


def _attempts(module: nn.Module, calls: list[Call], asked: Any) -> Iterator[tuple[Call, Any]]:
    """Yield calls to export, each with its dynamic shapes, the most general first."""

    def ones(call: Call) -> int:
        return sum(size <= 1 for tensor in tensors_in(call) for size in tensor.shape)

    def runs(call: Call) -> bool:
        with contextlib.suppress(ValueError):
            return bool(_results(module, [call], ""))
        return False

    call = min(calls, key=ones)
    if asked is not None:
        yield call, asked
        return
    for larger in [*grown(call, calls, runs), call]:
        shapes = torch.export.ShapesCollection()
        for tensor in tensors_in(larger):
            shapes[tensor] = {dim: Dim.AUTO for dim, size in enumerate(tensor.shape) if size > 1}
        yield larger, shapes
    yield call, None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Export warns about its own workings, and prints a partial graph when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
