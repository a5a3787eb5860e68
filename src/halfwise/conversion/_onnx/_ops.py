"""What single ONNX ops need beyond their schema."""

import ast
import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from halfwise.conversion._graph import Role
from halfwise.policy import OpRule

_F, _A = Role.FACTOR, Role.ADDEND
# By input position. Any other input that may be half is tied to the node's type.
ROLES: dict[str, dict[int, Role]] = {
    **{op: {0: _F, 1: _F, 2: _A} for op in ("MatMul", "Gemm", "Conv", "ConvTranspose")},
    **{op: {0: Role.SHAPE} for op in ("Shape", "Size", "EyeLike")},
    **{op: {0: Role.SHAPE} for op in ("RandomNormalLike", "RandomUniformLike")},
    "Einsum": dict.fromkeys(range(64), _F),
    "Attention": {3: Role.MASK},
    "Dropout": {1: Role.FIXED},
    "LinearAttention": {3: Role.FIXED},  # Its state is a running sum.
    "OneHot": {0: Role.FIXED, 1: Role.FIXED},
    "Resize": {1: Role.FIXED},
    "Upsample": {1: Role.FIXED},
}
RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
}
# Other domains' ops that choose inside themselves, and may return only floats.
CHOOSERS = (
    *("TreeEnsemble", "Binarizer", "LabelEncoder", "LinearClassifier", "SVMClassifier"),
    *("MoE", "QMoE", "DynamicQuantize"),
)
# The attribute that gives an op's output type.
TYPE_ATTRIBUTES = {"Cast": "to", "EyeLike": "dtype", "SequenceEmpty": "dtype"}


class Inside(NamedTuple):
    """The key of what a fused node computes on the way."""

    node: str


def fixed_outputs(node: ir.Node) -> Sequence[ir.Value]:
    """Return the outputs that have a type of their own: statistics, or a state that was given."""
    has_state = node.op_type == "LinearAttention" and any(node.inputs[3:4])
    return node.outputs[1:] if has_state or node.op_type == "LayerNormalization" else ()


def literals(node: ir.Node) -> list[float]:
    """Return the attributes that become numbers in the node's own type."""
    if node.op_type == "ConstantOfShape" and "value" in node.attributes:
        tensor = node.attributes["value"].as_tensor()
        return np.ravel(tensor.numpy()).tolist() if tensor.dtype == ir.DataType.FLOAT else []
    names = {"Pad": ["value"], "Clip": ["min", "max"]}.get(node.op_type, [])
    return [node.attributes[name].as_float() for name in names if name in node.attributes]


def paths(node: ir.Node) -> list[str]:
    """Return a node's name, then the path of the PyTorch module that it came from, if any."""
    name = str(node.name)
    with contextlib.suppress(KeyError, ValueError, SyntaxError, IndexError, TypeError, MemoryError):
        scopes = ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"][:10_000])
        return [name, str(scopes[-2])]
    parts: list[str] = []
    for part in name.split("/")[1:-1] if name.startswith("/") else ():
        # The older exporter repeats a container's name in its children: /net/net.0/Gemm.
        parts[-1:] = [part] if parts and part.startswith(f"{parts[-1]}.") else [*parts[-1:], part]
    return [name, ".".join(parts)] if parts else [name]


def judge(node: ir.Node) -> Callable[[OpRule], str | None]:
    """Return what tests a policy's conditions against the node's attributes."""

    def rule(entry: OpRule) -> str | None:
        if callable(entry):
            raise ValueError(
                f"The policy gives {node.op_type} a function for a rule, but an ONNX node has no "
                "call to pass it. Use halfwise.policy.When, which reads the node's attributes."
            )
        for condition in () if isinstance(entry, str) else entry:
            attribute = node.attributes.get(condition.argument)
            if attribute is not None and attribute.value in condition.values:
                return condition.rule
        return None

    return rule
