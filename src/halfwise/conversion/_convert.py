"""`convert`: from a model to a plan, to a checked result."""

import contextlib
import functools
import itertools
import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfwise._errors import PrecisionError, type_name, warn
from halfwise.conversion import _example_files, _examples
from halfwise.conversion._distance import distance, has_nan
from halfwise.conversion._graph import Graph
from halfwise.conversion._plan import Options, Plan, Planner
from halfwise.conversion._progress import Progress
from halfwise.conversion._promote import Search, Trial
from halfwise.conversion._ranges import Ranges
from halfwise.conversion._result import Conversion
from halfwise.conversion._source import Source
from halfwise.conversion._tolerance import checked_number
from halfwise.conversion._traits import work
from halfwise.policy._policy import PolicyLike, as_policy

_ONNX_PACKAGES = ("onnx", "onnx_ir", "onnxruntime")


def convert(
    model: Any,
    examples: Sequence[Sequence[Any] | Mapping[str, Any]] | str | os.PathLike[str] = (),
    *,
    policy: PolicyLike = "float16",
    tolerance: float = 1e-2,
    half_weights: bool = True,
    half_io: bool = False,
    headroom: float = 8.0,
    dynamic_shapes: Any = None,
    progress: bool = True,
) -> Conversion:
    """Turn a float32 model into one with explicit casts and half weights, for inference.

    Args:
        model: an `nn.Module`, an `ExportedProgram`, an `onnx.ModelProto`, or the path of a `.pt2`
            or `.onnx` file. It is left untouched.
        examples: a list, each item a tuple of arguments or a dict by input name; or the path of an
            `.npz` or `.safetensors` file. A module needs at least one. Without any, the rules alone
            decide, and nothing is validated.
        policy: its `dtype`, `ops` and `modules` apply.
        tolerance: the most relative L2 error that any output may have on any example.
        half_weights: `False` keeps every weight in float32, and casts it as the model runs.
        half_io: `True` makes the float32 inputs and outputs half. The examples stay float32.
        headroom: how many times larger than on the examples a value may get without overflow.
        dynamic_shapes: for a module, passed to `torch.export.export`. By default every size that
            can vary does.
        progress: show the steps of a run that takes over 3 seconds, on standard error.

    Returns:
        A `Conversion`: the model, its error and a report.

    Raises:
        PrecisionError: the tolerance cannot be met.
        ValueError: a file, an example or an option is wrong.
    """
    tolerance = checked_number("tolerance", tolerance, "above 0", lambda value: value > 0)
    for name, flag in {"half_weights": half_weights, "half_io": half_io}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")
    headroom = checked_number("headroom", headroom, "1 or more", lambda x: 1 <= x < math.inf)
    options = Options(as_policy(policy), headroom, half_weights, half_io)
    with (
        Progress(progress) as show,
        contextlib.closing(_open(model, examples, options, dynamic_shapes)) as source,
    ):
        plan, error = _settle(source, options, tolerance, show)
        show("building the converted model")
        return Conversion(source, options, plan, source.build(plan), error, tolerance)


def _open(model: Any, examples: Any, options: Options, dynamic_shapes: Any) -> Source:
    if isinstance(model, str | os.PathLike):
        model = Path(model)
        is_onnx = _examples.checked_file(model, "model", (".onnx", ".pt2")) == ".onnx"
    elif "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        is_onnx = True
    elif isinstance(model, nn.Module | torch.export.ExportedProgram):
        is_onnx = False
    else:
        raise TypeError(
            "The model must be an nn.Module, an ExportedProgram, an onnx.ModelProto, or the path "
            f"of a .pt2 or .onnx file, not {type(model).__name__}."
        )
    if dynamic_shapes is not None and not isinstance(model, nn.Module):
        raise ValueError("dynamic_shapes is for a module: an exported model's sizes are settled.")
    is_file = isinstance(examples, str | os.PathLike)
    listed = _example_files.read(Path(examples)) if is_file else _examples.listed(examples)
    if not is_onnx:
        from halfwise.conversion._export import ExportSource

        return ExportSource(model, listed, options, dynamic_shapes)
    try:
        from halfwise.conversion._onnx import OnnxSource
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _ONNX_PACKAGES:
            raise
        raise ModuleNotFoundError(
            f"Converting ONNX needs {error.name}. Run: pip install 'halfwise[onnx]'",
            name=error.name,
        ) from None
    return OnnxSource(model, listed, options)


def _settle(
    source: Source, options: Options, tolerance: float, show: Progress
) -> tuple[Plan, float | None]:
    """Return the plan, and its error on the examples."""
    dtype = type_name(options.policy.dtype)
    if source.converted_to not in (None, dtype) and dtype != "float32":
        raise PrecisionError(
            f"This model was already converted, to {source.converted_to}. "
            f"For {dtype}, convert the float32 original."
        )
    if source.converted_to or dtype == "float32":
        why = "The model was already converted" if source.converted_to else "The type is float32"
        source.notes.append(f"{why}, so it is unchanged.")
        return Plan(), 0.0 if source.example_count else None
    if not source.example_count:
        show("planning")
        return Planner(source.graph, options, None).plan(), None

    show("measuring ranges")
    wanted, ranges = source.measure()
    if has_nan(wanted):
        warn("The float32 model gives NaN on the examples. Those places cannot be validated.")
    source.notes += _never_run(source.graph, ranges)
    planner, runs = Planner(source.graph, options, ranges), itertools.count(1)

    def measure(plan: Plan, quick: bool) -> float:
        show(f"looking for what to promote: run {next(runs)}")
        return distance(source.run(plan, quick), wanted)

    def validated(plan: Plan) -> Trial:
        show("validating")
        return Trial(plan, distance(source.run(plan, quick=False), wanted))

    trial = first = validated(planner.plan())
    for quick in True, False:  # Again only if the real kernels do worse than a quick run.
        if trial.error > tolerance:
            search = Search(
                planner, first, functools.partial(measure, quick=quick), _budget(source)
            )
            trial = search.run(tolerance)
            trial = validated(trial.plan) if quick else trial
    return trial


def _never_run(graph: Graph, ranges: Ranges) -> list[str]:
    """Return a note on the nodes that no example reached, if there are any."""
    names = [
        node.name
        for node in graph.nodes
        if node.is_real and any(v.tied and v.castable and v not in ranges for v in node.outputs)
    ]
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    note = (
        f"No example runs the branch or loop with {', '.join(names[:3])}{more}, so it is converted "
        "by the rules alone and not validated. Add an example that does."
    )
    return [note] if names else []


def _budget(source: Source) -> int:
    """Return how many runs take about a minute. It is estimated, so that results repeat."""
    graph = source.graph
    elements = sum(value.size for value in graph.values if value.kind == "float32")
    each = 4e-11 * sum(map(work, graph.nodes)) + 3e-9 * elements
    seconds = 0.02 + 3e-4 * len(graph.nodes) + each * source.example_count
    return min(max(round(60 / seconds), 32), 400)
