"""Exporting a module for inference, with every size dynamic that can be."""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from halfwise import _torch_export
from halfwise._errors import first_line
from halfwise.conversion._distance import distance
from halfwise.conversion._examples import Example
from halfwise.conversion._export import _calls
from halfwise.conversion._export._calls import Call
from halfwise.conversion._export._programs import functional, leaves, repeatable
from halfwise.runtime._modules import detached

# The exported graph runs the module's own kernels, so only the order of sums may differ.
_MOST_DRIFT = 1e-3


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
    return "" if error is None else first_line(error)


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


def _results(module: nn.Module, calls: list[Call], failure: str) -> list[Any]:
    """Run the module on copies of its buffers and of the inputs, which it may change."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    results = []
    for number, call in enumerate(calls, 1):
        try:
            with repeatable():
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
        return sum(size <= 1 for tensor in _tensors(call) for size in tensor.shape)

    call = min(calls, key=ones)
    if asked is not None:
        yield call, asked
        return
    for grown in [*_grown(module, call, calls), call]:
        shapes = torch.export.ShapesCollection()
        for tensor in _tensors(grown):
            shapes[tensor] = {dim: Dim.AUTO for dim, size in enumerate(tensor.shape) if size > 1}
        yield grown, shapes
    yield call, None


def _tensors(call: Call) -> list[Tensor]:
    return [leaf for leaf in _torch_export.flatten(call)[0] if isinstance(leaf, Tensor)]


def _grown(module: nn.Module, call: Call, calls: list[Call]) -> list[Call]:
    """Export fixes any size of 1. Return the call with a batch of 2, if the module takes one."""
    guesses: list[
        Callable[[int, int], bool]
    ] = [  # of a tensor's place in the call, and a dimension
        lambda place, dim: dim == 0,
        lambda place, dim: dim == 1,  # time first
        lambda place, dim: dim == min(place, 1),  # batch first, then recurrent states
    ]
    flat, spec = _torch_export.flatten(call)
    others = [_tensors(other) for other in calls]
    for is_batch in guesses:
        doubled = {}
        for place, tensor in enumerate(_tensors(call)):
            peers = [t[place] for t in others if len(t) > place and t[place].ndim == tensor.ndim]
            times = [
                1 + (size == 1 and (is_batch(place, dim) or any(p.shape[dim] > 1 for p in peers)))
                for dim, size in enumerate(tensor.shape)
            ]
            if 2 in times:
                doubled[id(tensor)] = tensor.repeat(times)
        grown = _torch_export.unflatten([doubled.get(id(leaf), leaf) for leaf in flat], spec)
        with contextlib.suppress(ValueError):
            if doubled and _results(module, [grown], ""):
                return [grown]
    return []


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
