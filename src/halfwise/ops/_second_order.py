"""Double backward for attention and recurrent layers, whose fused kernels have none."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from halfwise import _torch
from halfwise.ops._describe import Op
from halfwise.ops._floats import float_tensors, map_call, widest
from halfwise.policy._arguments import Args, Kwargs

FUSED = frozenset({"scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu"})


def twice_differentiable(op: Op, args: Args, kwargs: Kwargs, result: Any) -> Any:
    """Return `result`, whose backward now reruns the op unfused if a graph of it is wanted."""
    outputs = float_tensors([result])
    inputs = list({id(t): t for t in float_tensors((*args, *kwargs.values()))}.values())
    if not (outputs[0].requires_grad and _torch.is_ordinary(*inputs)) or _drops(op, args, kwargs):
        return result
    # The node must hold its inputs only through `save_for_backward`, which checkpointing can see.
    blanks = {id(tensor): torch.empty(0, device="meta") for tensor in inputs}
    args, kwargs = map_call(lambda tensor: blanks[id(tensor)], args, kwargs)

    def rerun(values: list[Tensor]) -> list[Tensor]:
        value_of = dict(zip(map(id, blanks.values()), values, strict=True))
        filled_args, filled_kwargs = map_call(lambda blank: value_of[id(blank)], args, kwargs)
        with _unfused():
            return float_tensors([op.func(*filled_args, **filled_kwargs)])

    outputs = _Detour.apply(rerun, len(outputs), *outputs, *inputs)
    return outputs[0] if isinstance(result, Tensor) else outputs


def _drops(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Tell whether the op drops at random, which a rerun on another kernel could not repeat."""
    if op.name == "scaled_dot_product_attention":
        return bool(kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
    if kwargs:
        return True
    # Both overloads go on with: has_biases, num_layers, dropout, train.
    start = next(place for place, arg in enumerate(args) if isinstance(arg, bool))
    _, layers, dropout, train = args[start : start + 4]
    return bool(layers > 1 and dropout and train)


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    with sdpa_kernel(SDPBackend.MATH), _torch.without_vendor_kernels():
        yield


class _Detour(torch.autograd.Function):
    """Passes outputs through. Backward goes to the fused node, or around it to the inputs."""

    @staticmethod
    def forward(
        ctx: Any, rerun: Callable[[list[Tensor]], list[Tensor]], count: int, *tensors: Tensor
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
        inputs = ctx.saved_tensors
        dtype = widest([torch.float32, *(tensor.dtype for tensor in inputs)])
        with _torch.without_autocast():
            wide = [tensor.to(dtype, copy=True) for tensor in inputs]
            pairs = [
                (output, grad.to(dtype))
                for output, grad in zip(ctx.rerun(wide), grads, strict=True)
                if grad is not None
            ]
            outputs, seeds = zip(*pairs, strict=True)
            wanted = [tensor for tensor, need in zip(wide, needs, strict=True) if need]
            found = iter(
                torch.autograd.grad(outputs, wanted, seeds, create_graph=True, allow_unused=True)
            )
        return None, None, *[None] * len(grads), *(next(found) if need else None for need in needs)
