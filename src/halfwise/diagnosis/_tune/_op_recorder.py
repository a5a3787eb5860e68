"""Recording which ops a run calls, in which modules, and how large their values get."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfwise._compat import torch_dispatch, torch_tensors
from halfwise._core import PrecisionError
from halfwise.ops import HALVES, Op, describe, eight_bit_layer, float_tensors, is_outer_product
from halfwise.policy import Args, Kind, Kwargs
from halfwise.runtime import current_scope

# The path of the ops in the loss function, which no module rule reaches.
LOSS = "<loss>"

_MAY_ADD_A_MASK = ("baddbmm", "addbmm", "scaled_dot_product_attention")


class Site(NamedTuple):
    """All the calls of one op in one module's own code."""

    path: str
    op: str


@dataclasses.dataclass
class CallRecord:
    """What one call of an op did."""

    is_half: bool
    is_product: bool = False
    work: float = 0.0  # multiplications, in a product
    size: int = 0  # elements of the result
    peak: float = 0.0  # the largest value that it would hold in half
    operand_peak: float = 0.0  # the same for a wide product
    had_large_input: bool = False  # an input was already over half of `peak`
    suits_eight_bits: bool = False


class OpRecorder(TorchFunctionMode):
    """Records calls under a policy. Without `sizes`, it notes only which give half results."""

    def __init__(self, sizes: bool) -> None:
        self.calls: dict[tuple[int, Site], list[CallRecord]] = collections.defaultdict(list)
        self.example = 0
        self.is_in_loss = False
        self.refused: str | None = None  # the op at which a strict policy raised
        self._sizes = sizes
        self._inner: list[CallRecord] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        op, kwargs = describe(func), kwargs or {}
        if op.kind is Kind.UNTOUCHED:
            return func(*args, **kwargs)
        if op.kind is Kind.COMPOSITE and self._sizes and self._inner is None:
            return self._composite(op, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except PrecisionError:
            self.refused = op.name
            raise
        with torch_dispatch.without_modes(), torch_dispatch.without_autocast(), torch.no_grad():
            inputs, outputs = float_tensors((*args, *kwargs.values())), float_tensors([result])
            if inputs:
                call = CallRecord(any(tensor.dtype in HALVES for tensor in outputs))
                if self._sizes and outputs and torch_tensors.is_ordinary(*inputs, *outputs):
                    call.is_product = op.rule == "half" and not is_outer_product(
                        op, args, kwargs, inputs
                    )
                    call.suits_eight_bits = eight_bit_layer(op, args, kwargs) is not None
                    _measure(call, op, inputs, outputs)
                self._note(op, call)
        return result

    def _composite(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Count what happens inside such an op as one call, since one rule covers it."""
        inner = self._inner = []
        try:
            with self:
                result = torch_dispatch.body_of(op.func)(*args, **kwargs)
        finally:
            self._inner = None
        work, size = sum(call.work for call in inner), sum(call.size for call in inner)
        peak = max((call.peak for call in inner if call.is_product), default=0.0)
        suits = any(call.suits_eight_bits for call in inner)
        self._note(op, CallRecord(False, False, work, size, peak, suits_eight_bits=suits))
        return result

    def _note(self, op: Op, call: CallRecord) -> None:
        if self._inner is not None:
            self._inner.append(call)
        elif scope := current_scope():
            path = LOSS if self.is_in_loss else scope.located().path
            self.calls[self.example, Site(path, op.name)].append(call)


def _measure(call: CallRecord, op: Op, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    call.size = sum(tensor.numel() for tensor in outputs)
    if op.kind in (Kind.MOVE, Kind.COPY):
        return
    # A weight is the same on unseen inputs, and a mask is meant to be hugely negative.
    varying = [tensor for tensor in inputs if not isinstance(tensor, nn.Parameter)]
    is_signed = op.name not in _MAY_ADD_A_MASK if call.is_product else _is_two_factors(op, varying)
    call.peak = _peak(outputs, is_signed)
    if call.is_product:
        call.work = _work(op, inputs, outputs[0])
        call.operand_peak = _peak(varying, is_signed)
        call.peak = max(call.peak, call.operand_peak)
    else:
        call.had_large_input = _peak(varying, is_signed) > call.peak / 2


def _is_two_factors(op: Op, tensors: list[Tensor]) -> bool:
    return op.name == "mul" and sum(tensor.dim() > 0 for tensor in tensors) == 2


def _peak(tensors: list[Tensor], is_signed: bool) -> float:
    peak = 0.0
    for tensor in tensors:
        if tensor.numel():
            low, high = map(float, tensor.aminmax())
            if not math.isfinite(high - low):
                low, high = map(float, tensor.nan_to_num(0, 0, 0).aminmax())
            peak = max(peak, high, -low if is_signed else 0.0)
    return peak


def _work(op: Op, inputs: list[Tensor], output: Tensor) -> float:
    """Estimate a product's multiplications."""
    if op.name.startswith("conv"):
        return output.numel() * math.prod(inputs[1].shape[1:])
    if op.name == "scaled_dot_product_attention":
        return 2 * output.numel() * inputs[1].shape[-2]
    if op.name.startswith(("lstm", "gru", "rnn")):
        weights = sum(tensor.numel() for tensor in inputs[1:] if tensor.dim() == 2)
        return math.prod(output.shape[:-1]) * weights
    left = inputs[-2] if "add" in op.name and len(inputs) > 1 else inputs[0]
    return output.numel() * math.prod(left.shape[-1:])
