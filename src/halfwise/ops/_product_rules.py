"""When a product is not half, or not PyTorch's own; and the shortcut for when it is both."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from halfwise._compat import torch_dispatch, torch_kernels, torch_tensors
from halfwise.ops._few_rows import multiply_few
from halfwise.ops._floats import as_numbers, half_type, wants_gradient
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Floats, Op, provides
from halfwise.ops._products import cpu_multiplies, most_for_stock, streams_weight
from halfwise.ops._shortcuts import plain_rule
from halfwise.policy import Args, Kind, Kwargs

_CONVOLUTIONS = (
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution"
)
_MATRIX_PRODUCTS = """
    linear matmul mm bmm mv addmm addmv baddbmm einsum tensordot inner chain_matmul linalg_multi_dot
"""
# These add one matrix product after another into a half result.
_ADD_PRODUCTS = "addbmm bilinear conv_tbc"
# Products that add a bias, with the name of their input.
_LAYERS = {"linear": "input", "addmm": "mat1", "baddbmm": "batch1"}
_PLAIN = frozenset({Tensor, nn.Parameter})
_ANY_SIZE = -1


@provides("handler", "linear addmm matmul mm bmm conv1d conv2d conv3d")
def _handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """Cast the weight, and leave the rest to torch's autocast, which has our rule for these."""
    if plain_rule(general) != "half" or op.in_place:
        return otherwise
    func, keeps, first = op.func, general.settings.keeps_copies, int(op.name == "addmm")
    is_layer = op.name not in ("matmul", "mm", "bmm")
    is_convolution = op.name.startswith("conv")
    may_stream = is_layer and not is_convolution
    default_rule = _convolution_rule if is_convolution else _default_rule

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        if kwargs or len(args) < first + 2:
            return otherwise(args, kwargs, context)
        if may_stream and not torch.is_grad_enabled():
            result = with_few_rows(args, context)
            if result is not NotImplemented:
                return result
        # A weight that is read once needs no copy to share, so autocast can cast it too.
        if is_layer and (most := context.read_once.pop(id(args[first + 1]), 0)):
            left = args[first]
            if (
                type(left) is Tensor
                and (left.is_cuda if most == _ANY_SIZE else left.is_cpu and left.numel() < most)
                # The read that was noted may have been in another block, or outside a transform.
                and (most == _ANY_SIZE or torch.get_autocast_dtype("cpu") is torch.bfloat16)
                and not torch_tensors.is_transforming()
                and left.layout is torch.strided
                and not torch.is_autocast_cache_enabled()
                and not (first and type(args[0]) is not nn.Parameter)
                and not (is_convolution and most != _ANY_SIZE and _may_be_unsound(left, args[3:4]))
            ):
                if context.shared and id(left) in context.shared:
                    args = with_shared_input(args, context)
                try:
                    return func(*args)
                except RuntimeError:  # Autocast leaves float64 alone, and is off in an island.
                    pass
        return checked(args, kwargs, context)

    def checked(args: Args, kwargs: Kwargs, context: Context) -> Any:
        left, right = args[first], args[first + 1]
        bias = args[0] if first else args[2] if len(args) > 2 else None
        if (
            type(left) is not Tensor
            or torch_tensors.is_watched()
            or type(right) not in _PLAIN
            or left is right
            or left.layout is not torch.strided
            or right.layout is not torch.strided
            or left.is_nested
            or type(torch_tensors.viewed(left)) is nn.Parameter
            or (half := half_type(left)) is None
            or (left.dtype is not half and left.dtype is not torch.float32)
            or (right.dtype is not half and right.dtype is not torch.float32)
            # Any other addend may be a mask.
            or not (bias is None or (type(bias) is nn.Parameter and bias.dtype is torch.float32))
            # With its cache on, autocast would sum a bias's gradients in half.
            or torch.is_autocast_cache_enabled()
            or default_rule(op, args, kwargs, [left, right])
        ):
            return otherwise(args, kwargs, context)
        most = _ANY_SIZE
        if not left.is_cuda:
            # On the CPU, every weight's range is checked as it is cast to float16.
            is_served = left.is_cpu and half is torch.bfloat16
            most = most_for_stock(op.name, right, half) if is_served else 0
            if left.numel() >= most:
                return otherwise(args, kwargs, context)
            if is_convolution and _may_be_unsound(left, args[3:4]):
                return otherwise(args, kwargs, context)
        if right.dtype is not half:
            # With one channel, the rule depends on the input's type too.
            if is_layer and type(right) is nn.Parameter and 1 not in right.shape[:2]:
                context.note_read(right, most)
            if (right := context.narrow(right, half, keeps)) is None:
                return otherwise(args, kwargs, context)
            args = (*args[: first + 1], right, *args[first + 2 :])
        if context.shared and id(left) in context.shared:
            args = with_shared_input(args, context)
        if bias is not None and not torch.is_grad_enabled() and context.holds_copies():
            # Only the CPU's float16 refuses a weight, and that does not come this way.
            at = 0 if first else 2
            args = (*args[:at], context.narrow(bias, half, keeps), *args[at + 1 :])
        return func(*args)

    def with_few_rows(args: Args, context: Context) -> Any:
        left, right = args[first], args[first + 1]
        bias = args[0] if first else args[2] if len(args) > 2 else None
        if not (
            type(left) is Tensor
            and isinstance(right, Tensor)
            and streams_weight(left, right, not first)
            and (half := half_type(left))
            and {left.dtype, right.dtype} <= {half, torch.float32}
            and (bias is None or (type(bias) is nn.Parameter and bias.dtype is right.dtype))
        ):
            return NotImplemented
        if right.dtype is not half:
            is_noted = half is torch.bfloat16 and type(right) is nn.Parameter
            if is_noted and context.read_once.pop(id(right), 0):
                right = right.to(dtype=half)  # This copy is freed at once.
            else:
                if is_noted and not context.holds_copies() and 1 not in right.shape:
                    context.note_read(right, most_for_stock(op.name, right, half))
                right = context.narrow(right, half, keeps)
            if bias is not None and (bias := context.narrow(bias, half, keeps)) is None:
                return NotImplemented
        return NotImplemented if right is None else multiply_few(left, right, bias, not first)

    def with_shared_input(args: Args, context: Context) -> Args:
        if (half := half_type(args[first])) is None:
            return args
        return *args[:first], context.shared.read(args[first], half), *args[first + 1 :]

    return handler


def _may_be_unsound(input: Tensor, stride: Args) -> bool:
    """Without oneDNN, the CPU sums a convolution's gradients in half. See `_is_narrow` too."""
    steps = stride and stride[0]
    last = steps[-1] if isinstance(steps, (tuple, list)) and steps else steps or 1
    return input.ndim < 1 or input.shape[-1] < last or not torch_kernels.uses_onednn()


@provides("widens", _MATRIX_PRODUCTS, _CONVOLUTIONS, _ADD_PRODUCTS)
def _widens(op: Op, tensor: Tensor) -> bool:
    return tensor.is_cpu and not cpu_multiplies(tensor.dtype)


@provides("kind_for", _MATRIX_PRODUCTS)
def _kind(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    """A sparse product adds one row after another into a half result."""
    is_dense = all(tensor.layout in (torch.strided, torch.jagged) for tensor in floats)
    return Kind.PRODUCT if is_dense else Kind.SUM


@provides("kind_for", _ADD_PRODUCTS)
def _summing_kind(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    return Kind.SUM


@provides("kind_for", _CONVOLUTIONS)
def _convolution_kind(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> Kind:
    kind = _kind(op, args, kwargs, floats)
    is_unsound = kind is Kind.PRODUCT and wants_gradient(floats) and _is_narrow(op, args, kwargs)
    return Kind.UNSOUND if is_unsound else kind


def _is_narrow(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Tell whether a convolution's image may be narrower than its stride, on the CPU.

    In PyTorch 2.13, oneDNN's bfloat16 kernel then reads stray memory into the weight's gradient.
    """
    find = functools.partial(op.argument, args, kwargs)
    input = args[0] if args else find("input")
    if not (input.is_cpu and input.dim()) or input.is_nested or type(input.shape[-1]) is not int:
        return False
    width, stride = input.shape[-1], (as_numbers(find("stride")) or [1])[-1]
    if not stride > 1:
        return False
    if "transpose" in op.name or (op.name == "convolution" and find("transposed")):
        # Its image is its result, which is wider than this.
        width = (width - 1) * stride - 2 * (as_numbers(find("padding")) or [0])[-1]
    return bool(width < stride)


@provides("rule_for", _MATRIX_PRODUCTS)
def _default_rule(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> str | None:
    if op.name not in _LAYERS and torch_dispatch.is_called_by_solver():
        return "float32"
    if not is_outer_product(op, args, kwargs, floats):
        return None
    if op.name not in _LAYERS:
        return "follow"
    return None if op.is_narrow else "float32"


@provides("rule_for", _CONVOLUTIONS)
def _convolution_rule(op: Op, args: Args, kwargs: Kwargs, floats: Floats) -> str | None:
    """A fixed filter over single channels is a window or a derivative, and not a layer.

    Code that uses one, as SSIM does, goes on to subtract its results.
    """
    weight: Any = args[1] if len(args) > 1 else kwargs.get("weight")
    if not isinstance(weight, Tensor) or weight.ndim < 3 or weight.shape[1] != 1:
        return None
    is_outer = weight.numel() == weight.shape[0] and "transpose" not in op.name
    is_fixed = not (weight.requires_grad or torch_tensors.is_transforming())
    is_wide = (args[0] if args else kwargs["input"]).dtype == torch.float32
    return "float32" if is_wide and (is_outer or is_fixed) and not op.is_narrow else None


def is_outer_product(op: Op, args: Args, kwargs: Kwargs, floats: list[Tensor]) -> bool:
    """Tell whether each element of a product has one term. Half would only cost it digits."""
    if op.name in _LAYERS:
        place = int(op.name != "linear")
        source = args[place] if len(args) > place else op.argument(args, kwargs, _LAYERS[op.name])
        # An input that is half already has no digits left to lose.
        return _is_dense(source) and source.shape[-1:] == (1,) and source.dtype == torch.float32
    if op.name in ("matmul", "mm", "bmm", "inner"):
        position = -1 if op.func is Tensor.__rmatmul__ else 0
        left: Any = args[position] if args else kwargs.get("input")
        return _is_dense(left, *floats) and left.shape[-1:] == (1,)
    if op.name == "tensordot":
        dims = op.argument(args, kwargs, "dims")
        if isinstance(dims, int):
            return 0 <= dims <= floats[0].dim() and floats[0].shape[::-1][:dims] == (1,) * dims
        return isinstance(dims, list | tuple) and not any(isinstance(d, int) or d for d in dims)
    if op.name == "einsum" and args and isinstance(args[0], str):
        places = _summed(args[0])
        return not places or (
            _is_dense(*floats)
            and all(at < len(floats) and floats[at].shape[dim:][:1] == (1,) for at, dim in places)
        )
    return False


@functools.lru_cache(maxsize=1024)
def _summed(equation: str) -> list[tuple[int, int]]:
    """Return the operand and dimension of each subscript that an einsum sums over."""
    inputs, arrow, output = "".join(equation.split()).partition("->")
    places = []
    for at, term in enumerate(inputs.split(",")):
        before, _, after = term.partition("...")
        for dim, letter in (*enumerate(before), *enumerate(after, -len(after))):
            if letter not in output if arrow else inputs.count(letter) > 1:
                places.append((at, dim))
    return places


def _is_dense(*values: Any) -> bool:
    return all(isinstance(value, Tensor) and not value.is_nested for value in values)
