"""The private or version-dependent parts of PyTorch's operators, and the modes that watch them."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from halfwise._compat._lookup import private

_jit_get_schemas_for_operator = private("torch._C._jit_get_schemas_for_operator")
_pop_torch_function_stack = private("torch._C._pop_torch_function_stack")
_push_on_torch_function_stack = private("torch._C._push_on_torch_function_stack")
_dispatch_has_kernel_for_dispatch_key = private("torch._C._dispatch_has_kernel_for_dispatch_key")

OPERATOR_TYPES = tuple(
    private(f"torch._ops.{name}", needed_by="a policy")
    for name in ("OpOverload", "OpOverloadPacket")
)
without_autocast = private("torch._C._DisableAutocast")
without_modes = private("torch._C.DisableTorchFunction")


def operator_name(func: Any) -> str:
    """Return `namespace::name` for an entry of `torch.ops`."""
    return getattr(func, "overloadpacket", func)._qualified_op_name


def aten_signatures(name: str) -> Iterator[list[tuple[str, bool, Any]]]:
    """Yield (name, keyword only, default) for the arguments of each overload of an ATen op."""
    for schema in _jit_get_schemas_for_operator(f"aten::{name}"):
        yield [(arg.name, arg.kwarg_only, arg.default_value) for arg in schema.arguments]


@functools.cache
def body_of(func: Any) -> Callable[..., Any]:
    """Return a copy of a Python op that runs its body instead of deferring to a function mode.

    `torch.overrides.redispatch_function` does the same, but older releases lack it.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**func.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    body = types.FunctionType(func.__code__, names, func.__name__, func.__defaults__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


_SOLVERS = ("torch._lowrank", "torch._lobpcg", "torch._linalg_utils")


def is_called_by_solver() -> bool:
    """Tell whether this op is a step of `svd_lowrank` or its kin, which no mode sees whole."""
    return _calling_module() in _SOLVERS


def is_called_by_weight_norm() -> bool:
    """Tell whether this op was called by either of PyTorch's weight-normalised layers."""
    return _calling_module() in ("torch.nn.utils.weight_norm", "torch.nn.utils.parametrizations")


def dispatching_frame() -> types.FrameType | None:
    """Return the frame that called the op which a dispatch mode is handling."""
    return _calling_frame("torch._dynamo.", "torch._compile")  # These wrap the mode's handler.


def _calling_module() -> str:
    frame = _calling_frame()
    return frame.f_globals.get("__name__", "") if frame else ""


def _calling_frame(*skipped: str) -> types.FrameType | None:
    """Return the innermost frame outside halfwise, function modes and the `skipped` modules."""
    frame: types.FrameType | None = sys._getframe()
    while frame and (
        frame.f_globals.get("__name__", "").startswith(("halfwise.", *skipped))
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return frame


count_function_modes = private("torch._C._len_torch_function_stack")
function_mode_at = private("torch._C._get_function_stack_at")


def function_modes() -> list[Any]:
    """Return this thread's active `TorchFunctionMode`s, outermost first."""
    return [function_mode_at(place) for place in range(count_function_modes())]


@contextlib.contextmanager
def only_modes(modes: list[Any]) -> Iterator[None]:
    """Put these function modes in place of this thread's for a while."""
    before = function_modes()
    set_function_modes(modes)
    try:
        yield
    finally:
        set_function_modes(before)


def set_function_modes(modes: list[Any]) -> None:
    while count_function_modes():
        _pop_torch_function_stack()
    for mode in modes:
        _push_on_torch_function_stack(mode)


def autocast_depth() -> int:
    """Return how many `torch.autocast` blocks this thread is inside, enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


# Sees every ATen call, below autograd and during backward too.
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode

    DispatchMode = TorchDispatchMode
else:
    DispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode")
without_dispatch_modes = private("torch.utils._python_dispatch._disable_current_modes")
dispatch_modes = private("torch.utils._python_dispatch._get_current_dispatch_mode_stack")


def is_counting_flops() -> bool:
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in dispatch_modes())


has_dispatch_mode = private("torch._C._len_torch_dispatch_stack")


def has_torchs_dispatch_mode() -> bool:
    """Tell whether PyTorch itself is watching ops: to trace them, or to repeat them in order."""
    if not has_dispatch_mode():
        return False
    return any(type(mode).__module__.startswith("torch.") for mode in dispatch_modes())


def has_kernel(func: Any, key: str) -> bool:
    return _dispatch_has_kernel_for_dispatch_key(func.name(), key)


def call_composite(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op's C++ decomposition. `func.decompose` prefers Python ones, whose bits differ."""
    return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def schema(op: Any) -> Any:
    return op._schema


def with_autograd() -> Any:
    """Return a block in which ops are recorded again, inside `__torch_dispatch__`."""
    keys = private("torch._C.DispatchKey")
    excluded = private("torch._C._dispatch_tls_local_exclude_set")()
    for name in "AutogradFunctionality", "AutogradOther", "ADInplaceOrView":
        excluded = excluded.remove(getattr(keys, name))
    included = private("torch._C._dispatch_tls_local_include_set")()
    return private("torch._C._ForceDispatchKeyGuard")(included, excluded)
