"""Gates that scale a larger half tensor, as in squeeze-and-excitation.

A sigmoid is float32 for the sake of a later logarithm. As a factor it needs no such digits, and
would only make the large tensor float32 too. So its storage is marked, and a product that finds the
mark rounds the gate. Where the mark is lost, the product is float32.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.ops._floats import HALVES
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Op, provides
from halfwise.policy import Args, Kwargs

_MARK = "_halfwise_gate"


@provides("handler", "sigmoid tanh")
def _marking_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    if op.in_place or op.is_narrow or general.is_ruled:
        return otherwise

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        result = otherwise(args, kwargs, context)
        if args and not kwargs and args[0].dtype in HALVES and result.dtype is torch.float32:
            with contextlib.suppress(RuntimeError):  # A sparse or batched tensor has no storage.
                setattr(result.untyped_storage(), _MARK, True)
        return result

    return handler


def with_half_gate(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors of a product, with a gate in the type of the tensor that it scales."""
    if left.dtype in HALVES:
        return left, right.to(left.dtype) if _is_gate(right, left) else right
    return left.to(right.dtype) if right.dtype in HALVES and _is_gate(left, right) else left, right


def _is_gate(gate: Tensor, scaled: Tensor) -> bool:
    """One of the same size may be a probability, which a half mask multiplies."""
    if gate.dtype is not torch.float32 or isinstance(gate, torch.nn.Parameter):
        return False
    try:
        is_marked = hasattr(gate.untyped_storage(), _MARK) and not torch_tensors.version(gate)
        return is_marked and _rank(gate) < _rank(scaled)
    except RuntimeError:
        return False


def _rank(tensor: Tensor) -> int:
    """Count the dimensions along which a tensor varies, without fixing a symbolic size."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return sum(
        not ((type(size) is int and size == 1) or (type(step) is int and step == 0))
        for size, step in pairs
    )
