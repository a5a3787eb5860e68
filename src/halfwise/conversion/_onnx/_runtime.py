"""Running a skeleton and its blobs in ONNX Runtime."""

import contextlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime  # noqa: F401 (The worker needs it, and a missing extra is best named now.)
import torch

from halfwise.conversion._onnx import _blobs, _ops


class RuntimeFault(Exception):
    """ONNX Runtime refused a model, or crashed on it."""


class Runtime:
    """Feeds the large weights as inputs, mapped from disk, so that a new session copies none."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._spilled: dict[object, tuple[Path, int]] = {}

    def run(self, model: onnx.ModelProto, blobs: list[_blobs.Blob], feeds: list[Any]) -> list[Any]:
        """Return the outputs for each feed, with no graph optimisation. `model` is used up."""
        graph, weights, kept = model.graph, [], []
        inputs = {value.name for value in graph.input}
        for tensor in graph.initializer:
            index, element = _blobs.index_of(tensor), ir.DataType(tensor.data_type)
            if index is None or element.bitwidth % 8:
                if index is not None:
                    _blobs.embed(tensor, blobs[index].read())
                kept.append(onnx.TensorProto.FromString(tensor.SerializeToString()))
                continue
            name, shape, blob = tensor.name, list(tensor.dims), blobs[index]
            path, offset = blob.place or self._spill(blob)
            kind = f"u{element.bitwidth // 8}"
            weights.append((name, str(path), offset, blob.length, int(element), shape, kind))
            if name not in inputs:
                graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
        graph.ClearField("initializer")
        graph.initializer.extend(kept)
        _seed(graph)
        return self._ask(model, weights, feeds)

    def load(self, model: onnx.ModelProto) -> None:
        """Load a whole model as a user would, at default options."""
        self._ask(model, [], None)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with contextlib.suppress(OSError):
                self._process.communicate()
        if self._folder:
            self._folder.cleanup()
        self._process, self._folder, self._spilled = None, None, {}

    def _spill(self, blob: _blobs.Blob) -> tuple[Path, int]:
        if (key := blob.origin or blob) not in self._spilled:
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="halfwise-")
            with (path := Path(self._folder.name, "weights")).open("ab") as file:
                file.write(bytes(-file.tell() % 64))
                self._spilled[key] = path, file.tell()
                file.writelines(blob.chunks(1))
        return self._spilled[key]

    def _ask(self, model: onnx.ModelProto, weights: list[Any], feeds: Any) -> list[Any]:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("_worker.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers  # noqa: PT018
        try:
            pickle.dump(
                (model.SerializeToString(), torch.get_num_threads(), weights, feeds), requests
            )
            requests.flush()
            answer = pickle.load(answers)  # It comes from our own worker, never from a file.
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
            self.close()
            raise RuntimeFault(f"it crashed, or ran out of memory (status {status}).") from None
        if isinstance(answer, str):
            noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |/onnxruntime_src/\S+ .*?\)( const)? "
            raise RuntimeFault(" ".join(re.sub(noise, "", answer).split())[:500])
        return answer


def _seed(main: onnx.GraphProto) -> None:
    """Make every session draw the same random numbers."""
    nodes = [node for graph in _blobs.graphs(main) for node in graph.node if not node.domain]
    random = [node for node in nodes if node.op_type in (*_ops.RANDOM, "Dropout")]
    for seed, node in enumerate(sorted(random, key=lambda node: node.name), 1):
        is_dropout = node.op_type == "Dropout"
        if all(a.name != "seed" for a in node.attribute) and (not is_dropout or node.input[2:]):
            value = seed if is_dropout else float(seed)
            node.attribute.append(onnx.helper.make_attribute("seed", value))
