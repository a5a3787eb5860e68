"""What a fused node computes on the way to its result, which may overflow though the result fits.

Each function here adds nodes that give those values, or a bound on them. Plain sums are left out,
as are the statistics that ONNX defines as float32.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from halfwise.conversion._onnx._walk import FLOAT


class Builder(Protocol):
    """Adds nodes after the fused one."""

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """An input is a value, or an array for a constant."""

    def reduce(self, op: str, value: ir.Value, axis: int) -> ir.Value: ...

    def peak(self, value: ir.Value) -> ir.Value:
        """Return the largest finite magnitude."""


Inner = Callable[[ir.Node, Builder], ir.Value]


def inner_of(node: ir.Node, opset: int) -> Inner | None:
    """Return what measures the inside of a node, if anything there can overflow."""
    attributes = node.attributes
    if node.domain:
        return None  # A runtime's own op stays in float32.
    match node.op_type:
        case "Gemm":
            return _unscaled if 0 < abs(attributes.get_float("alpha", 1.0)) < 1 else None
        case "LayerNormalization" | "RMSNormalization" | "GroupNormalization":
            has_stash = node.op_type != "GroupNormalization" or opset >= 21
            return None if has_stash and attributes.get_int("stash_type", 1) == FLOAT else _squares
        case "BatchNormalization":
            return _squares if attributes.get_int("training_mode", 0) else None
    return _INNER.get(node.op_type)


def _number(value: float) -> Any:
    return np.array(value, np.float32)


def _longest(add: Builder, value: Any) -> ir.Value:
    """Return the greatest length of a row. No dot product exceeds that of its two lengths."""
    return add.peak(add.reduce("ReduceL2", value, -1))


def _scores(node: ir.Node, add: Builder) -> ir.Value:
    attributes, (query, key, *others) = node.attributes, node.inputs
    queries, keys = (
        _rows(add, value, attributes.get_int(name, 0))
        for value, name in ((query, "q_num_heads"), (key, "kv_num_heads"))
    )
    longest = _longest(add, keys)
    if node.op_type == "Attention" and any(others[2:3]):
        longest = add("Max", longest, _longest(add, others[2]))
    scores = add("Mul", _longest(add, queries), longest)
    if scale := attributes.get_float("scale", 0.0):
        return add("Mul", scores, _number(scale))
    width = add("Gather", add("Shape", queries), np.array(-1, np.int64))
    return add("Div", scores, add("Sqrt", add("Cast", width, to=int(FLOAT))))


def _rows(add: Builder, value: Any, heads: int) -> ir.Value:
    """Return queries or keys with a row for each head. At rank 3 the heads are side by side."""
    if not heads:
        return value
    shape = add("Shape", value)
    is_flat = add("Equal", add("Size", shape), np.array(3, np.int64))
    count = add("Where", is_flat, np.array([heads], np.int64), np.array([1], np.int64))
    width = add("Div", add("Gather", shape, np.array([-1], np.int64)), count)
    return add("Reshape", value, add("Concat", np.array([-1], np.int64), width, axis=0))


def _gates(node: ir.Node, add: Builder) -> ir.Value:
    steps, weight, recurrent = (_longest(add, value) for value in node.inputs[:3])
    states = _longest(add, next(value for value in node.outputs if value.name))
    return add("Add", add("Mul", steps, weight), add("Mul", states, recurrent))


def _unscaled(node: ir.Node, add: Builder) -> ir.Value:
    return add("Div", node.outputs[0], _number(node.attributes.get_float("alpha", 1.0)))


def _total(node: ir.Node, add: Builder) -> ir.Value:
    return add("Mul", node.outputs[0], _number(len(node.inputs)))


def _squares(node: ir.Node, add: Builder) -> ir.Value:
    count = node.attributes.get_int("size", 1)  # A local response norm sums this many.
    return add("Mul", add("Mul", node.inputs[0], node.inputs[0]), _number(count))


def _norms(node: ir.Node, add: Builder) -> ir.Value:
    op = "ReduceL1" if node.attributes.get_int("p", 2) == 1 else "ReduceSumSquare"
    return add.reduce(op, node.inputs[0], node.attributes.get_int("axis", -1))  # type: ignore[arg-type]


def _before_the_root(node: ir.Node, add: Builder) -> ir.Value:
    return add("Pow", node.outputs[0], _number(node.attributes.get_int("p", 2)))


def _before_the_log(node: ir.Node, add: Builder) -> ir.Value:
    return add("Exp", add("Min", node.outputs[0], _number(80)))  # exp(80) fits in float32.


_INNER: dict[str, Inner] = {
    **dict.fromkeys(["Attention", "LinearAttention"], _scores),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _gates),
    **dict.fromkeys(["ReduceL2", "LpPool", "GlobalLpPool"], _before_the_root),
    **dict.fromkeys(["ReduceLogSum", "ReduceLogSumExp", "Softplus"], _before_the_log),
    "LpNormalization": _norms,
    **dict.fromkeys(["LRN", "InstanceNormalization"], _squares),
    "Mean": _total,
}
