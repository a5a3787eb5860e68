"""Masks that are added into a half tensor, which cannot become float32. They saturate."""

import math
import numbers
from typing import Any, TypeGuard

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.ops._constants import LIMITS, MASKED, fitted
from halfwise.ops._floats import mask_limit
from halfwise.ops._op import Op, provides
from halfwise.policy import Args, Kwargs


@provides("with_finite_addend", "addmm addmv addbmm baddbmm")
def _with_finite_bias(
    op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype
) -> tuple[Args, Kwargs]:
    """Bring the masked entries of what is added to a product within the range of `dtype`."""
    addend = args[0] if args else kwargs.get("input")
    is_bias = op.name != "baddbmm" and isinstance(addend, torch.nn.Parameter)
    if is_bias or not _is_dense(addend) or addend.dtype != torch.float32:
        return args, kwargs
    bound = -LIMITS[dtype][2]
    if kwargs.get("beta", 1) != 1 or _is_within(addend, bound, math.inf):
        return args, kwargs
    return _replaced(args, kwargs, 0, "input", _with_room(addend, addend < bound, dtype))


@provides("with_finite_addend", "add sub")
def _with_finite_addend(
    op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype
) -> tuple[Args, Kwargs]:
    """Change an addend so that the sum, stored in `dtype`, keeps what the addend was meant for."""
    given = args[1] if len(args) > 1 else kwargs.get("other")
    target, alpha = args[0] if args else kwargs.get("input"), kwargs.get("alpha", 1)
    if not (_is_dense(target) and isinstance(alpha, numbers.Real) and alpha) or len(args) > 2:
        return args, kwargs
    factor, limit = float(alpha) * (1 if op.name == "add" else -1), mask_limit(dtype)
    unscaled = {key: value for key, value in kwargs.items() if key != "alpha"}
    if isinstance(given, numbers.Real):
        if not limit <= abs(number := factor * float(given)) < math.inf:
            # An epsilon is meant to keep the sum off 0.
            kept = fitted(float(alpha) * float(given), dtype)
            return _replaced(args, unscaled, 1, "other", kept)
        addend = torch.full((), number, dtype=torch.float32, device=target.device)
    elif _is_dense(given) and not given.is_complex() and (given.itemsize > 2 or abs(factor) > 1):
        if _is_within(given, -limit / abs(factor), limit / abs(factor)):
            return args, kwargs
        addend = given if factor == 1 and given.is_floating_point() else given.float() * factor
    else:
        return args, kwargs
    addend = _with_room(addend, addend <= min(MASKED, -limit), dtype)
    if dtype == torch.float16:
        addend = _saturating(addend, target.detach(), dtype)
    return _replaced(args, unscaled, 1, "other", addend if op.name == "add" else -addend)


def _with_room(addend: Tensor, is_masked: Tensor, dtype: torch.dtype) -> Tensor:
    """Leave room to add a second mask and the scores. Minus infinity stays as it is."""
    return addend.masked_fill(is_masked & (addend > -math.inf), -mask_limit(dtype))


def _saturating(addend: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
    """Shorten the large entries that would overflow. A smaller one's overflow has to show."""
    largest, value = LIMITS[dtype][2], addend.detach()
    is_large = (value.abs() >= mask_limit(dtype)) & value.isfinite()
    room = value.sign() * largest - target.float()
    overflows = is_large & ((target.float() + value).abs() > largest) & target.isfinite()
    return torch.where(overflows, room + (addend - value) if addend.requires_grad else room, addend)


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _is_within(tensor: Tensor, low: float, high: float) -> bool:
    """Tell whether all values are known to be in this range. Off the CPU, asking would wait."""
    if not (tensor.is_cpu and torch_tensors.is_ordinary(tensor)):
        return False
    if not tensor.numel():
        return True
    least, most = tensor.detach().aminmax()
    return low < least.item() and most.item() < high


def _replaced(args: Args, kwargs: Kwargs, place: int, name: str, value: Any) -> tuple[Args, Kwargs]:
    if place < len(args):
        return (*args[:place], value, *args[place + 1 :]), kwargs
    return args, {**kwargs, name: value}
