"""Grouped matrix products, which run the experts of a mixture.

The stock op wants rows that are multiples of 16 bytes, so it refuses in half some sizes that it
takes in float32. It also refuses most gradients that are views, and compiles only in bfloat16.
"""

import dataclasses
import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_distributed, torch_tensors
from halfwise.ops._floats import HALVES, half_type
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Op, provides
from halfwise.ops._products import cpu_multiplies, product
from halfwise.policy import Args, Kwargs

_TYPES = HALVES | {torch.float32}
# The place of each argument, under its names in all the spellings.
_PLACES = {
    name: place
    for place, names in enumerate(
        ("input self mat_a", "mat2 mat_b weight", "offs", "bias", "out_dtype")
    )
    for name in names.split()
}
_ALIGNMENT = 16  # bytes


@provides("widens", "grouped_mm")
def _widens(op: Op, tensor: Tensor) -> bool:
    """`_grouped` widens one group at a time by itself."""
    return op.func is not _grouped and tensor.is_cpu and not cpu_multiplies(tensor.dtype)


@provides("handler", "grouped_mm")
def _handler(op: Op, general: General, otherwise: Handler) -> Handler:
    if str(op.func).startswith("transformers."):  # Its loop takes any size and type.
        return otherwise
    ours = dataclasses.replace(op, func=_grouped)
    usual, wide = General(ours, general.settings), General(ours, general.settings)
    if not general.is_ruled:
        wide.settings = wide.settings._replace(rule="wide")

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        given = dict(enumerate(args)) | {_PLACES.get(name): kwargs[name] for name in kwargs}
        left, right, offs, bias, out_dtype = (given.pop(place, None) for place in range(5))
        if given or bias is not None or not _is_served(left, right, offs, out_dtype):
            return op.func(*args, **kwargs)  # This raises PyTorch's own error, if there is one.
        if half_type(left) is None:
            return otherwise(args, kwargs, context)
        run = wide if out_dtype is torch.float32 else usual
        result = run((left, right, offs), {}, context)
        return result.to(out_dtype) if out_dtype else result

    return handler


def _is_served(left: Any, right: Any, offs: Any, out_dtype: Any) -> bool:
    for operand in left, right:
        if not (isinstance(operand, Tensor) and operand.dtype in _TYPES and operand.ndim in (2, 3)):
            return False
        if operand.layout is not torch.strided or torch_distributed.is_sharded(operand):
            return False
    if left.shape[-1] != right.shape[-2] or not (out_dtype is None or out_dtype in _TYPES):
        return False
    counts = [operand.shape[0] for operand in (left, right) if operand.ndim == 3]
    if len(counts) == 2:
        return offs is None and counts[0] == counts[1]
    is_list = isinstance(offs, Tensor) and offs.ndim == 1 and offs.dtype == torch.int32
    return is_list and all(count == offs.shape[0] for count in counts)


def _grouped(mat_a: Tensor, mat_b: Tensor, offs: Tensor | None) -> Tensor:
    """`F.grouped_mm` for operands of one type, with any strides."""
    return torch.bmm(mat_a, mat_b) if offs is None else _Grouped.apply(mat_a, mat_b, offs)


class _Grouped(torch.autograd.Function):
    """Both derivatives of a grouped product are grouped products, with the same offsets."""

    generate_vmap_rule = True

    @staticmethod
    def forward(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        if torch_tensors.is_ordinary(left, right, offs):
            return _multiply(left, right, offs)
        if left.is_cuda and left.dtype is torch.bfloat16:  # The compiler has kernels for this.
            return _stock(left, right, offs)
        return _opaque_op()(left, right, offs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Args, output: Tensor) -> None:
        (left, right, offs), needs = inputs, ctx.needs_input_grad
        ctx.save_for_backward(left if needs[1] else None, right if needs[0] else None, offs)
        ctx.is_flipped = [operand.stride(-1) != 1 for operand in (left, right)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right, offs = ctx.saved_tensors

        def times(first: Tensor, second: Tensor, is_flipped: bool) -> Tensor:
            # A gradient in its weight's layout needs no transposing copy.
            if is_flipped:
                return _Grouped.apply(second.mT, first.mT, offs).mT
            return _Grouped.apply(first, second, offs)

        with torch_dispatch.without_autocast():
            return (
                None if right is None else times(grad, right.mT, ctx.is_flipped[0]),
                None if left is None else times(left.mT, grad, ctx.is_flipped[1]),
                None,
            )


def _multiply(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    if not left.is_cpu and not left.is_meta:
        return _stock(left, right, offs)
    result = _empty_result(left, right, offs)
    if left.is_meta:
        return result
    ends = [0, *offs.tolist()]
    if ends != sorted(ends):
        raise ValueError(f"grouped_mm's offs must not be negative or decrease: {ends[1:]}.")
    for group, span in enumerate(itertools.starmap(slice, itertools.pairwise(ends))):
        if right.ndim == 3:
            first, second, target = left[span], right[group], result[span]
        elif left.ndim == 3:
            first, second, target = left[group], right[:, span], result[:, span]
        else:
            first, second, target = left[:, span], right[span], result[group]
        if not (first.numel() and second.numel()):
            target.zero_()
        elif left.dtype in HALVES and not cpu_multiplies(left.dtype):
            target.copy_(product(first, second))
        else:
            torch.mm(first, second, out=target)
    if result.ndim == 2:  # The stock op leaves stray memory after the last group.
        (result if right.ndim == 3 else result.mT)[ends[-1] :].zero_()
    return result


def _empty_result(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    groups = offs.shape if left.ndim == right.ndim else ()
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))


def _stock(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    return F.grouped_mm(_aligned(left), _aligned(right), offs=offs).contiguous()


def _aligned(operand: Tensor) -> Tensor:
    """Return the operand, or a copy with its rows padded, if the stock op would refuse it."""
    step = _ALIGNMENT // operand.itemsize
    is_flipped = operand.stride(-2) == 1 and operand.stride(-1) >= max(operand.shape[-2], 1)
    rows = operand.mT if is_flipped else operand
    *outer, last = rows.stride()
    width, places = rows.shape[-1], (*outer, rows.storage_offset())
    if last == 1 and outer[-1] >= max(width, 1) and all(place % step == 0 for place in places):
        return operand
    padded = rows.new_zeros((*rows.shape[:-1], (width // step + 1) * step))[..., :width]
    return padded.copy_(rows).mT if is_flipped else padded.copy_(rows)


@functools.cache
def _opaque_op() -> Any:
    """Return an op that keeps the loop, whose sizes depend on the data, from a tracer."""

    def run(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        with torch_dispatch.without_autocast():
            return _multiply(left, right, offs)

    name = "halfwise::grouped_mm"
    torch.library.define(name, "(Tensor left, Tensor right, Tensor offs) -> Tensor")
    torch.library.impl(name, "default", run)
    torch.library.register_fake(name, _empty_result)
    return torch.ops.halfwise.grouped_mm.default
