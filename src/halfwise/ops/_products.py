"""Matrix products on the CPU.

Without arithmetic for the half type, our kernel widens, sums in float32 and rounds once, which is
what a tensor core does. With it, only large ones come here: for huge pages, a fused bias, and
gradients that skip rows of zeros.
"""

import math
import os
from typing import Any

import torch
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_dispatch, torch_kernels, torch_tensors
from halfwise._core import is_set
from halfwise.kernels.product import has_kernel, rounded_product
from halfwise.ops._few_rows import has_few_rows, multiply_few
from halfwise.ops._floats import HALVES, wants_gradient
from halfwise.ops._huge_pages import LARGE
from halfwise.ops._op import implements
from halfwise.ops._rerun import needs_rerun
from halfwise.policy import choose

# Factors of up to this size are widened whole.
_MOST_WIDENED = 1024

# From this many results on, a fused bias saves more than this module's Python costs.
_LEAST_WITH_BIAS = 1 << 18

_MOST_EMULATED = 1 << 21  # The product of the factors' sizes.
_ROW_STEP = 16
_VARIABLE = "HALFWISE_CPU_PRODUCTS"
_has_variable = is_set(_VARIABLE)


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Tell whether products in `dtype` go to the CPU's stock half kernels."""
    setting = _setting()
    if setting != "auto":
        return setting == "stock"
    return torch_kernels.cpu_multiplies(dtype) and torch_kernels.uses_onednn()


def has_half_products(dtype: torch.dtype) -> bool:
    """Tell whether the CPU multiplies `dtype` with no float32 copy, by either kernel."""
    return cpu_multiplies(dtype) or has_kernel()


def most_for_stock(op: str, weight: Tensor, half: torch.dtype) -> int:
    """Return the size of input from which the CPU has something to gain from code of ours."""
    size = weight.numel()
    if not 0 < size < LARGE or weight.ndim < 2:
        return 0
    if not cpu_multiplies(half):
        # oneDNN sums in float32 even where it emulates the type, which on a tiny product is quick.
        emulates = torch_kernels.onednn_takes(half) and torch_kernels.uses_onednn()
        is_tiny = emulates and _setting() == "auto" and kernels.is_tiny(size)
        return _MOST_EMULATED // size if is_tiny else 0
    if op.startswith("conv"):
        return LARGE
    depth = weight.shape[-1 if op == "linear" else -2]
    return min(_LEAST_WITH_BIAS * depth * depth // size, LARGE)


def _setting() -> str:
    text = os.environ[_VARIABLE] if _has_variable() else ""
    return choose(_VARIABLE, text, ("auto", "stock", "widened")) if text else "auto"


@implements(torch.nn.functional.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """`F.linear`, or `NotImplemented`."""
    return _layer(input, weight, bias, flips=True)


@implements(torch.matmul, Tensor.matmul)
def matmul(*args: Any, **kwargs: Any) -> Any:
    """`torch.matmul`, or `NotImplemented`."""
    return _served(*args, None) if len(args) == 2 and not kwargs else NotImplemented


@implements(torch.mm, Tensor.mm)
def mm(*args: Any, **kwargs: Any) -> Any:
    """`torch.mm`, or `NotImplemented`."""
    return matmul(*args, **kwargs) if args and args[0].dim() == 2 else NotImplemented


@implements(torch.addmm, Tensor.addmm)
def addmm(*args: Any, **kwargs: Any) -> Any:
    """`torch.addmm`, or `NotImplemented`."""
    if len(args) != 3 or kwargs or not all(isinstance(arg, Tensor) for arg in args):
        return NotImplemented
    bias, left, right = args
    return _layer(left, right, bias, flips=False) if left.dim() == 2 else NotImplemented


def streams_weight(left: Tensor, right: Tensor, flips: bool) -> bool:
    """Tell whether a layer's product is one for `multiply_few`."""
    return has_few_rows(left, right, flips) and _setting() == "auto"


def _layer(left: Tensor, right: Tensor, bias: Tensor | None, flips: bool) -> Any:
    is_alike = not torch.is_grad_enabled() and left.dtype == right.dtype
    if is_alike and streams_weight(left, right, flips):
        result = multiply_few(left, right, bias, flips)
        if result is not NotImplemented:
            return result
    return _served(left, right, bias, flips)


def _served(left: Tensor, right: Tensor, bias: Tensor | None, flips: bool = False) -> Any:
    """Return `left @ right + bias`, or `NotImplemented`. If `flips`, `right` is transposed."""
    is_eager = left.is_cpu and torch_tensors.is_ordinary(left, right, bias)
    if not (is_eager or _is_for_graph(left, right, bias)):
        return NotImplemented
    shape, dtype = left.shape, left.dtype
    if len(shape) < 2 or right.dim() != 2:
        return NotImplemented
    depth, columns = right.shape[:: -1 if flips else 1]
    size = math.prod(shape) if is_eager else torch_tensors.likely_size(left)
    weights = depth * columns
    if not (
        shape[-1] == depth
        and size
        and columns
        and max(size, weights) > _MOST_WIDENED
        and right.is_cpu
        and right.dtype == dtype
        and (bias is None or (bias.shape, bias.dtype, bias.is_cpu) == ((columns,), dtype, True))
    ):
        return NotImplemented
    results = size // depth * columns
    if max(weights, results) >= LARGE or not cpu_multiplies(dtype):
        return (_Product if is_eager else _TracedProduct).apply(left, right, bias, flips)
    if bias is not None and results >= _LEAST_WITH_BIAS and torch_kernels.fuses_bias(right):
        return (_Linear if is_eager else _TracedProduct).apply(left, right, bias, flips)
    return NotImplemented


def _is_for_graph(left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    """Outside training, Inductor can do more with the stock op, such as packing its weight."""
    return (
        left.is_cpu
        and torch_tensors.is_compiled(left, right, bias)
        and type(right.numel()) is int
        and wants_gradient([left, right])
        and has_half_products(left.dtype)
    )


class _Linear(torch.autograd.Function):
    """`_Product` with the stock op's bits, but without its copy of the bias into each row.

    After a large product, Python runs from a cold cache. So this does as little as it can.
    """

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor, flips: bool) -> Tensor:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(left if needs[1] else None, right if needs[0] else None)
        ctx.flips = flips
        return torch_kernels.fused_linear(left, right if flips else right.t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        *batch, columns = grad.shape
        rows = grad.reshape(-1, columns)
        grad_left = grad_right = None
        with torch_dispatch.without_autocast():
            grad_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
            if right is not None:
                grad_left = rows.mm(right if ctx.flips else right.t()).view(*batch, -1)
            if left is not None:
                left = left.flatten(0, -2)
                grad_right = rows.t().mm(left) if ctx.flips else left.t().mm(rows)
        return grad_left, grad_right, grad_bias, None


class _Product(torch.autograd.Function):
    """left (..., K) @ right (K, N) + bias (N). If `flips`, `right` is given as (N, K)."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None, flips: bool) -> Tensor:
        needs_left, needs_right, *_ = ctx.needs_input_grad
        ctx.save_for_backward(left if needs_right else None, right if needs_left else None)
        ctx.flips, right = flips, right.t() if flips else right
        ctx.is_large = right.numel() >= LARGE
        ctx.right_is_transposed = right.stride(0) == 1 and right.stride(1) != 1
        return _multiply(left, right, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        options = ctx.flips, ctx.right_is_transposed, ctx.needs_input_grad[2]
        return *_gradients(
            grad, left, right, *options, ctx.is_large and not needs_rerun(grad)
        ), None


class _TracedProduct(torch.autograd.Function):
    """`_Product` and `_Linear` in a compiled graph."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None, flips: bool) -> Tensor:
        needs_left, needs_right, needs_bias, _ = ctx.needs_input_grad
        ctx.save_for_backward(left if needs_right else None, right if needs_left else None)
        matrix = right.t() if flips else right
        ctx.options = flips, matrix.stride(0) == 1 and matrix.stride(1) != 1, needs_bias
        ctx.is_large = right.numel() >= LARGE
        return product_forward(left, matrix, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.is_large:
            return *_gradients(grad, *ctx.saved_tensors, *ctx.options), None
        grads = product_backward(grad, *ctx.saved_tensors, *ctx.options)
        return *(
            g if need else None for g, need in zip(grads, ctx.needs_input_grad[:3], strict=True)
        ), None


@kernels.graph_op(lambda left, right, _: left.new_empty((*left.shape[:-1], right.shape[1])))
def product_forward(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Return `left @ right + bias`, as an eager call would."""
    with torch_dispatch.without_autocast():
        is_small = max(right.numel(), left.numel() // len(right) * right.shape[1]) < LARGE
        if bias is not None and is_small and cpu_multiplies(left.dtype):
            return torch_kernels.fused_linear(left, right.t(), bias)
        return _multiply(left, right, bias)


def _fake_gradients(
    grad: Tensor, left: Any, right: Any, flips: bool, transposed: bool, needs_bias: bool
) -> tuple[Tensor, Tensor, Tensor]:
    columns, by_right = grad.shape[-1], grad.new_empty(0)
    if left is not None:
        by_right = grad.new_empty((left.shape[-1], columns)[:: -1 if transposed else 1])
        by_right = by_right if transposed == flips else by_right.t()
    by_left = grad.new_empty(0 if right is None else (*grad.shape[:-1], right.shape[flips]))
    return by_left, by_right, grad.new_empty(columns if needs_bias else 0)


@kernels.graph_op(_fake_gradients)
def product_backward(
    grad: Tensor,
    left: Tensor | None,
    right: Tensor | None,
    flips: bool,
    transposed: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a large product's gradients. A graph itself could not skip the rows of zeros."""
    grads = _gradients(grad, left, right, flips, transposed, needs_bias, True)
    by_left, by_right, by_bias = (grad.new_empty(0) if each is None else each for each in grads)
    return by_left, by_right, by_bias


def _gradients(
    grad: Tensor,
    left: Tensor | None,
    right: Tensor | None,
    flips: bool,
    transposed: bool,
    needs_bias: bool,
    skips: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Each factor is given if the other needs a gradient. `transposed` is the right's layout."""
    rows = grad.reshape(-1, grad.shape[-1])
    grad_left = grad_right = grad_bias = None
    with torch_dispatch.without_autocast():
        live = _live_rows(rows) if skips else None
        rows = rows if live is None else rows.index_select(0, live)
        if needs_bias:  # First, while the gradient is in the cache.
            grad_bias = rows.sum(0)
        if right is not None:
            right = right if flips else right.t()
            if live is None:
                grad_left = product(rows, right).view(*grad.shape[:-1], -1)
            else:
                grad_left = grad.new_zeros((*grad.shape[:-1], right.shape[1]))
                grad_left.flatten(0, -2).index_copy_(0, live, product(rows, right))
        if left is not None:
            left = left.flatten(0, -2)
            left = left if live is None else left.index_select(0, live)
            # Autograd keeps a gradient without a copy only in its weight's layout, and adds
            # a tied weight's other gradient to it in place only if it is not a view.
            grad_right = product(rows.t(), left) if transposed else product(left.t(), rows)
            grad_right = grad_right if transposed == flips else grad_right.t()
    return grad_left, grad_right, grad_bias


def _live_rows(rows: Tensor) -> Tensor | None:
    """Return indices that include every row that is not all zeros, if they are much fewer than all.

    A loss gives such rows to the tokens that it ignores: 85% of a masked language model's.
    """
    if not kernels.readable(rows) or rows[:, 0].count_nonzero() > len(rows) * 3 // 4:
        return None
    bits = rows.view(torch.int16)
    is_dead = (bits.amax(1) | bits.amin(1)) == 0
    # PyTorch compiles a kernel for each new shape, so there should be few.
    count = (int((~is_dead).sum()) // _ROW_STEP + 1) * _ROW_STEP
    return is_dead.argsort(stable=True)[:count] if count < len(rows) else None


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return the product of two matrices, rounded once, by the kernel that suits this CPU."""
    if left.dtype in HALVES and torch_tensors.is_ordinary(left, right):
        if len(left) * right.shape[1] < LARGE and cpu_multiplies(left.dtype):
            return torch.mm(left, right)
        return _Product.apply(left, right, None, False)
    if left.dtype in HALVES and torch_tensors.is_compiled(left, right):
        if cpu_multiplies(left.dtype):
            return torch.mm(left, right)
        return product_forward(left, right, None)
    return (left.float() @ right.float()).to(left.dtype)


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if not cpu_multiplies(left.dtype):
        return rounded_product(left, right, bias)
    output = kernels.empty((*left.shape[:-1], right.shape[1]), left.dtype)
    if bias is None:
        torch.mm(left.flatten(0, -2), right, out=output.flatten(0, -2))
    else:
        torch.addmm(bias, left.flatten(0, -2), right, out=output.flatten(0, -2))
    return output
