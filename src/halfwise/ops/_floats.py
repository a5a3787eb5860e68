"""Finding and casting the float tensors among a call's arguments and results."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.policy import Args, Kwargs

HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = HALVES | {torch.float32, torch.float64}
_WIDE_INTEGERS = frozenset({torch.int16, torch.int32, torch.int64})


def float_tensors(values: Iterable[Any]) -> list[Tensor]:
    """Return the float tensors in `values` and in the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype in FLOATS:
                found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += float_tensors(value)
    return found


def has_wide_integers(values: Iterable[Any]) -> bool:
    """Tell whether a tensor in `values`, or in a list there, has integers of over 8 bits."""
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype in _WIDE_INTEGERS:
                return True
        elif isinstance(value, (list, tuple)) and has_wide_integers(value):
            return True
    return False


def map_floats(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `change` to each float tensor in a tensor, list or tuple."""
    if isinstance(value, Tensor):
        return change(value) if value.dtype in FLOATS else value
    if isinstance(value, (list, tuple)):
        items = [map_floats(change, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", type(value))(items)
    return value


def map_call(change: Callable[[Tensor], Tensor], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Apply `change` to a call's float tensors. One passed twice stays one tensor."""
    done: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = change(tensor)
        return done[id(tensor)]

    changed = tuple([map_floats(once, value) for value in args])
    return changed, {key: map_floats(once, value) for key, value in kwargs.items()}


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Cast the float tensors in a tensor, list or tuple."""
    if isinstance(value, Tensor) and value.dtype == dtype:
        return value
    return map_floats(lambda tensor: tensor.to(dtype), value)


def asked_type(args: Args, kwargs: Kwargs) -> torch.dtype | None:
    """Return the `dtype` that a call asks for, by name or by position."""
    return kwargs.get("dtype") or next((a for a in args if isinstance(a, torch.dtype)), None)


def widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the narrowest type that holds all of these."""
    return functools.reduce(torch.promote_types, dtypes)


def saturated(tensor: Tensor, dtype: torch.dtype, limit: float | None = None) -> Tensor:
    """Cast, keeping finite values finite: those beyond the limit become the limit."""
    limit = min(limit or torch.finfo(dtype).max, torch.finfo(tensor.dtype).max)
    return torch.where(tensor.isinf(), tensor, tensor.clamp(-limit, limit)).to(dtype)


def finite_mask(mask: Any, dtype: torch.dtype) -> Any:
    """Cast an additive attention mask, leaving room to add a second mask and the scores."""
    return map_floats(
        lambda m: m if m.dtype == dtype else saturated(m, dtype, mask_limit(dtype)), mask
    )


def mask_limit(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max / 4


def half_type(tensor: Tensor) -> torch.dtype | None:
    """Return the half type in force on the tensor's device; `None` where autocast is turned off."""
    device = (
        "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else _flagged_as(tensor.device.type)
    )
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


@functools.cache
def _flagged_as(device: str) -> str:
    return device if torch.amp.is_autocast_available(device) else "cpu"


def is_eager_cuda_half(tensor: Tensor) -> bool:
    """Tell whether CUDA's own half kernels would read this. A compiler writes others."""
    if not (tensor.is_cuda and tensor.dtype in HALVES):
        return False
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not torch.compiler.is_compiling()


def wants_gradient(floats: list[Tensor]) -> bool:
    """Tell whether a gradient may flow back to these tensors."""
    # Under `vmap` inside `grad`, `requires_grad` is false although one will.
    return torch.is_grad_enabled() and (
        any(tensor.requires_grad for tensor in floats) or torch_tensors.is_transforming()
    )


def as_numbers(value: Any) -> Sequence[int]:
    """Return an argument that may be one number, several or `None`, as a sequence."""
    return () if value is None else value if isinstance(value, Sequence) else (value,)
