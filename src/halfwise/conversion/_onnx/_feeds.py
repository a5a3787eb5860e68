"""Matching examples to an ONNX model's inputs."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from halfwise._core import map_tensors
from halfwise.conversion import _examples
from halfwise.conversion._examples import Example, Feed, Input

_FLOAT, _BFLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16


def described(value: onnx.ValueInfoProto) -> Input:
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


def feed(graph: onnx.GraphProto, example: Example, place: str) -> Feed:
    """Return an example as arrays by name, or raise. bfloat16 is given as float32: see `widen`."""
    defaults = {tensor.name for tensor in graph.initializer}
    given = example if isinstance(example, dict) else ()
    inputs = [v for v in graph.input if v.name not in defaults or v.name in given]
    result = {}
    values = _examples.by_name(example, [value.name for value in inputs], place)
    for wanted, value in zip(inputs, values, strict=True):
        if wanted.type.HasField("tensor_type"):
            value = _tensor(value, described(wanted), place)
        elif value is not None and not wanted.type.HasField("map_type"):
            value = [*map(_array, value)] if isinstance(value, list | tuple) else _array(value)
        result[wanted.name] = value
    return result


def widen(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make a model take and return float32 for bfloat16, which NumPy cannot pass to the runtime."""
    graph = model.graph
    defaults = {tensor.name for tensor in graph.initializer}
    for value in graph.input:
        if value.type.tensor_type.elem_type == _BFLOAT16 and value.name not in defaults:
            cast = onnx.helper.make_node("Cast", [_wide(value.name)], [value.name], to=_BFLOAT16)
            graph.node.insert(0, cast)
            value.name, value.type.tensor_type.elem_type = _wide(value.name), _FLOAT
    for number, value in enumerate(graph.output):
        if value.type.tensor_type.elem_type == _BFLOAT16:
            name = _wide(f"output {number}")
            graph.node.append(onnx.helper.make_node("Cast", [value.name], [name], to=_FLOAT))
            value.name, value.type.tensor_type.elem_type = name, _FLOAT
    return model


def renamed(feed: Feed, widened: onnx.ModelProto) -> Feed:
    """Return a feed for a model that `widen` has changed."""
    names = {value.name for value in widened.graph.input}
    return {name if name in names else _wide(name): value for name, value in feed.items()}


def as_returned(names: list[str], outputs: list[Any]) -> Any:
    """Return a model's only output, or all by name. They are tensors, as a module's would be."""

    def tensor(array: Any) -> Any:
        if array.dtype.kind not in "biufc":
            return array.copy()
        return torch.from_numpy(array.astype(np.float32 if array.dtype == "f2" else array.dtype))

    results = map_tensors(tensor, outputs, np.ndarray)
    return results[0] if len(results) == 1 else dict(zip(names, results, strict=True))


def _wide(name: str) -> str:
    return f"{name} (as float32)"


def _tensor(value: Any, wanted: Input, place: str) -> Any:
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        kind = np.asarray(value).dtype  # Python's numbers have no width.
        is_alike = kind.kind == np.dtype(wanted.dtype).kind or kind.kind in "iU"
        value = np.asarray(value, wanted.dtype if is_alike else None)
    if not isinstance(value, torch.Tensor):
        value = _array(value)
    if wanted.dtype == "bfloat16":  # An `.npz` file has no such type, so float32 will do too.
        if str(value.dtype).endswith("bfloat16"):
            value = value.float() if isinstance(value, torch.Tensor) else value.astype(np.float32)
        if str(value.dtype).endswith("float32"):
            wanted = wanted._replace(dtype="float32")
    _examples.check(value, wanted, place)
    if np.dtype(wanted.dtype).isbuiltin == 2:
        raise ValueError(
            f"ONNX Runtime cannot be given the {wanted.dtype} input {wanted.name!r} for "
            "validation. Make it float32, with a Cast inside the model."
        )
    return _array(value)


def _array(value: Any) -> Any:
    array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array
