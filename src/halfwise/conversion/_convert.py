"""`convert`: from a model to a plan, to a checked result."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfwise._compat import require
from halfwise._compat.torch_precision import true_float32
from halfwise._core import Progress, as_metric, checked_number, suggest
from halfwise.conversion import _example_files, _examples
from halfwise.conversion._plan import Options
from halfwise.conversion._result import Conversion
from halfwise.conversion._settle import settle
from halfwise.conversion._source import Source
from halfwise.policy import PolicyLike, as_policy

_ONNX_PACKAGES = ("onnx", "onnx_ir", "onnxruntime")
_RUNTIMES = ("onnxruntime", "tensorrt", "any")


def convert(
    model: Any,
    examples: Sequence[Sequence[Any] | Mapping[str, Any]] | str | os.PathLike[str] = (),
    *,
    policy: PolicyLike = "float16",
    tolerance: float = 1e-2,
    metric: str | Callable[[Any, Any], Any] = "l2",
    runtime: str = "onnxruntime",
    half_weights: bool = True,
    half_io: bool = False,
    half_cache: bool = True,
    headroom: float = 8.0,
    dynamic_shapes: Any = None,
    time_limit: float | None = None,
    progress: bool = True,
) -> Conversion:
    """Turn a float32 model into one with explicit casts and half weights, for inference.

    Args:
        model: an `nn.Module`, an `ExportedProgram`, an `onnx.ModelProto`, or the path of a `.pt2`
            or `.onnx` file. It is left untouched.
        examples: a list, each item a tuple of arguments or a dict by input name; or the path of an
            `.npz` or `.safetensors` file. A module needs at least one. Without any, a program's
            stored sample is used. What no example measures computes in float32.
        policy: its `dtype`, `ops` and `modules` apply.
        tolerance: the most error, by the metric, that the model may have on any example.
        metric: `"l2"` (the worst output's relative error), `"kl"` (mean KL divergence, for logits),
            `"cosine"` (mean cosine distance), or a function of the result and the float32 result.
        runtime: for ONNX, whose half kernels may be used: `"onnxruntime"` (its CUDA provider),
            `"tensorrt"`, or `"any"` for all that the standard allows.
        half_weights: `False` keeps every weight in float32, and casts it as the model runs.
        half_io: `True` makes the float32 inputs and outputs half. The examples stay float32.
        half_cache: `False` keeps a decoder's cache of keys and values in float32 between calls.
        headroom: how many times larger than on the examples a value may get without overflow.
        dynamic_shapes: for a module, passed to `torch.export.export`. By default every size that
            can vary does.
        time_limit: the seconds that the model may take on one example. By default it grows with
            the model's size.
        progress: show the steps of a run that takes over 3 seconds, on standard error.

    Returns:
        A `Conversion`: the model, its error and a report.

    Raises:
        PrecisionError: the tolerance cannot be met.
        ValueError: a file, an example or an option is wrong, or the examples validate nothing.
    """
    tolerance = checked_number("tolerance", tolerance, "above 0", lambda value: value > 0)
    flags = {"half_weights": half_weights, "half_io": half_io, "half_cache": half_cache}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")
    headroom = checked_number("headroom", headroom, "1 or more", lambda x: 1 <= x < math.inf)
    if time_limit is not None:
        time_limit = checked_number("time_limit", time_limit, "above 0", lambda value: value > 0)
    options = Options(
        as_policy(policy),
        headroom,
        half_weights,
        half_io,
        time_limit,
        as_metric(metric),
        _checked_runtime(runtime),
        half_cache,
    )
    with (
        Progress(progress) as show,
        true_float32(),
        contextlib.closing(_open(model, examples, options, dynamic_shapes)) as source,
    ):
        settled = settle(source, options, tolerance, show)
        show("building the converted model")
        return Conversion(source, options, settled, source.build(settled.plan), tolerance)


def _checked_runtime(runtime: Any) -> str:
    choices = "'onnxruntime', 'tensorrt' or 'any'"
    if not isinstance(runtime, str):
        raise TypeError(f"runtime must be {choices}, not {runtime!r}.")
    if runtime.lower() not in _RUNTIMES:
        # Its usual short name is spelt more like the other runtime's.
        hint = suggest("onnxruntime" if runtime.lower() == "ort" else runtime, _RUNTIMES)
        raise ValueError(f"Unknown runtime {runtime!r}.{hint} Give {choices}.")
    return runtime.lower()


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
    if options.runtime == "tensorrt" and not is_onnx:
        raise ValueError("The runtime 'tensorrt' is for ONNX. Export the model, and convert that.")
    is_file = isinstance(examples, str | os.PathLike)
    listed = (
        _example_files.read_example_file(Path(examples)) if is_file else _examples.listed(examples)
    )
    if not is_onnx:
        require("converting a module")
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
