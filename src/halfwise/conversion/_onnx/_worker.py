"""Runs models in ONNX Runtime, in a process of its own. It is a script, and imports no halfwise.

Some models crash the runtime, and it is slow to give memory back.
"""

import mmap
import os
import pickle
import signal
import sys
from typing import Any

import numpy as np
import onnxruntime as ort


def _session(model: bytes, threads: int, as_written: bool) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the graph's own order, and keeping nothing: each weight is rounded just in time.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _run(model: bytes, threads: int, weights: list[Any], feeds: list[Any] | None) -> list[Any]:
    session = _session(model, threads, as_written=feeds is not None)
    files, given = {}, {}
    for name, path, offset, length, element, shape, kind in weights:
        if path not in files:
            with open(path, "rb") as file:
                files[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        array = np.frombuffer(files[path], np.uint8, length, offset).view(kind).reshape(shape)
        given[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)
    return [session.run(None, given | feed) for feed in feeds or ()]


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides.
    ort.set_default_logger_severity(4)
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            request = pickle.load(sys.stdin.buffer)
            try:
                answer: Any = _run(*request)
            except Exception as error:
                answer = str(error)
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    main()
