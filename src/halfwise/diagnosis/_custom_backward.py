"""Checking that a custom function's backward passes the loss scale on.

Its ops run again on the true incoming gradients. Its results must be those, times the scale.
"""

import dis
import functools
import inspect
import itertools
import math
import weakref
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_autograd
from halfwise.diagnosis import _measure
from halfwise.diagnosis._ops import OpCall, floats, is_examinable
from halfwise.diagnosis._rerun import rerun, results
from halfwise.diagnosis._twins import Twins

_MOST_ERROR = 0.1
# Reading these tells nothing of a gradient's values.
_METADATA = ("shape", "size", "dtype", "device", "ndim", "dim", "numel")
# A kernel that the audit cannot see may go on to write into what these make.
_BUFFERS = ("zeros", "zeros_like", "new_zeros", "zero")
_CONSTANTS = ("ones_like", "full_like", "new_ones", "new_full")


class CustomBackward:
    """One run of one node."""

    def __init__(self, node: Any, grads: tuple[Any, ...], scale: float) -> None:
        self.node, self._scale = node, scale
        self._true: Twins[bool] = Twins()
        # The storages that were computed here, from nothing that may hide the gradient.
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._hidden: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_read = False
        self._is_known = all(g is None or is_examinable(g) for g in grads)
        for grad in floats(grads):
            # An expanded gradient is filled by way of its block, which has each value once.
            whole = grad.as_strided((grad.untyped_storage().nbytes() // grad.itemsize,), (1,), 0)
            self._true.keep(
                whole, whole.to(torch.promote_types(grad.dtype, torch.float32)) / scale, True
            )
            self._is_known &= _measure.is_finite(grad)

    def give_up(self) -> None:
        self._is_known = False

    def hide(self, returned: Any) -> None:
        for tensor in floats([returned]):
            self._hidden.add(tensor.untyped_storage())

    def before(self, call: OpCall) -> list[Any] | None:
        """Return a call's results from the true gradients, if it reads any."""
        if call.op.name in _CONSTANTS:
            self._is_read |= any(map(self._true.note, floats(call.args)))
        if not self._is_known or not any(map(self._true.note, call.inputs)):
            return None
        self._is_read = True
        true = rerun(call, torch.float32, self._true.values)
        # Once a gradient is a Python number, nothing tells where it goes.
        self._is_known = true is not None and all(isinstance(t, Tensor | None) for t in true)
        return true

    def after(self, call: OpCall, true: list[Any] | None, returned: Any) -> None:
        is_hidden = call.op.name in _BUFFERS or any(
            tensor.untyped_storage() in self._hidden for tensor in call.inputs
        )
        for tensor, values in itertools.zip_longest(results(call, returned), true or ()):
            if not is_examinable(tensor):
                continue
            if is_examinable(values) and values.shape == tensor.shape:
                self._true.keep(tensor, values, True)
                self._is_known &= bool(self._true.note(tensor))
            elif self._true.note(tensor):
                self._true.keep(tensor, tensor.float(), True)
            (self._hidden if is_hidden else self._made).add(tensor.untyped_storage())

    def error(self, outputs: tuple[Any, ...]) -> tuple[float, bool] | None:
        """Return how far off a result is once unscaled, and whether it has no scale at all."""
        is_unread = never_reads_gradient(torch_autograd.function_of(self.node))
        is_seen = self._is_read or any(map(self._true.note, floats(outputs)))
        for tensor in floats(outputs):
            storage, peak = tensor.untyped_storage(), _measure.peak(tensor)
            if not 0 < peak < math.inf:
                continue
            if is_unread:
                return abs(1 - 1 / self._scale), True
            if not self._is_known or storage in self._hidden:
                continue
            if not self._true.note(tensor):
                if is_seen and storage in self._made:
                    return abs(1 - 1 / self._scale), True
            elif peak > 64 * torch.finfo(tensor.dtype).tiny:
                error = _measure.error(tensor.float() / self._scale, self._true.values(tensor))
                if _MOST_ERROR < error < math.inf:
                    return error, False
        return None


@functools.cache
def _uses_gradient(code: Any) -> bool:
    names = set(code.co_varnames[1 : code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)])
    if not names or not names.isdisjoint(code.co_cellvars) or "locals" in code.co_names:
        return True
    for step, after in itertools.pairwise(dis.get_instructions(code)):
        if "LOAD_FAST" in step.opname:
            # From Python 3.13, one instruction may load two variables.
            *others, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            is_metadata = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _METADATA
            if not names.isdisjoint(others) or (last in names and not is_metadata):
                return True
    return False


def never_reads_gradient(function: Any) -> bool:
    """Tell whether the code of a function's backward makes no use of the values it is given.

    That no op reads them proves nothing: a Triton or C++ kernel may.
    """
    is_vjp = function.vjp is not torch.autograd.Function.vjp
    code = getattr(inspect.unwrap(function.vjp if is_vjp else function.backward), "__code__", None)
    return code is not None and not _uses_gradient(code)
