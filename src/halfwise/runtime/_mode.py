"""The function mode that sees every op, and entering and leaving a scope.

A thread has at most one of these modes, however many scopes are nested. The current scope lives on
it, so code that PyTorch runs with the mode set aside, such as backward, is outside every policy.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from halfwise import kernels
from halfwise._compat import require, torch_autograd, torch_dispatch, torch_tensors
from halfwise._compat.torch_compile import break_graph, never_a_frame
from halfwise.ops import Op, converted, warn_native
from halfwise.policy import Args, Kwargs
from halfwise.runtime import _observer
from halfwise.runtime._compiler import compiler
from halfwise.runtime._copies import Copies, is_worth_keeping
from halfwise.runtime._cublas import Float32Sums, float32_sums_in_backward
from halfwise.runtime._encoders import PaddedCall
from halfwise.runtime._flags import Flags, current_flags, flags_for, restore_flags
from halfwise.runtime._float32_products import Casts
from halfwise.runtime._gradient_hooks import running_backward
from halfwise.runtime._loss_only import Guarded, Pass
from halfwise.runtime._replay import Replays
from halfwise.runtime._results import Results
from halfwise.runtime._scope import Scope
from halfwise.runtime._strict import mixed_types
from halfwise.runtime._table import QUERY, table_for

_saved_tensor_hooks, _is_outside_function = (
    torch_autograd.top_saved_tensor_hooks,
    torch_autograd.forward_grad_enabled,
)
_NONE: dict[int, int] = {}


class Mode(TorchFunctionMode):
    """Looks each function up in its scope's table. It is also the handlers' context."""

    def __init__(self, scope: Scope) -> None:
        require("a policy")
        self.replays = Replays(entered)
        self.copies = Copies(is_block=scope.owner is None)
        self.last_input = self.copies.last_input
        self.results = Results()
        self.casts = Casts()
        self.loss_only: Pass | None = None
        self.padded_calls: list[PaddedCall] = []
        self.shared = self.copies.shared
        self.holds_copies = self.copies.holds
        self.narrow: Callable[..., Tensor | None] = self.copies.read
        self.set_scope(scope)

    @never_a_frame
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_dynamo_compiling():
            return compiler().traced_op(func, args, kwargs or {})
        if (handler := self.table[func]) is None:
            if self.replays.is_alert:
                self.replays.bind(self.scope)
            result = func(*args, **kwargs) if kwargs else func(*args)
        elif handler is QUERY:
            return func(*args, **kwargs) if kwargs else func(*args)
        else:
            if self.replays.is_alert or _saved_tensor_hooks():
                self.replays.bind(self.scope)
                self.read_once = _NONE  # A checkpoint's rerun must cast in the same order.
            result = handler(args, kwargs or {}, self)
        if not _is_outside_function():
            self.replays.note(result, self.scope)
        if self.notes_results and type(result) is Tensor:
            self.results.latest.append(weakref.ref(result))
        return result

    @never_a_frame
    def set_scope(self, scope: Scope) -> None:
        self.scope = scope
        self.table: Any = table_for(scope)
        if self.loss_only and self.loss_only.families:
            self.table = Guarded(self.table)
        self.read_once = self.copies.unread.get(scope.rules, _NONE)
        self.notes_results = scope.owner is None and scope.rules.refines

    def begin_pass(self) -> None:
        """Expect the model that is being entered to read its weights as it did before."""
        rules = self.scope.rules
        self.results.has_model |= rules.refines
        if rules not in self.copies.unread and not (
            self.copies.holds() or kernels.are_forced() or torch_tensors.is_watched()
        ):
            self.read_once = self.copies.unread[rules] = rules.read_once.copy()

    def note_read(self, weight: Tensor, most_inputs: int) -> None:
        rules = self.scope.rules
        if self.read_once is not _NONE and not (rules.keeps_copies and is_worth_keeping(weight)):
            rules.read_once[id(weight)] = 0 if id(weight) in rules.read_once else most_inputs

    @never_a_frame
    def move_to(self, scope: Scope) -> None:
        """Change the scope, once whatever began in the present one has been tied to it."""
        try:
            self.replays.bind(self.scope)
        finally:
            self.set_scope(scope)

    def inside(self, scope: Scope) -> "entered":
        """Return a block in which a handler's own calls are under `scope`."""
        return entered(scope, None)

    def mixed_types(self, op: Op, args: Args, kwargs: Kwargs) -> Exception:
        return mixed_types(op, args, kwargs, self.scope)


def run_in(scope: Scope, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Run one op in `scope`, on a thread that has no mode."""
    mode = Mode(scope)
    mode.narrow = lambda tensor, half, keeps: converted(tensor, half)  # A graph shares its casts.
    handler = mode.table[func]
    return func(*args, **kwargs) if handler in (None, QUERY) else handler(args, kwargs, mode)


@contextlib.contextmanager
def watching_ops() -> Iterator[None]:
    """Keep `running_op` at the op that a policy is running, until the block ends."""
    try:
        with _observer.watching():
            _choose_table_again()
            yield
    finally:
        _choose_table_again()


def _choose_table_again() -> None:
    if mode := current_mode():
        mode.set_scope(mode.scope)


def mode_among(modes: list[Any]) -> Mode | None:
    """Return the runtime's own mode, if it is one of these."""
    for mode in modes:
        if type(mode) is Mode:
            return mode
    return None


@never_a_frame
def current_mode() -> Mode | None:
    """Return this thread's mode, if it is in a scope."""
    if is_dynamo_compiling():  # Traced code keeps its scopes elsewhere.
        break_graph("This halfwise function runs outside the graph.")
    for place in range(torch_dispatch.count_function_modes()):
        if type(mode := torch_dispatch.function_mode_at(place)) is Mode:
            return mode
    return None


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

    __slots__ = ("_dtype", "_flags", "_keeps_islands", "_mode", "_outer", "_scope", "_sums")

    @never_a_frame
    def __init__(
        self, scope: Scope, dtype: torch.dtype | None, keeps_islands: bool = False
    ) -> None:
        self._scope, self._dtype, self._keeps_islands = scope, dtype, keeps_islands
        self._mode: Mode | None = None
        self._flags: Flags | None = None
        self._sums: Float32Sums | None = None

    @never_a_frame
    def __enter__(self) -> None:
        if backward := running_backward():
            backward.before_rerun()
        if self._dtype is not None and self._scope.rules.policy.accumulate == "native":
            warn_native()
        mode = current_mode()
        self._outer = mode.scope if mode else None
        self._mode = mode or Mode(self._scope)
        if self._scope.rules.policy.accumulate != "native":
            if torch_autograd.is_in_backward():  # If that raises, nothing leaves this block.
                float32_sums_in_backward()
            elif self._outer is None or self._outer.rules.policy.accumulate == "native":
                self._sums = Float32Sums()
        self._mode.replays.bind(self._outer)
        self._mode.set_scope(self._scope)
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
                mode.set_scope(self._outer)
            elif mode in torch_dispatch.function_modes():
                mode.__exit__(None, None, None)
                mode.copies.clear()
                mode.results.expect_backward()
                while mode.padded_calls:
                    mode.padded_calls[-1].close()
            if self._flags:
                restore_flags(self._flags)
            if self._sums:
                self._sums.release()


class without_policy:
    """Set the mode aside, and leave torch's autocast as it is."""

    __slots__ = ("_modes", "_writes_weights")

    def __init__(self, writes_weights: bool = True) -> None:
        self._writes_weights = writes_weights

    def __enter__(self) -> None:
        self._modes: list[Any] = []
        if mode := current_mode():
            mode.replays.bind(mode.scope)
            if self._writes_weights:
                mode.copies.clear()
            self._modes = torch_dispatch.function_modes()
            torch_dispatch.set_function_modes([other for other in self._modes if other is not mode])

    def __exit__(self, *exception: Any) -> None:
        if self._modes:
            torch_dispatch.set_function_modes(self._modes)


@contextlib.contextmanager
def outside_policy(writes_weights: bool = True) -> Iterator[None]:
    """Run the library's own arithmetic as written, even if the caller is under a policy."""
    with without_policy(writes_weights), torch_dispatch.without_autocast():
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
