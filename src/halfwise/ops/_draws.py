"""Uniform random numbers. The stock half kernels give a rare event the wrong rate.

The CPU's may draw only 8 or 11 bits. CUDA's turn each draw that rounds up to 1 into 0.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from halfwise.ops._constants import inward
from halfwise.ops._floats import HALVES, half_type
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Op, provides
from halfwise.policy import Args, Kwargs


@provides("handler", "rand rand_like randint_like")
def _handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """Draw in float32. Round only if the call names a half type, or the result has to have one."""

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        like = None if op.name == "rand" else args[0] if args else kwargs.get("input")
        out, asked = kwargs.get("out"), kwargs.get("dtype")
        dtype = asked or getattr(like if out is None else out, "dtype", None)
        if dtype not in HALVES or general.settings.is_float32:
            return op.func(*args, **kwargs)
        wide = {**kwargs, "dtype": torch.float32}
        # A draw that is like a parameter may be meant to take its place.
        may_widen = not (asked or op.is_narrow or like is None or isinstance(like, nn.Parameter))
        if may_widen and half_type(like):  # type: ignore[arg-type]
            return op.func(*args, **wide)
        if op.name == "randint_like":
            return op.func(*args, **kwargs)
        wide.pop("out", None)
        wants_gradient = wide.pop("requires_grad", False)
        draws = _below(op.func(*args, **wide), 1.0, dtype)
        result = draws.to(dtype) if out is None else out.resize_(draws.shape).copy_(draws)
        return result.requires_grad_() if wants_gradient else result

    return handler


@provides("handler", "uniform")
def _in_place_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        if not (args and args[0].dtype in HALVES) or general.settings.is_float32:
            return op.func(*args, **kwargs)
        target, low, high = args[0], *(op.argument(args, kwargs, name) for name in ("from", "to"))
        draws = op.func(torch.empty_like(target, dtype=torch.float32), *args[1:], **kwargs)
        is_range = isinstance(low, int | float) and isinstance(high, int | float) and low < high
        return target.copy_(_below(draws, high, target.dtype) if is_range else draws)

    return handler


def _below(draws: Tensor, end: float, dtype: torch.dtype) -> Tensor:
    """Keep draws from rounding up to the end of their range, which is not part of it."""
    return draws.clamp_max_(inward(math.nextafter(end, -math.inf), -1, dtype))
