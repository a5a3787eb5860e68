"""What a model may do between its output layer and its loss, done without the logits.

Reshaping, slicing rows, scaling, soft-capping and adding a bias are followed on the layer's inputs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.ops._linear_loss import Head, Labels, can_fuse, fused_loss
from halfwise.policy import Args, Kwargs


class Logits(NamedTuple):
    """Float32 logits that have not been computed."""

    head: Head
    is_turned: bool = False  # Whether they are (batch, classes, time), as the stock loss wants.

    @property
    def shape(self) -> tuple[int, ...]:
        rows, classes = self.head.input.shape[:-1], self.head.weight.shape[0]
        return (rows[0], classes, rows[1]) if self.is_turned else (*rows, classes)


def _name(func: Any) -> str:
    """Return a function's name, or an operator's. One that writes in place keeps its underscore."""
    name: str = getattr(func, "__name__", "")
    return name.removeprefix("__").removesuffix("__")


def other_arguments(logits: Any, func: Any, args: Args) -> Args | None:
    """Return the arguments that follow the logits, or `None` if those do not come first."""
    if _name(func) in ("mul", "rmul") and len(args) == 2 and args[1] is logits:
        args = args[::-1]
    return args[1:] if args and args[0] is logits else None


def follow(logits: Logits, func: Any, args: Args, kwargs: Kwargs) -> Logits | Tensor | None:
    """Return `func(logits, *args, **kwargs)`, or `None` if that takes the logits themselves."""
    name = _name(func)
    if "out" in kwargs:
        return None
    if func is F.cross_entropy:
        return _loss(logits, *args, **kwargs)
    if name in ("transpose", "permute"):
        return _turned(logits, func, *args, **kwargs)
    if name in ("float", "to", "type", "contiguous"):
        options, same = (*args, *kwargs.values()), (torch.float32, logits.head.input.device)
        is_idle = all(type(o) in (torch.dtype, torch.device) and o in same for o in options)
        return logits if is_idle and (options or name != "type") else None
    if logits.is_turned or name not in _STEPS or (kwargs and name != "flatten"):
        return None
    head = _STEPS[name](logits, func, *args, **kwargs)
    return head and Logits(head)


def _turned(logits: Logits, func: Any, *args: Any, **kwargs: Any) -> Logits | None:
    if len(logits.shape) != 3:
        return None
    is_swap = func(torch.empty(2, 3, 4, device="meta"), *args, **kwargs).shape == (2, 4, 3)
    return Logits(logits.head, not logits.is_turned) if is_swap else None


def _reshaped(logits: Logits, func: Any, *args: Any, **kwargs: Any) -> Head | None:
    head, result = logits.head, func(torch.empty(logits.shape, device="meta"), *args, **kwargs)
    if result.shape[-1:] != head.weight.shape[:1] or result.dtype != torch.float32:
        return None
    return head._replace(input=head.input.reshape(*result.shape[:-1], head.input.shape[-1]))


def _indexed(logits: Logits, func: Any, index: Any) -> Head | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(type(part) in (int, slice, Tensor) or part is ... for part in parts):
        return None
    is_mask = [
        isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8) for part in parts
    ]
    used = sum(part.ndim if mask else 1 for part, mask in zip(parts, is_mask, strict=True))
    reaches_classes = any(part is ... for part in parts[:-1]) or used >= len(logits.shape)
    last = parts[-1] if parts else ...
    if reaches_classes and not (last is ... or (type(last) is slice and last == slice(None))):
        return None
    if last is ... and used > len(logits.shape):
        return None
    return logits.head._replace(input=logits.head.input[index])


def _scaled(logits: Logits, func: Any, number: Any) -> Head | None:
    if type(number) not in (int, float) or not 1e-6 < abs(number) < 1e6:
        return None
    head, factor = logits.head, number if "mul" in func.__name__ else 1 / number
    return (
        head._replace(cap=head.cap * factor)
        if head.cap
        else head._replace(scale=head.scale * factor)
    )


def _capped(logits: Logits, func: Any) -> Head | None:
    return None if logits.head.cap else logits.head._replace(cap=1.0)


def _shifted(logits: Logits, func: Any, other: Any) -> Head | None:
    head, classes = logits.head, logits.shape[-1]
    if not (
        isinstance(other, Tensor)
        and (torch_tensors.is_ordinary(other) or torch_tensors.is_compiled(other))
        and (head.scale, head.cap, other.requires_grad) == (1, 0, False)
        and (other.dtype, other.device) == (torch.float32, head.input.device)
        and other.shape in ((classes,), (1, classes))[: len(logits.shape)]
    ):
        return None
    return head._replace(bias=other.flatten() + (0 if head.bias is None else head.bias))


_STEPS: dict[str, Callable[..., Head | None]] = {
    **dict.fromkeys(("view", "reshape", "flatten"), _reshaped),
    **dict.fromkeys(("mul", "rmul", "div", "truediv"), _scaled),
    "getitem": _indexed,
    "tanh": _capped,
    "add": _shifted,
}


def _loss(
    logits: Logits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    labels = Labels(target, weight, ignore_index, label_smoothing)
    is_usual = (size_average, reduce) == (None, None) and reduction in ("none", "mean", "sum")
    has_classes_second = logits.is_turned or len(logits.shape) <= 2
    if not (is_usual and has_classes_second and can_fuse(logits.head, labels)):
        return None
    return fused_loss(logits.head, labels, reduction)
