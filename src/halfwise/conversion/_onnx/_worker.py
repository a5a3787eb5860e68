"""Runs models in ONNX Runtime, in a process of its own. It is a script, and imports no halfwise.

Some models crash the runtime or never end, and it is slow to give memory back.

It answers once when it has started, and then once to each request. A request is the name of one of
`_Worker`'s methods, and its arguments. An answer that is text is an error.
"""

import ctypes
import mmap
import os
import pickle
import resource
import signal
import sys
import threading
import time
from typing import Any

import numpy as np
import onnxruntime as ort

_PR_SET_PDEATHSIG = 1
_INHERITED_LIMITS = resource.getrlimit(resource.RLIMIT_DATA)


def _end_with(parent: int) -> None:
    """See to it that this process ends when its parent does, even in the middle of a run."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform == "linux":  # A thread would have to wait until a model had loaded.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    else:
        threading.Thread(target=watch, daemon=True).start()


def _limit_memory(size: int) -> None:
    """Make any allocation past `size` bytes in all fail. Mapped weights do not count."""
    if sys.platform == "linux":
        soft, hard = _INHERITED_LIMITS
        size = size if soft == resource.RLIM_INFINITY else min(size, soft)
        resource.setrlimit(resource.RLIMIT_DATA, (size, hard))


def _session(model: bytes, threads: int, as_written: bool) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the graph's own order, and keeping nothing: each weight is rounded just in time.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class _Worker:
    def __init__(self) -> None:
        self._session: Any = None
        self._weights: dict[str, Any] = {}

    def load(
        self, model: bytes, threads: int, as_written: bool, weights: list[Any], memory: int
    ) -> None:
        _limit_memory(memory)
        self._session, files = _session(model, threads, as_written), {}
        for name, source, offset, length, element, shape, kind in weights:
            if source not in files:  # It is a path, or the descriptor of a file that has none.
                with open(source, "rb", closefd=isinstance(source, str)) as file:
                    files[source] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            array = np.frombuffer(files[source], np.uint8, length, offset).view(kind).reshape(shape)
            self._weights[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)

    def run(self, feed: dict[str, Any]) -> list[Any]:
        return self._session.run(None, self._weights | feed)

    def drop(self) -> None:
        self._session, self._weights = None, {}

    def inferred_size(self, model: bytes, memory: int) -> int:
        import onnx  # Nothing else needs it, and it is slow to import.

        _limit_memory(memory)
        try:
            return onnx.shape_inference.infer_shapes(model).ByteSize()
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return len(model)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides.
    _end_with(int(sys.argv[1]))
    ort.set_default_logger_severity(4)
    worker = _Worker()
    answer: Any = None
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while True:
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
            answer = None
            name, *arguments = pickle.load(sys.stdin.buffer)  # It raises if the parent is gone.
            try:
                answer = getattr(worker, name)(*arguments)
            except Exception as error:
                answer = "bad_alloc" if isinstance(error, MemoryError) else str(error)


if __name__ == "__main__":
    main()
