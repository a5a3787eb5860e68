"""ReLU and its kin in a compiled graph on the CPU.

The compiler would save a boolean mask for their backward. In PyTorch 2.13, Inductor's C++ takes 30
times as long to write or read one as to compare the values again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_tensors
from halfwise.ops._floats import half_type, wants_gradient
from halfwise.ops._op import Op, provides
from halfwise.policy import Args, Kwargs

_LEAST = 1 << 15


@provides("in_graph", "relu relu6 hardtanh leaky_relu")
def _without_mask(op: Op, usual: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if not (
        args
        and (input := args[0]).is_cpu
        and "out" not in kwargs
        and torch_tensors.is_compiled(input)
        and torch_tensors.likely_size(input) >= _LEAST
        and half_type(input)
        and wants_gradient([input])
    ):
        return usual(args, kwargs)
    options = args[1:], kwargs
    # The compiler drops these copies, which let an op write in place.
    if op.in_place or op.argument(args, kwargs, "inplace"):
        return input.copy_(_Rectifier.apply(input.clone(), op, usual, *options))
    return _Rectifier.apply(input, op, usual, *options)


class _Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, op: Op, usual: Any, args: Args, kwargs: Kwargs) -> Tensor:
        result: Tensor = usual((input.clone(), *args), kwargs)
        ctx.function = lambda input: op.func(input.clone(), *args, **kwargs)
        # ReLU has the same slope at its result, which the next layer usually saves too.
        ctx.save_for_backward(result if op.name == "relu" else input.to(result.dtype))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        # The same values. Since they depend on the gradient, forward cannot make the mask.
        point = saved.copysign(grad).copysign(saved).detach().requires_grad_()
        with torch.enable_grad(), torch_dispatch.without_autocast():
            return *torch.autograd.grad(ctx.function(point), point, grad), None, None, None, None
