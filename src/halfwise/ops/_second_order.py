"""Double backward for attention and recurrent layers, whose fused kernels have none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise.ops._floats import float_tensors, map_call
from halfwise.ops._op import Op
from halfwise.ops._rerun import rerun_gradients
from halfwise.policy import Args, Kwargs


def twice_differentiable(
    op: Op, args: Args, kwargs: Kwargs, run: Callable[[Args, Kwargs], Any]
) -> Any:
    """Return `run(args, kwargs)`. If a graph of its backward is wanted, the op reruns unfused."""
    inputs = list({id(t): t for t in float_tensors((*args, *kwargs.values()))}.values())
    live = [tensor for tensor in inputs if tensor.requires_grad]
    if not (live and torch.is_grad_enabled() and torch_tensors.is_ordinary(*inputs)):
        return run(args, kwargs)
    if op.drops and op.drops(op, args, kwargs):
        return run(args, kwargs)
    gated = dict(zip(map(id, live), _Gate.apply(*live), strict=True))
    result = run(*map_call(lambda tensor: gated.get(id(tensor), tensor), args, kwargs))
    # The node must hold its inputs only through `save_for_backward`, which checkpointing can see.
    blanks = {id(tensor): torch.empty(0, device="meta") for tensor in inputs}
    args, kwargs = map_call(lambda tensor: blanks[id(tensor)], args, kwargs)

    def rerun(*values: Tensor) -> list[Tensor]:
        value_of = dict(zip(map(id, blanks.values()), values, strict=True))
        filled_args, filled_kwargs = map_call(lambda blank: value_of[id(blank)], args, kwargs)
        assert op.unfused is not None
        return float_tensors([op.unfused(*filled_args, **filled_kwargs)])

    outputs = float_tensors([result])
    outputs = _Detour.apply(rerun, len(outputs), *outputs, *inputs)
    return outputs[0] if isinstance(result, Tensor) else outputs


class _Gate(torch.autograd.Function):
    """Passes inputs through, and drops the fused gradients when `_Detour` has made its own.

    The fused node cannot be starved instead: cuDNN's runs even without a gradient.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * len(grads) if torch.is_grad_enabled() else grads


class _Detour(torch.autograd.Function):
    """Passes outputs through. When a graph is wanted, backward goes straight to the inputs."""

    @staticmethod
    def forward(
        ctx: Any, rerun: Callable[..., list[Tensor]], count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rerun = rerun
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[count:])
        # A view made in here could not be changed in place by the caller.
        return tuple(output.detach() for output in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2 + len(grads) :]
        if not torch.is_grad_enabled() or all(grad is None for grad in grads):
            return None, None, *grads, *[None] * len(needs)
        return None, None, *grads, *rerun_gradients(ctx.rerun, ctx.saved_tensors, needs, grads)
