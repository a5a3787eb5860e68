"""Refusing a model on which ONNX's shape inference would take all the memory that there is.

Each `Gather` of a tensor by itself doubles its rank, and any node copies its input's shape. The
converter of opsets and the full checker infer shapes too, and none of them can be interrupted.
"""

import contextlib

import onnx

from halfwise.conversion._onnx import _blobs
from halfwise.conversion._onnx._runtime import Runtime, RuntimeFault

# The graph with every shape stated may take this much, and more for each byte that it had.
_BYTES, _BYTES_PER_BYTE = 16 << 20, 50
# Inference takes about this many bytes of memory for each that it writes.
_MEMORY_PER_BYTE = 24
# Starting a process takes longer than converting a model that can come to no more than this.
_HARMLESS_BYTES = 4 << 20


def check(model: onnx.ModelProto, data: bytes) -> None:
    """Try inference in another process, within a limit. `data` is the model, serialised."""
    ops = [node.op_type for graph in _blobs.graphs(model.graph) for node in graph.node]
    doublings = sum(op in ("Gather", "GatherND") for op in ops)
    if (len(ops) * len(data)) << doublings <= _HARMLESS_BYTES:
        return
    limit = _BYTES + _BYTES_PER_BYTE * len(data)
    with contextlib.closing(Runtime()) as runtime, contextlib.suppress(RuntimeFault):
        if runtime.inferred_size(data, _MEMORY_PER_BYTE * limit) <= limit:
            return
    raise ValueError(
        f"the shapes of its values cannot be inferred in {limit >> 20:,} MiB: their ranks or their "
        "names are too long."
    )
