"""The ONNX front end."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from halfwise._core import MOST_DRIFT, Outputs, distance, first_line, type_name, warn
from halfwise.conversion._examples import Example, Feed
from halfwise.conversion._graph import Graph
from halfwise.conversion._onnx import _feeds, _ops, _serde, _write
from halfwise.conversion._onnx._blobs import Blob, graphs
from halfwise.conversion._onnx._describe import HALVES, describe
from halfwise.conversion._onnx._edit import OnnxEditor, TwinEditor
from halfwise.conversion._onnx._kernels import KERNELS, Kernels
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
    """Pause the garbage collector, which would walk the growing graph often and free nothing."""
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
        self.graph, self._runtime = Graph(), Runtime(options.time_limit)
        self._options, self._dtype = options, options.policy.dtype
        self._kernels = KERNELS[options.runtime]
        try:
            self._original = read(model)
            skeleton, self._blobs = self._original.skeleton, self._original.blobs
            self.converted_to = {p.key: p.value for p in skeleton.metadata_props}.get(MARK)
            self._tidy = skeleton
            if self._dtype in HALVES and not self.converted_to:
                self._tidy, types = tidied(skeleton, HALVES[self._dtype], self._kernels, self.notes)
                self.graph = describe(
                    _serde.from_proto(self._tidy), types, self._blobs, self._dtype, self._kernels
                )
        except (OSError, MemoryError):
            raise
        except Exception as error:  # A damaged model can trip any step of the libraries.
            name = model if isinstance(model, Path) else "the model"
            is_ours = type(error) is ValueError
            cause = f"{'' if is_ours else 'it is not valid ONNX: '}{first_line(_root(error))}"
            raise ValueError(f"Cannot convert {name}: {cause}") from error
        graph = self._tidy.graph
        self.inputs = [_feeds.described(value) for value in graph.input]
        self.examples = {
            f"example {n}": {} if self.converted_to else _feeds.feed(graph, e, f"Example {n}")
            for n, e in enumerate(examples, 1)
        }

    def stored_sample(self) -> dict[str, Feed]:
        return {}

    def reference(self, examples: dict[str, Feed]) -> list[Any]:
        model = onnx.ModelProto.FromString(self._tidy.SerializeToString())
        return self._untouched(examples, self._run_float32(model, examples))

    def measure(self, examples: dict[str, Feed]) -> tuple[list[Any], Ranges]:
        values = {v.key: v for v in self.graph.values if v.kind == "float32" and v.castable}
        values |= {node.inner.key: node.inner for node in self.graph.nodes if node.inner}
        model = _serde.from_proto(self._tidy)
        count = len(model.graph.outputs)
        measured, shaped = add_probes(model, {k for k, v in values.items() if v.contents is None})
        runs = self._run_float32(_serde.to_proto(model), examples)
        peaks = np.max([run[count] for run in runs], axis=0).tolist()
        largest = max(runs, key=lambda run: sum(np.prod(shape) for shape in run[count + 1 :]))
        for name, shape in zip(shaped, largest[count + 1 :], strict=True):
            values[name].shape = tuple(shape.tolist())
        pairs = zip(measured, peaks, strict=True)
        ranges = {values[key]: peak for key, peak in pairs if key and peak != UNSEEN}
        return self._untouched(examples, [run[:count] for run in runs]), ranges

    def run(self, plan: Plan, examples: dict[str, Feed], quick: bool) -> list[Any]:
        model = _serde.from_proto(self._tidy)
        rewrite(self.graph, plan, editor := TwinEditor(model, self._blobs, self._dtype, False))
        try:
            return self._run(_serde.to_proto(model), editor.blobs, examples)
        except RuntimeFault as fault:
            if not plan.half and not plan.stored:
                raise ValueError(f"ONNX Runtime no longer runs the model: {fault}") from None
            return []  # The original ran, so rounding has changed a shape or an index.

    def labelled(self, outputs: Any) -> Outputs:
        names = [value.name for value in self._original.skeleton.graph.output]
        return Outputs(names, outputs, functools.partial(_feeds.as_returned, names, outputs))

    @_uncollected()
    def build(self, plan: Plan) -> Built:
        skeleton = onnx.ModelProto.FromString(self._original.skeleton.SerializeToString())
        blobs, casts = self._blobs, 0
        if plan.half or plan.stored:
            model = _serde.from_proto(self._tidy)
            editor = OnnxEditor(model, blobs, self._dtype, self._options.half_weights)
            rewrite(self.graph, plan, editor)
            editor.finish()
            skeleton, blobs, casts = _serde.to_proto(model), editor.blobs, editor.casts
            self._settle_opset(skeleton)
            self._check(skeleton, blobs)
        else:
            self.notes[:] = [note for note in self.notes if "unchanged" in note]
        if self._dtype in HALVES and not self.converted_to:
            skeleton.metadata_props.add(key=MARK, value=type_name(self._dtype))
        kernels = self._kernels if self.graph.nodes else None
        if kernels:
            self.notes += _refusals(kernels, self._tidy)
        return Built(
            functools.partial(_write.whole, skeleton, blobs),
            functools.partial(_write.save, skeleton, blobs, self._original.files),
            self._original.size,
            _write.size(skeleton, blobs),
            casts,
            [str(_feeds.described(value)) for value in skeleton.graph.input],
            runtime=kernels.name if kernels else None,
        )

    def close(self) -> None:
        self._runtime.close()

    def _run(
        self, model: onnx.ModelProto, blobs: list[Blob], examples: dict[str, Feed]
    ) -> list[Any]:
        model = _feeds.widen(model)
        feeds = [_feeds.renamed(feed, model) for feed in examples.values()]
        return self._runtime.run(model, blobs, feeds)

    def _run_float32(self, model: onnx.ModelProto, examples: dict[str, Feed]) -> list[Any]:
        try:
            return self._run(model, self._blobs, examples)
        except RuntimeFault as fault:
            message = f"ONNX Runtime cannot run the float32 model on the examples: {fault}"
            if names := [repr(i.name) for i in self.inputs if i.dtype == "bfloat16"]:
                message += (
                    f" Its CPU provider has no arithmetic for bfloat16, the type of the input "
                    f"{', '.join(names)}. Convert a float32 export."
                )
            raise ValueError(message) from None

    def _untouched(self, examples: dict[str, Feed], tidy: list[Any]) -> list[Any]:
        """Return the original's own outputs, if tidying rewrote its nodes, and else `tidy`."""
        skeleton = self._original.skeleton
        if not skeleton.functions and _opset(skeleton) == _opset(self._tidy):
            return tidy
        # Rewritten nodes draw other random numbers.
        is_random = any(node.label in _ops.RANDOM for node in self.graph.nodes)
        if is_random or _write.size(skeleton, self._blobs) > _MOST_LOADED_BYTES:
            return tidy
        try:
            results = self._run(_write.whole(skeleton, self._blobs), [], examples)
        except RuntimeFault:  # The runtime has dropped the oldest opsets.
            return tidy
        if distance(tidy, results) > MOST_DRIFT:
            raise ValueError(
                "Raising the model's opset, or inlining its functions, changes its results. "
                "Export it again, with opset 22 or later."
            )
        return results

    def _settle_opset(self, skeleton: onnx.ModelProto) -> None:
        """Give up opset 22 if it costs the runtime a kernel and no node came to need it."""
        before = _opset(self._original.skeleton)
        if not 0 < before < _opset(skeleton):
            return
        kernels, lost = self._kernels, []
        if kernels and _opset(skeleton) == 22:
            lost = [op for op in _op_types(skeleton) if op in kernels.lost_in_22]
        (entry,) = (opset for opset in skeleton.opset_import if not opset.domain)
        if lost:
            entry.version = 21  # 22 only added bfloat16 to its ops.
            entry.version += bool(_checker_fault(skeleton))
        if before < entry.version:
            self.notes.append(
                f"The opset was raised from {before} to {entry.version}, "
                "for the sake of half types."
            )
        if kernels and lost and entry.version == 22:
            self.notes.append(
                f"Conv takes bfloat16 only from that opset, where {kernels.name} leaves "
                f"{', '.join(lost)} to the CPU in any type. To keep all on the GPU, use float16, "
                "or give Conv the rule 'wide'."
            )

    def _check(self, skeleton: onnx.ModelProto, blobs: list[Blob]) -> None:
        if fault := _checker_fault(skeleton):
            if not (inherited := _checker_fault(self._tidy)):
                raise RuntimeError(f"halfwise made an invalid model. Please report it: {fault}")
            self.notes.append(f"Like the original, it fails ONNX's full checker: {inherited}")
        if self._dtype == torch.bfloat16:
            self.notes.append("ONNX Runtime's CPU provider cannot run most bfloat16 nodes.")
        elif self.examples and _write.size(skeleton, blobs) <= _MOST_LOADED_BYTES:
            try:
                self._runtime.load(_write.whole(skeleton, blobs))
            except RuntimeFault as fault:
                self.notes.append(f"ONNX Runtime's CPU provider cannot load the result: {fault}")
                warn(self.notes[-1])


def _opset(model: onnx.ModelProto) -> int:
    return next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)


def _op_types(model: onnx.ModelProto) -> list[str]:
    nodes = (node for graph in graphs(model.graph) for node in graph.node)
    return sorted({f"{node.domain}::{node.op_type}".removeprefix("::") for node in nodes})


def _refusals(kernels: Kernels, model: onnx.ModelProto) -> Iterator[str]:
    """Say why the runtime may not load a model, whatever its types."""
    if refused := [op for op in _op_types(model) if kernels.refuses(op)]:
        yield (
            f"{kernels.name} has no {', '.join(refused)} of any type. Like the original, this "
            "model needs a plugin for each."
        )
    if _opset(model) > kernels.newest_opset:
        yield (
            f"{kernels.name} supports opsets up to {kernels.newest_opset}. Like the original, this "
            f"model has {_opset(model)}."
        )


def _checker_fault(model: onnx.ModelProto) -> str | None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except _CHECKER_ERRORS as error:
        return first_line(error)
    return None


def _root(error: BaseException) -> BaseException:
    """onnx-ir wraps a fault once for each level that it passes."""
    return _root(error.__cause__) if error.__cause__ else error
