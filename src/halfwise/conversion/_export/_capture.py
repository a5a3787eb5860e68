"""Exporting a module for inference, with every size dynamic that can be."""

import contextlib
import inspect
import itertools
import re
import reprlib
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.nn.utils.rnn import PackedSequence

from halfwise._compat import torch_export
from halfwise._core import LIBRARIES, first_line
from halfwise.conversion._examples import Example
from halfwise.conversion._export import _budget, _calls
from halfwise.conversion._export._agreement import OtherSizes, check_agreement
from halfwise.conversion._export._calls import Arguments
from halfwise.conversion._export._original import (
    evaluating,
    exporting,
    first_outputs,
    outputs,
    quiet,
)
from halfwise.conversion._export._plain_caches import PlainCaches
from halfwise.conversion._export._programs import functional
from halfwise.conversion._export._sizes import grown, tensors_in, varies
from halfwise.conversion._export._state import as_buffers
from halfwise.runtime import zeros_at_padding

_PACKED = (
    "It takes no packed sequences. Give the layer the padded tensor, or convert the model's "
    "ONNX export, from torch.onnx.export(..., dynamo=False)."
)

_ALL, _NONE = "", "Every size is fixed"
_BATCH = "Only the batch, and sizes that differ among the examples, are dynamic"
_SLOW = (
    "export with more dynamic sizes was stopped after {:.0f} s. To choose the sizes, with no time "
    "limit, pass dynamic_shapes."
)

_UNKNOWN_TYPE = re.compile(r"(?:(?:Found|Unsupported input type) <class|unhashable type:) '(.+?)'")


class Captured(NamedTuple):
    program: ExportedProgram
    examples: list[Example]  # in the one form that the program takes
    caches: PlainCaches


def capture(
    module: nn.Module, examples: list[Example], dynamic_shapes: Any, notes: list[str]
) -> Captured:
    """Return a program that gives the module's results on the examples."""
    if not examples:
        raise ValueError(
            "A module needs at least one example, to export it: convert(model, [(x,)]). "
            "Only an ExportedProgram or an ONNX model can do without."
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError("torch.export cannot export TorchScript. Convert the module it came from.")
    if not isinstance(module, fx.GraphModule) and any(part.training for part in module.modules()):
        notes.append("The model was in training mode. It is converted as in eval mode.")
    with evaluating(module):
        caches = PlainCaches(module, calls := _alike(module, examples))
        calls = [_calls.tensors(caches.plain(call)) if caches else call for call in calls]
        with caches.applied(module):
            program = _exported(module, calls, dynamic_shapes, caches, notes)
    return Captured(program, [kwargs or args for args, kwargs in calls], caches)


def _exported(
    module: nn.Module,
    calls: list[Arguments],
    dynamic_shapes: Any,
    caches: PlainCaches,
    notes: list[str],
) -> ExportedProgram:
    named = {f"example {number}": call for number, call in enumerate(calls, 1)}
    wanted = {n: first_outputs(module, c, f"The model fails on {n}") for n, c in named.items()}
    fault: Exception | None = None
    seconds = None
    if dynamic_shapes is None:
        seconds = _budget.seconds_for(lambda: outputs(module, calls[0], "The model fails"))
    slow: set[str] = set()
    for call, shapes, dynamic in _attempts(module, calls, dynamic_shapes, caches):
        if dynamic in slow:
            continue
        try:
            with (
                quiet(),
                torch_export.whole_recurrent_layers(),
                zeros_at_padding(module),
                exporting(module, call[1]),
                _budget.within(None if shapes is None else seconds),
            ):
                program = torch.export.export(module, *call, dynamic_shapes=shapes)
                program = functional(as_buffers(program))
            sizes = OtherSizes(program, call)
            sizes.allow_decoding()
            with quiet():
                exported = program.module()
            for name, example in named.items():
                got = outputs(exported, example, f"The exported program refuses {name}")
                check_agreement(got, wanted[name], name, module)
            notes += sizes.check(module, exported)
        except _budget.OverBudget:
            slow.add(dynamic)
            continue
        except Exception as error:  # Tracing runs the user's code.
            fault = error if fault is None or dynamic == _ALL else fault
            continue
        if dynamic != _ALL:
            why = _SLOW.format(seconds) if slow else f"export failed otherwise. {_cause(fault)}"
            notes.append(f"{dynamic}: {why}")
        elif fault and any(0 in tensor.shape for tensor in tensors_in(call)):
            notes.append(
                f"An empty input must stay empty: export failed otherwise. {_cause(fault)}"
            )
        return program
    stopped = f" An {_SLOW.format(seconds)}" if slow else ""
    raise ValueError(f"torch.export cannot export the model. {_cause(fault)}{stopped}") from fault


def defaults(module: nn.Module, program: ExportedProgram) -> list[str]:
    """Return the arguments of `forward` that the examples left out."""
    signature, given = inspect.signature(module.forward), _calls.Signature(program)
    args, kwargs = given.names[: given.count], dict.fromkeys(given.names[given.count :])
    bound = signature.bind(*args, **kwargs).arguments
    optional = [p for p in signature.parameters.values() if p.default is not p.empty]
    return [f"{p.name}={reprlib.repr(p.default)}" for p in optional if p.name not in bound]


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
            "with torch.export.register_dataclass."
        )
    return "".join([*own[-1:], cause])


def _alike(module: nn.Module, examples: list[Example]) -> list[Arguments]:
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


def _names(module: nn.Module, call: Arguments) -> list[str]:
    """Return a name for each of a call's tensors, which starts with its argument's."""
    formals = itertools.chain(inspect.signature(module.forward).parameters, itertools.repeat(""))
    given = [*zip(formals, call[0], strict=False), *call[1].items()]
    names = (name for name, value in given for _ in tensors_in(value))
    return [f"{name} {place}" for place, name in enumerate(names)]


def _attempts(
    module: nn.Module, calls: list[Arguments], asked: Any, caches: PlainCaches
) -> Iterator[tuple[Arguments, Any, str]]:
    """Yield calls to export, with their dynamic shapes and a note, the most general first."""

    def ones(call: Arguments) -> int:
        return sum(size <= 1 for tensor in tensors_in(call) for size in tensor.shape)

    def runs(call: Arguments) -> bool:
        with contextlib.suppress(ValueError):
            return bool(outputs(module, call, ""))
        return False

    call = min(calls, key=ones)
    if asked is not None:
        yield call, asked, _ALL
        return
    forms = [*grown(call, calls, _names(module, call), runs), call]
    # Each attempt gets copies, since a failed export leaves its tensors marked as dynamic.
    for larger in map(_calls.tensors, forms):
        yield larger, _dynamic(larger, caches.fixed_dimensions(larger)), _ALL
    for larger in map(_calls.tensors, forms[-2:]):  # The batch is what grows first.
        fixed = {
            tensor: {dim for dim in range(1, tensor.ndim) if not varies(calls, place, dim)}
            for place, tensor in enumerate(tensors_in(larger))
        }
        yield larger, _dynamic(larger, fixed), _BATCH
    yield call, None, _NONE


def _dynamic(call: Arguments, fixed: dict[torch.Tensor, set[int]]) -> Any:
    shapes = torch.export.ShapesCollection()
    for tensor in tensors_in(call):
        dims = {dim for dim, size in enumerate(tensor.shape) if size > 1}
        shapes[tensor] = dict.fromkeys(sorted(dims - fixed.get(tensor, set())), Dim.AUTO)
    return shapes
