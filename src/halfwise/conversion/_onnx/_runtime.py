"""Running a model in ONNX Runtime, with its large tensors (blobs) mapped from disk."""

import contextlib
import os
import pickle
import re
import selectors
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime  # noqa: F401 (The worker needs it, and a missing extra is best named now.)
import torch

from halfwise._core import flattened, naming_full_disk
from halfwise.conversion._memory_limit import OUT_OF_MEMORY, bytes_allowed
from halfwise.conversion._onnx import _blobs, _ops
from halfwise.conversion._time_limit import TookTooLong, seconds_allowed

# `poll` takes its milliseconds in 32 bits.
_LONGEST_WAIT = 2e6


class RuntimeFault(Exception):
    """ONNX Runtime refused a model, or crashed on it."""


class Runtime:
    """Feeds the large weights as inputs, mapped from disk, so that a new session copies none.

    Use it in one thread: on Linux the worker ends with the thread that started it.
    """

    def __init__(self, time_limit: float | None = None) -> None:
        self._time_limit = time_limit
        self._process: subprocess.Popen[bytes] | None = None
        # The file has no name, so nothing is left of it however the processes end.
        self._spill_file: IO[bytes] | None = None
        self._spilled: dict[object, int] = {}

    def run(self, model: onnx.ModelProto, blobs: list[_blobs.Blob], feeds: list[Any]) -> list[Any]:
        """Return the outputs for each feed, with no graph optimisation. `model` is used up."""
        graph, weights, kept, size = model.graph, [], [], 0
        inputs = {value.name for value in graph.input}
        for tensor in graph.initializer:
            index, element = _blobs.index_of(tensor), ir.DataType(tensor.data_type)
            if index is None or element.bitwidth % 8:
                if index is not None:
                    _blobs.embed(tensor, blobs[index].read())
                kept.append(onnx.TensorProto.FromString(tensor.SerializeToString()))
                continue
            name, shape, blob = tensor.name, list(tensor.dims), blobs[index]
            place = (str(blob.place[0]), blob.place[1]) if blob.place else self._spill(blob)
            kind = f"u{element.bitwidth // 8}"
            weights.append((name, *place, blob.length, int(element), shape, kind))
            size += blob.length
            if name not in inputs:
                graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
        graph.ClearField("initializer")
        graph.initializer.extend(kept)
        _seed(graph)
        return self._session(model, weights, size, feeds)

    def load(self, model: onnx.ModelProto) -> None:
        """Load a whole model as a user would, at default options."""
        self._session(model, [], 0, None)

    def inferred_size(self, model: bytes, memory: int) -> int:
        """Return the size of a serialised model after ONNX's shape inference."""
        request = "inferred_size", model, min(memory, bytes_allowed(len(model), 1))
        return self._ask(request, seconds_allowed(self._time_limit, False, len(model)))

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with contextlib.suppress(OSError):
                self._process.communicate()
        if self._spill_file:
            with contextlib.suppress(OSError):  # On a full disk it fails to write what is buffered.
                self._spill_file.close()
        self._process, self._spill_file, self._spilled = None, None, {}

    def _opened_spill_file(self) -> IO[bytes]:
        if self._spill_file is None:
            with _naming_temporary_folder():
                self._spill_file = tempfile.TemporaryFile(prefix="halfwise-")  # noqa: SIM115
        return self._spill_file

    def _spill(self, blob: _blobs.Blob) -> tuple[int, int]:
        """Return the descriptor of the file that the blob is now in, and its offset."""
        file = self._opened_spill_file()
        if (key := blob.origin or blob) not in self._spilled:
            with _naming_temporary_folder():
                file.write(bytes(-file.tell() % 64))
                offset = file.tell()
                file.writelines(blob.chunks(1))
                file.flush()
            self._spilled[key] = offset
        return file.fileno(), self._spilled[key]

    def _session(
        self, model: onnx.ModelProto, weights: list[Any], size: int, feeds: list[Any] | None
    ) -> list[Any]:
        """Load a model whose mapped weights take `size` bytes, and run each feed."""
        data, threads = model.SerializeToString(), torch.get_num_threads()
        size += len(data)
        sizes = [size + _bytes_in(feed) for feed in feeds or ()]
        memory, has_loop = (
            bytes_allowed(max(sizes, default=size), threads),
            _has_loop(model.graph),
        )
        try:
            request = "load", data, threads, feeds is not None, weights, memory
            self._ask(request, seconds_allowed(self._time_limit, False, size))  # No loop runs yet.
            outputs = [
                self._ask(("run", feed), seconds_allowed(self._time_limit, has_loop, total))
                for feed, total in zip(feeds or (), sizes, strict=True)
            ]
        except RuntimeFault as fault:
            if OUT_OF_MEMORY.search(str(fault)):
                self.close()
                raise RuntimeFault(
                    f"it ran out of memory. One run of this model may take {memory / 1e9:.1f} GB."
                ) from None
            if self._process:
                self._ask(("drop",))
            raise
        self._ask(("drop",))
        return outputs

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("_worker.py")), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._opened_spill_file().fileno()],
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                "OPENBLAS_NUM_THREADS": "1",  # NumPy would reserve memory for each core, unused.
            },
        )
        self._answer(None)

    def _ask(self, request: tuple[Any, ...], seconds: float | None = None) -> Any:
        if self._process is None:
            self._start()
        assert self._process and self._process.stdin  # noqa: PT018
        with contextlib.suppress(BrokenPipeError):  # There is then no answer either.
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
        return self._answer(seconds)

    def _answer(self, seconds: float | None) -> Any:
        assert self._process and self._process.stdout  # noqa: PT018
        with selectors.PollSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            if seconds is not None and not selector.select(min(seconds, _LONGEST_WAIT)):
                self.close()
                raise TookTooLong(seconds)
        try:
            answer = pickle.load(self._process.stdout)  # Only our worker writes this pickle.
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            self.close()
            raise RuntimeFault(f"it crashed, or ran out of memory (status {status}).") from None
        if isinstance(answer, str):
            noise = r"\[ONNXRuntimeError\] : \d+ : \w+ : |/onnxruntime_src/\S+ .*?\)( const)? "
            raise RuntimeFault(" ".join(re.sub(noise, "", answer).split())[:500])
        return answer


def _naming_temporary_folder() -> contextlib.AbstractContextManager[None]:
    folder = tempfile.gettempdir()
    return naming_full_disk(f"put the weights in the temporary folder, {folder} (TMPDIR)")


def _bytes_in(value: Any) -> int:
    return sum(item.nbytes for item in flattened(value) if isinstance(item, np.ndarray))


def _has_loop(main: onnx.GraphProto) -> bool:
    """Any op with a subgraph may repeat it, such as `Scan` or `BeamSearch`, except for `If`."""
    nodes = (node for graph in _blobs.graphs(main) for node in graph.node if node.op_type != "If")
    return any(_blobs.bodies(attribute) for node in nodes for attribute in node.attribute)


def _seed(main: onnx.GraphProto) -> None:
    """Make every session draw the same random numbers."""
    nodes = [node for graph in _blobs.graphs(main) for node in graph.node if not node.domain]
    random = [node for node in nodes if node.op_type in (*_ops.RANDOM, "Dropout")]
    for seed, node in enumerate(sorted(random, key=lambda node: node.name), 1):
        is_dropout = node.op_type == "Dropout"
        if all(a.name != "seed" for a in node.attribute) and (not is_dropout or node.input[2:]):
            value = seed if is_dropout else float(seed)
            node.attribute.append(onnx.helper.make_attribute("seed", value))
