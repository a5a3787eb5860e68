"""The ONNX front end."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from halfwise._errors import first_line, type_name, warn
from halfwise.conversion import _examples
from halfwise.conversion._examples import Example, Input
from halfwise.conversion._graph import Graph
from halfwise.conversion._onnx import _serde, _write
from halfwise.conversion._onnx._blobs import Blob
from halfwise.conversion._onnx._describe import HALVES, describe
from halfwise.conversion._onnx._edit import OnnxEditor, TwinEditor
from halfwise.conversion._onnx._probe import UNSEEN, add_probes
from halfwise.conversion._onnx._read import read
from halfwise.conversion._onnx._runtime import Runtime, RuntimeFault
from halfwise.conversion._onnx._tidy import tidied
from halfwise.conversion._plan import Options, Plan
from halfwise.conversion._ranges import Ranges
from halfwise.conversion._rewrite import rewrite
from halfwise.conversion._source import MARK, Built

# To load a float16 model, the CPU provider makes a float32 copy of its weights.
_MOST_LOADED_BYTES = 256 << 20
_CHECKER_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """The garbage collector walks the whole graph again and again as it grows, to free nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class OnnxSource:
    @_uncollected()
    def __init__(
        self, model: onnx.ModelProto | Path, examples: list[Example], options: Options
    ) -> None:
        self.notes: list[str] = []
        self.graph, self.example_count = Graph(), len(examples)
        self._options, self._dtype, self._runtime = options, options.policy.dtype, Runtime()
        try:
            self._original = read(model)
            skeleton, self._blobs = self._original.skeleton, self._original.blobs
            self.converted_to = {p.key: p.value for p in skeleton.metadata_props}.get(MARK)
            self._tidy = skeleton
            if self._dtype in HALVES and not self.converted_to:
                self._tidy, types = tidied(skeleton, HALVES[self._dtype], self.notes)
                self.graph = describe(
                    _serde.from_proto(self._tidy), types, self._blobs, self._dtype
                )
        except (OSError, MemoryError):
            raise
        except Exception as error:  # A damaged model can trip any step of the libraries.
            name = model if isinstance(model, Path) else "the model"
            is_ours = type(error) is ValueError
            cause = f"{'' if is_ours else 'it is not valid ONNX: '}{first_line(_root(error))}"
            raise ValueError(f"Cannot convert {name}: {cause}") from error
        inputs = [] if self.converted_to else enumerate(examples, 1)
        self._feeds = [_feed(self._tidy.graph, e, f"Example {n}") for n, e in inputs]

    def measure(self) -> tuple[list[Any], Ranges]:
        values = {v.key: v for v in self.graph.values if v.kind == "float32" and v.castable}
        model = _serde.from_proto(self._tidy)
        count = len(model.graph.outputs)
        measured, shaped = add_probes(model, {k for k, v in values.items() if v.contents is None})
        try:
            runs = self._runtime.run(_serde.to_proto(model), self._blobs, self._feeds)
        except RuntimeFault as fault:
            raise ValueError(
                f"ONNX Runtime cannot run the float32 model on the examples: {fault}"
            ) from None
        peaks = np.max([run[count] for run in runs], axis=0).tolist()
        largest = max(runs, key=lambda run: sum(np.prod(shape) for shape in run[count + 1 :]))
        for name, shape in zip(shaped, largest[count + 1 :], strict=True):
            values[name].shape = tuple(shape.tolist())
        pairs = zip(measured, peaks, strict=True)
        ranges = {values[name]: max(peak, 0.0) for name, peak in pairs if name and peak != UNSEEN}
        return [run[:count] for run in runs], ranges

    def run(self, plan: Plan, quick: bool) -> list[Any]:
        model = _serde.from_proto(self._tidy)
        rewrite(self.graph, plan, editor := TwinEditor(model, self._blobs, self._dtype, False))
        try:
            return self._runtime.run(_serde.to_proto(model), editor.blobs, self._feeds)
        except RuntimeFault as fault:
            if not plan.half and not plan.storage:
                raise ValueError(f"ONNX Runtime no longer runs the model: {fault}") from None
            return []  # The original ran, so rounding has changed a shape or an index.

    @_uncollected()
    def build(self, plan: Plan) -> Built:
        skeleton = onnx.ModelProto.FromString(self._original.skeleton.SerializeToString())
        blobs, casts = self._blobs, 0
        if plan.half or plan.storage:
            model = _serde.from_proto(self._tidy)
            editor = OnnxEditor(model, blobs, self._dtype, self._options.half_weights)
            rewrite(self.graph, plan, editor)
            editor.finish()
            skeleton, blobs, casts = _serde.to_proto(model), editor.blobs, editor.casts
            self._check(skeleton, blobs)
        else:
            self.notes[:] = [note for note in self.notes if "unchanged" in note]
        if self._dtype in HALVES and not self.converted_to:
            skeleton.metadata_props.add(key=MARK, value=type_name(self._dtype))
        return Built(
            functools.partial(_write.whole, skeleton, blobs),
            functools.partial(_write.save, skeleton, blobs, self._original.files),
            self._original.size,
            _write.size(skeleton, blobs),
            casts,
            [str(_input(value)) for value in skeleton.graph.input],
        )

    def close(self) -> None:
        self._runtime.close()

    def _check(self, skeleton: onnx.ModelProto, blobs: list[Blob]) -> None:
        if fault := _checker_fault(skeleton):
            if not (inherited := _checker_fault(self._tidy)):
                raise RuntimeError(f"halfwise made an invalid model. Please report it: {fault}")
            self.notes.append(f"Like the original, it fails ONNX's full checker: {inherited}")
        if self._dtype == torch.bfloat16:
            self.notes.append("ONNX Runtime's CPU provider cannot run most bfloat16 nodes.")
        elif self._feeds and _write.size(skeleton, blobs) <= _MOST_LOADED_BYTES:
            try:
                self._runtime.load(_write.whole(skeleton, blobs))
            except RuntimeFault as fault:
                self.notes.append(f"ONNX Runtime's CPU provider cannot load the result: {fault}")
                warn(self.notes[-1])


def _checker_fault(model: onnx.ModelProto) -> str | None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except _CHECKER_ERRORS as error:
        return first_line(error)
    return None


def _root(error: BaseException) -> BaseException:
    """onnx-ir wraps a fault once for each level that it passes."""
    return _root(error.__cause__) if error.__cause__ else error


def _input(value: onnx.ValueInfoProto) -> Input:
    if not value.type.HasField("tensor_type"):
        return Input(value.name, str(value.type.WhichOneof("value")).removesuffix("_type"), None)
    tensor = value.type.tensor_type
    shape = [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or None
        for size in tensor.shape.dim
    ]
    dtype = ir.DataType(tensor.elem_type).numpy().name if tensor.elem_type else "unknown"
    return Input(value.name, dtype, shape if tensor.HasField("shape") else None)


def _feed(graph: onnx.GraphProto, example: Example, place: str) -> dict[str, Any]:
    defaults = {tensor.name for tensor in graph.initializer}
    given = example if isinstance(example, dict) else ()
    inputs = [v for v in graph.input if v.name not in defaults or v.name in given]
    feed = {}
    values = _examples.by_name(example, [value.name for value in inputs], place)
    for wanted, value in zip(inputs, values, strict=True):
        if wanted.type.HasField("tensor_type"):
            described = _input(wanted)
            if isinstance(value, torch.Tensor):
                _examples.check(value, described, place)
            elif not isinstance(value, np.ndarray | np.generic):  # Python's numbers have no width.
                kind = np.asarray(value).dtype
                is_alike = kind.kind == np.dtype(described.dtype).kind or kind.kind in "iU"
                value = np.asarray(value, described.dtype if is_alike else None)
            value = _array(value)
            _examples.check(value, described, place)
        elif value is not None and not wanted.type.HasField("map_type"):
            value = [*map(_array, value)] if isinstance(value, list | tuple) else _array(value)
        feed[wanted.name] = value
    return feed


def _array(value: Any) -> Any:
    array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array
