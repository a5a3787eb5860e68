"""Running a call again, on other values or in another type, without touching the original's."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwise._compat.torch_precision import true_float32
from halfwise._core import flattened
from halfwise.diagnosis._ops import OpCall, is_examinable


def results(call: OpCall, returned: Any) -> list[Any]:
    """Return what a call wrote: the tensors that it changed, or else all that it returned."""
    if call.op.written:
        return list(call.targets)
    return flattened(returned)


def rerun(
    call: OpCall, dtype: torch.dtype, values: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> list[Any] | None:
    """Return the call's results in `dtype`, from `values` of its tensors; `None` if it fails."""
    if not call.can_repeat:
        return None
    # Batch norm changes its running statistics, though its schema does not say so.
    copies_all = "_norm" in call.op.name
    written = {id(tensor) for tensor in call.targets}
    is_widening = dtype.itemsize > 2

    def changed(value: Any, is_written: bool) -> Any:
        if isinstance(value, list | tuple):
            return [changed(item, is_written) for item in value]
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.promote_types(value, dtype) if is_widening else dtype
        if is_examinable(value):
            kind = torch.promote_types(value.dtype, dtype) if is_widening else dtype
            must_copy = id(value) in written or (copies_all and value.ndim < 2)
            return values(value).to(kind, copy=must_copy)
        return value.clone() if is_written and isinstance(value, Tensor) else value

    named = {name: changed(value, name in call.op.written) for name, value in call.named.items()}
    if named.get("half_to_float"):
        named["half_to_float"] = False
    args = tuple(named.pop(name) for name in call.op.arguments[: len(call.args)])
    try:
        with warnings.catch_warnings(action="ignore"), true_float32(runs_user_code=False):
            return results(OpCall(call.func, args, named), call.func(*args, **named))
    except (RuntimeError, TypeError, ValueError, IndexError):  # No such kernel, or no room.
        return None
