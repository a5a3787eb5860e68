"""What one call of an op needs, which for some ops depends on the arguments."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise import _torch
from halfwise.ops._describe import Op
from halfwise.policy._arguments import Args, Kwargs, argument
from halfwise.policy._names import op_set
from halfwise.policy._table import Kind

# On the CPU these add one term after another: the norm of 1e8 numbers is 1% short.
_ADD_IN_ORDER = ("norm", "frobenius_norm", "dist", "dot", "vdot", "normalize", "cosine_similarity")
_LONGEST_IN_ORDER = 1 << 20
# These add one matrix product after another into a half result, as sparse products add rows.
_ADD_PRODUCTS = ("addbmm", "bilinear", "conv_tbc")
_CONVOLUTIONS = op_set("""
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
""")


def kind_of(op: Op, args: Args, kwargs: Kwargs, floats: list[Tensor]) -> Kind:
    """Return the kind of this call. It is never `COPY`."""
    if op.kind is Kind.COPY:
        has_sum = wants_gradient(floats) and _reads_twice(op, args, kwargs)
        return Kind.SUM if has_sum else Kind.STOCK
    if op.kind is Kind.MOVE and op.name in ("index_put", "put", "scatter"):
        sums = argument(op.name, op.func, args, kwargs, "accumulate") or kwargs.get("reduce")
        return Kind.SUM if sums else Kind.MOVE
    if op.name in ("coalesce", "to_dense"):
        return Kind.SUM if floats[0].is_sparse and not floats[0].is_coalesced() else Kind.STOCK
    if op.kind is Kind.PRODUCT and (op.name in _ADD_PRODUCTS or any(map(_is_sparse, floats))):
        return Kind.SUM
    if op.name in _CONVOLUTIONS and wants_gradient(floats) and _is_narrow(op, args, kwargs):
        return Kind.UNSOUND
    return op.kind


def needs_float64(op: Op, args: Args, kwargs: Kwargs, source: Tensor) -> bool:
    """Tell whether the stock float32 kernel's own error would show in a half result."""
    if op.name == "logcumsumexp":  # Its derivatives subtract large logarithms.
        return source.is_cpu or source.is_cuda
    if op.name not in _ADD_IN_ORDER or not source.is_cpu or source.numel() <= _LONGEST_IN_ORDER:
        return False
    dims = _numbers(argument(op.name, op.func, args, kwargs, "dim"))
    sizes = [source.shape[dim] for dim in dims if -source.dim() <= dim < source.dim()]
    return not sizes or math.prod(sizes) > _LONGEST_IN_ORDER


def wants_gradient(floats: list[Tensor]) -> bool:
    """Tell whether a gradient may flow back to these tensors."""
    # Under `vmap` inside `grad`, `requires_grad` is false although one will.
    return torch.is_grad_enabled() and (
        any(tensor.requires_grad for tensor in floats) or _torch.is_transforming()
    )


def _reads_twice(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Tell whether an element may reach the result more than once. If not, nothing is summed."""
    find = functools.partial(argument, op.name, op.func, args, kwargs)
    if op.name == "getitem":
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        return not all(map(_is_unique, parts))
    if op.name == "pad":
        return find("mode") != "constant"
    if op.name in ("max", "min", "median", "nanmedian"):
        return len(args) + len(kwargs) == 1  # Only the whole-tensor form shares among ties.
    if op.name in ("gather", "take_along_dim"):
        source = args[0] if args else kwargs.get("input")
        index, dim = find("index" if op.name == "gather" else "indices"), find("dim")
        if isinstance(source, Tensor) and isinstance(index, Tensor) and isinstance(dim, int):
            is_one = -index.dim() <= dim < index.dim() and index.shape[dim] == 1
            return not (is_one and all(map(operator.le, index.shape, source.shape)))
    if op.name.startswith("max_pool"):
        if op.name != "max_pool3d" and args and args[0].is_cuda:
            return False  # That kernel sums in float32.
        size, stride, dilation = map(_numbers, map(find, ("kernel_size", "stride", "dilation")))
        return bool(stride) and min(stride) <= (max(size) - 1) * max(dilation, default=1)
    return True


def _is_narrow(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Tell whether a convolution's image may be narrower than its stride, on the CPU.

    The bfloat16 kernel then reads stray memory into the weight's gradient.
    """
    find = functools.partial(argument, op.name, op.func, args, kwargs)
    input = args[0] if args else find("input")
    if not (input.is_cpu and input.dim()) or input.is_nested or type(input.shape[-1]) is not int:
        return False
    width, stride = input.shape[-1], (_numbers(find("stride")) or [1])[-1]
    if not stride > 1:
        return False
    if "transpose" in op.name or (op.name == "convolution" and find("transposed")):
        # Its image is its result, which is wider than this.
        width = (width - 1) * stride - 2 * (_numbers(find("padding")) or [0])[-1]
    return bool(width < stride)


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout not in (torch.strided, torch.jagged)


def _is_unique(part: Any) -> bool:
    if isinstance(part, Tensor):
        return part.dtype == torch.bool or not part.dim()
    return part is None or part is ... or isinstance(part, int | slice)


def _numbers(value: Any) -> Sequence[int]:
    return () if value is None else value if isinstance(value, Sequence) else (value,)
