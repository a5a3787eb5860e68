"""Linear layers whose three products have 8-bit operands."""

import functools
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_tensors
from halfwise._core import has_arithmetic, warn
from halfwise.kernels.eight_bit import balance, multiply, quantise, restore, sum_squares
from halfwise.ops._floats import HALVES, half_type
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Op, provides
from halfwise.ops._rerun import needs_rerun
from halfwise.policy import EIGHT_BITS, Args, Kwargs

_TYPES = HALVES | {torch.float32}
_NAMES = {"linear": ("input", "weight", "bias"), "addmm": ("mat1", "mat2", "input")}
_SQUARES_RANGE = 2.0**-100, 2.0**100  # Beyond it, a row's squares may be zeros or infinite.


class _Least(NamedTuple):
    """The smallest layer that gains: products cost by their volume, and quantising by its faces."""

    side: int  # of the weight
    rows: int
    volume: int


_ON_CPU, _ON_GPU = _Least(256, 128, 10**8), _Least(1024, 1024, 1 << 32)


class Layer(NamedTuple):
    """A call that multiplies rows by a weight."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    flips: bool  # The weight is (outputs, inputs), and not (inputs, outputs).


def suits_eight_bits(weight: Tensor) -> bool:
    """Tell whether a layer with this weight gains from 8 bits, given enough rows."""
    least = _ON_CPU if weight.is_cpu else _ON_GPU
    return weight.ndim == 2 and all(size >= least.side for size in weight.shape)


def eight_bit_layer(op: Op, args: Args, kwargs: Kwargs) -> Layer | None:
    """Return the parts of a call that can take 8 bits, if it has enough rows."""
    if op.name not in _NAMES or op.in_place or not kwargs.keys() <= {*_NAMES[op.name]}:
        return None
    flips = op.name == "linear"
    if kwargs:
        input, weight, bias = (op.argument(args, kwargs, name) for name in _NAMES[op.name])
    elif len(args) == 3 or (flips and len(args) == 2):
        input, weight, bias = (*args, None)[:3] if flips else (*args[1:], args[0])
    else:
        return None
    tensors = (input, weight) if bias is None else (input, weight, bias)
    if not all(isinstance(t, Tensor) and t.dtype in _TYPES and not t.is_nested for t in tensors):
        return None
    if not suits_eight_bits(weight):
        return None
    outputs, inputs = weight.shape if flips else weight.shape[::-1]
    is_served = (
        (input.ndim >= 2 if flips else input.ndim == 2)
        and input.shape[-1] == inputs
        and (bias is None or bias.shape == (outputs,))
        and all(t.device == input.device for t in tensors)
        and (input.is_cpu or input.is_cuda)
        and (torch_tensors.is_ordinary(*tensors) or torch_tensors.is_compiled(*tensors))
    )
    return Layer(input, weight, bias, flips) if is_served else None


@provides("eight_bits", "linear addmm")
def _handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """Serve the large layers that no rule names."""
    name, any_rows = general.settings.products, general.settings.any_rows

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        layer = eight_bit_layer(op, args, kwargs)
        if (
            layer is None
            or not (layer.input.numel() if any_rows else _has_enough_rows(layer))
            or (half := half_type(layer.input)) is None
            or general.chosen_rule(args, kwargs, half)
        ):
            return otherwise(args, kwargs, context)
        warn_if_emulated(name, layer.input.device)
        return _run(layer, half, EIGHT_BITS[name], context.last_input)

    return handler


def _has_enough_rows(layer: Layer) -> bool:
    least, rows = _ON_CPU if layer.input.is_cpu else _ON_GPU, math.prod(layer.input.shape[:-1])
    is_enough = rows >= max(least.rows, least.volume // layer.weight.numel())
    if isinstance(is_enough, bool):
        return is_enough
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    # The choice changes the result, so a graph serves only one side of it.
    return guard_or_false(is_enough)


def warn_if_emulated(name: str, device: torch.device) -> None:
    """Say, once, that a device has no arithmetic for the policy's `products`."""
    if not has_arithmetic(device, EIGHT_BITS[name]):
        _warn_emulated(name, device.type)


@functools.cache
def _warn_emulated(name: str, device: str) -> None:
    warn(
        f"PyTorch has no {name} arithmetic on this {'CPU' if device == 'cpu' else 'GPU'}, so "
        f"products={name!r} runs on float32 products. It rounds as {name} does, and is no faster. "
        "`halfwise info` says what the machine has."
    )


class _Input(NamedTuple):
    """What does not depend on the weight, so that the layers which read one input can share it."""

    squares: Tensor  # of each channel
    sums: Tensor
    kept: tuple[Tensor | None, ...]  # The weight gradient's operand, its scales, and row lengths.


class _Plan(NamedTuple):
    flips: bool
    half: torch.dtype
    dtype: torch.dtype  # of the operands
    keeps_input: bool
    keeps_weight: bool
    stand_in: Tensor | None


def _run(layer: Layer, half: torch.dtype, dtype: torch.dtype, last_input: list[Any]) -> Tensor:
    input, weight, bias, flips = layer
    keeps_input, keeps_weight = (
        torch.is_grad_enabled() and t.requires_grad for t in (weight, input)
    )
    stand_in = None
    if keeps_input and keeps_weight and torch_tensors.is_ordinary():
        stand_in = _StandIn.apply(input)
    # A leaf may have aliases that write to it unseen, and a dispatch mode may replay each op.
    if stand_in is None or input.is_leaf or torch_tensors.is_watched():
        found = _examined(input, dtype, keeps_input)
    else:
        stream = input.is_cuda and torch.cuda.current_stream(input.device)
        state = torch_tensors.version(input), dtype, stream
        if not (last_input and last_input[0]() is input and last_input[1] == state):
            last_input[:] = weakref.ref(input), state, _examined(input, dtype, True)
        found = last_input[2]
    plan = _Plan(flips, half, dtype, keeps_input, keeps_weight, stand_in)
    return _Linear.apply(input, weight, bias, found, plan)


def _examined(input: Tensor, dtype: torch.dtype, keeps: bool) -> _Input:
    rows = input.detach().reshape(-1, input.shape[-1])
    by_row, squares, sums = sum_squares(rows)
    if not keeps:
        return _Input(squares, sums, (None, None, None))
    # The weight's gradient sums over rows, and the rotation mixes them. Each is given length 1, and
    # its gradient makes up for that. Otherwise one huge row would drown the rest, used or not.
    lengths = by_row.clamp(*_SQUARES_RANGE).sqrt()
    values, scales, _ = quantise(rows.t(), dtype, lengths.reciprocal())
    return _Input(squares, sums, (values, scales, lengths))


class _StandIn(torch.autograd.Function):
    """Zeros, with no memory, that pass their gradient to a layer's input.

    A double backward has to reach the input, although only its 8-bit values are kept.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        return input.new_zeros(()).expand(input.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Linear(torch.autograd.Function):
    """The operands are quantised from the types that they have, with no half copy between."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, found: _Input, plan: _Plan
    ) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        by_output, by_input = sum_squares(weight)[:2][:: 1 if plan.flips else -1]
        row_factors, weight_factors, mean = balance(found.squares, by_input, found.sums)
        # The float8 product scales its own result, and has no place for the shares.
        direction = mean if plan.dtype == torch.int8 else None
        right = quantise(
            weight if plan.flips else weight.t(), plan.dtype, weight_factors, direction
        )
        left = quantise(rows, plan.dtype, row_factors, direction)
        output = multiply(*left, *right, None if bias is None else bias.float(), plan.half)
        for_input = (weight, by_output) if plan.keeps_weight else (None, None)
        ctx.save_for_backward(*found.kept, *for_input)
        ctx.plan, ctx.types = plan, (input.dtype, weight.dtype)
        # A view could not be changed in place, once this function had returned it.
        return output.view(*input.shape[:-1], output.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _with_graph if needs_rerun(grad) else _in_eight_bits
        with torch_dispatch.without_autocast():
            rows, *others = gradients(ctx, grad.reshape(-1, grad.shape[-1]), *ctx.saved_tensors)
        grad_input = None if rows is None else rows.view(*grad.shape[:-1], rows.shape[1])
        return grad_input, *others, None, None


def _in_eight_bits(
    ctx: Any, grad: Tensor, values: Any, scales: Any, lengths: Any, weight: Any, by_output: Any
) -> tuple[Tensor | None, ...]:
    plan: _Plan = ctx.plan
    grad, grad_input, grad_weight, grad_bias = grad.contiguous(), None, None, None
    if plan.keeps_weight or ctx.needs_input_grad[2]:
        _, squares, sums = sum_squares(grad)
        grad_bias = sums if ctx.needs_input_grad[2] else None
    # Each pass over the gradient comes before a product drives it out of the cache.
    columns = quantise(grad.t(), plan.dtype, lengths) if plan.keeps_input else None
    if plan.keeps_weight:
        grad_factors, weight_factors, _ = balance(squares, by_output, sums)
        left = quantise(grad, plan.dtype, grad_factors)
        right = quantise(weight.t() if plan.flips else weight, plan.dtype, weight_factors)
        grad_input = multiply(*left, *right, None, ctx.types[0])
        del left, right
    if columns is not None:
        kept = values, scales, scales.new_empty(0)
        left, right = (columns, kept) if plan.flips else (kept, columns)
        grad_weight = multiply(*left, *right, None, ctx.types[1])
    return grad_input, grad_weight, grad_bias


def _with_graph(
    ctx: Any, grad: Tensor, values: Any, scales: Any, lengths: Any, weight: Any, _: Any
) -> tuple[Tensor | None, ...]:
    """Return the gradients by float32 ops, which autograd and `vmap` can see into."""
    plan: _Plan = ctx.plan
    grad, grad_input, grad_weight = grad.float(), None, None
    if plan.keeps_weight:
        grad_input = grad @ (weight if plan.flips else weight.t()).float()
    if plan.keeps_input:
        rows = (restore(values, scales, len(grad)) * lengths).t()
        rows = rows if plan.stand_in is None else rows + plan.stand_in.flatten(0, -2)
        grad_weight = grad.t() @ rows if plan.flips else rows.t() @ grad
    return grad_input, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None
