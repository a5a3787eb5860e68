"""The function mode that sees every op, and entering and leaving a scope.

A thread has at most one of these modes, however many scopes are nested. The current scope lives on
it, so code that PyTorch runs with the mode set aside, such as backward, is outside every policy.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from halfwise import _torch
from halfwise._torch_compile import break_graph, never_a_frame
from halfwise.ops._compute import warn_native
from halfwise.ops._describe import Op, describe
from halfwise.ops._floats import HALVES, float_tensors, map_call
from halfwise.policy._arguments import Args, Kwargs
from halfwise.policy._table import Kind
from halfwise.runtime._apply import apply, chosen_rule, half_type
from halfwise.runtime._constants import finite_mask, with_finite_constants
from halfwise.runtime._copies import GIVE_ADDRESS, Copies, may_write_unseen
from halfwise.runtime._flags import Flags, current_flags, flags_for, restore_flags
from halfwise.runtime._gradient_hooks import unscale_for_hooks
from halfwise.runtime._replay import Replays
from halfwise.runtime._scope import Scope

_OPS: dict[Any, Op] = {}
BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
TO_NUMPY = (Tensor.numpy, Tensor.__array__)
CONSTANT = torch.nn.init.constant_  # It hands a mode its arguments by name.


class _Mode(TorchFunctionMode):
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.replays = Replays(entered)
        self.copies = Copies()

    @never_a_frame
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_dynamo_compiling():
            from halfwise.runtime._traced import traced_op  # It is built on this module.

            return traced_op(func, args, kwargs or {})
        op = _OPS.get(func) or _OPS.setdefault(func, describe(func))
        kwargs = kwargs or {}
        self.replays.bind(self.scope)
        if op.kind is Kind.UNTOUCHED:
            result = self._untouched(op, args, kwargs)
        elif op.kind is Kind.COMPOSITE:
            result = self._composite(op, args, kwargs)
        else:
            result = apply(op, args, kwargs, self.scope, self.copies)
        if not _torch.forward_grad_enabled():
            self.replays.note(result)
        return result

    @never_a_frame
    def move_to(self, scope: Scope) -> None:
        """Change the scope, once whatever began in the present one has been tied to it."""
        try:
            self.replays.bind(self.scope)
        finally:
            self.scope = scope

    def _untouched(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if may_write_unseen(op.func):
            self.copies.forget(float_tensors((*args, *kwargs.values())), op.func in GIVE_ADDRESS)
        if op.func in BACKWARD:
            self.copies.clear()
            with _torch.without_autocast():
                return op.func(*args, **kwargs)
        if op.func in TO_NUMPY and args[0].dtype == torch.bfloat16:
            args = (args[0].float(), *args[1:])  # NumPy has no bfloat16.
        elif op.func is CONSTANT and kwargs["tensor"].dtype in HALVES:
            args, kwargs = with_finite_constants("fill", args, kwargs, kwargs["tensor"].dtype)
        elif "::" in op.name and self.scope.rules.for_op(op, args, kwargs):
            return apply(op, args, kwargs, self.scope)
        elif op.name.startswith(("quantized::", "quantized_")):  # These take only float32.
            args, kwargs = map_call(_widened, args, kwargs)
        elif op.func is Tensor.register_hook and self.scope.rules.policy.dtype == torch.float16:
            unscale_for_hooks(args[0])
        return op.func(*args, **kwargs)

    def _composite(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """Run the body of a Python op with the mode still on, so that rules reach inside it."""
        floats = float_tensors((*args, *kwargs.values()))
        half = half_type(floats[0]) if floats else None
        rule = chosen_rule(op, args, kwargs, self.scope, half)
        if kwargs.get("options") is not None:
            rule = "float32"  # Chunked `linear_cross_entropy` is one opaque op, with its own sums.
        if half == torch.float16 and rule != "float32" and floats[0].dtype != torch.float64:
            for name in {"attn_mask", "key_padding_mask"} & kwargs.keys():
                kwargs[name] = finite_mask(kwargs[name], half)
        if rule == "float32":
            args, kwargs = map_call(_widened, args, kwargs)
        # The types inside are not the user's to fix, so the body is not strict.
        scope = self.scope._replace(strict=False, rule=None if rule == "follow" else rule)
        with entered(scope, None):
            return _torch.body_of(op.func)(*args, **kwargs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def run_in(scope: Scope, op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run one op in `scope`, on a thread that has no mode."""
    if op.kind is Kind.UNTOUCHED:
        return _Mode(scope)._untouched(op, args, kwargs)
    if op.kind is Kind.COMPOSITE:
        return _Mode(scope)._composite(op, args, kwargs)
    return apply(op, args, kwargs, scope)


def mode_among(modes: list[Any]) -> _Mode | None:
    """Return the runtime's own mode, if it is one of these."""
    for mode in modes:
        if type(mode) is _Mode:
            return mode
    return None


@never_a_frame
def current_mode() -> _Mode | None:
    """Return this thread's mode, if it is in a scope."""
    if is_dynamo_compiling():  # Traced code keeps its scopes elsewhere.
        break_graph("This halfwise function runs outside the graph.")
    return mode_among(_torch.function_modes())


@never_a_frame
def current_scope() -> Scope | None:
    """Return the scope that this thread is in, if any."""
    mode = current_mode()
    return mode.scope if mode else None


class entered:
    """Run a block in `scope`, with torch's autocast set for `dtype`, or left alone for `None`.

    With `keeps_islands`, autocast stays off where it is off. Leaving twice, or after Ctrl-C has
    cut the entry short, does no harm.
    """

    __slots__ = ("_dtype", "_flags", "_keeps_islands", "_mode", "_outer", "_scope")

    @never_a_frame
    def __init__(
        self, scope: Scope, dtype: torch.dtype | None, keeps_islands: bool = False
    ) -> None:
        self._scope, self._dtype, self._keeps_islands = scope, dtype, keeps_islands
        self._mode: _Mode | None = None
        self._flags: Flags | None = None

    @never_a_frame
    def __enter__(self) -> None:
        if self._dtype is not None and self._scope.rules.policy.accumulate == "native":
            warn_native()
        mode = current_mode()
        self._outer = mode.scope if mode else None
        self._mode = mode or _Mode(self._scope)
        self._mode.replays.bind(self._outer)
        self._mode.scope = self._scope
        if self._dtype is not None:
            self._flags = current_flags()
            restore_flags(flags_for(self._dtype, self._flags, self._keeps_islands))
        if mode is None:
            self._mode.__enter__()

    @never_a_frame
    def __exit__(self, *exception: Any) -> None:
        if (mode := self._mode) is None:
            return
        try:
            mode.replays.bind(self._scope)
        finally:
            if self._outer is not None:
                mode.scope = self._outer
            elif mode in _torch.function_modes():
                mode.__exit__(None, None, None)
                mode.copies.clear()
            if self._flags:
                restore_flags(self._flags)


def without_policy(writes_weights: bool = True) -> contextlib.AbstractContextManager[None]:
    """Set the mode aside, and leave torch's autocast as it is."""
    mode = current_mode()
    if mode is None:
        return contextlib.nullcontext()
    mode.replays.bind(mode.scope)
    if writes_weights:
        mode.copies.clear()
    return _torch.without_mode(mode)


@contextlib.contextmanager
def outside_policy(writes_weights: bool = True) -> Iterator[None]:
    """Run the library's own arithmetic as written, even if the caller is under a policy."""
    with without_policy(writes_weights), _torch.without_autocast():
        yield


def in_current_scope(function: Callable[[], Any]) -> Callable[[], Any]:
    """Return `function` tied to this scope, for calling from inside `outside_policy`."""
    scope = current_scope()
    flags = current_flags()

    def call() -> Any:
        before = current_flags()
        restore_flags(flags)
        try:
            with contextlib.nullcontext() if scope is None else entered(scope, None):
                return function()
        finally:
            restore_flags(before)

    return call
