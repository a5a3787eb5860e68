"""What uncompiled code needs of `torch.compile`. Importing this does not load the compiler."""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import nn

from halfwise._compat._lookup import MISSING, private

Function = TypeVar("Function", bound=Callable[..., Any])

# Without these, uncompiled code runs as ever.
_Action, _Strategy, _set_strategy, _drop_graphs = (
    private(f"torch._C._dynamo.eval_frame.{name}", needed_by="torch.compile")
    for name in ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy", "reset_code")
)

# Whether Dynamo can list the attributes of an object that the traced code has made.
TRACES_ATTRIBUTES = bool(torch.__version__ >= "2.13")


# Marking functions


def at_trace_time(function: Function) -> Function:
    """Have Dynamo call this as it traces, and take the result as a constant.

    Dynamo guards on the value of each constant argument, and on the identity of any other.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_a_frame(function: Function) -> Function:
    """When uncompiled code calls this, compile neither it nor what it calls. It costs nothing."""
    return _skipped(function, callees=True)


def not_a_frame(function: Function) -> Function:
    """When uncompiled code calls this, compile only what it calls."""
    return _skipped(function, callees=False)


def uncompiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, without importing the compiler for those who don't use it."""
    reason = f"halfwise runs {function.__qualname__} outside the graph."

    @functools.wraps(function)
    @never_a_frame
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            break_graph(reason)
        return function(*args, **kwargs)

    return cast(Function, call)


def _skipped(function: Function, callees: bool) -> Function:
    if "torch.compile" not in MISSING.values():
        for_callees = _Action.SKIP if callees else _Action.DEFAULT
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, for_callees))
    return function


def break_graph(reason: str) -> None:
    """In traced code, leave the graph; under `fullgraph=True`, raise."""
    torch._dynamo.graph_break(msg=reason)


@at_trace_time
def is_exporting() -> bool:
    """Ask outside the trace: in PyTorch 2.11, traced code is always told that it is."""
    return torch.compiler.is_exporting()


def wants_eager_random_numbers() -> bool:
    """Tell whether the user has asked Inductor for the numbers that uncompiled code would draw."""
    return bool(getattr(sys.modules.get("torch._inductor.config"), "fallback_random", False))


def is_wrapper(module: nn.Module) -> bool:
    """Tell whether this is what `torch.compile` puts around a module."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and isinstance(module, frames.OptimizedModule)


def without_wrappers(path: str) -> str:
    """Return a module's path as it was before anything on it was compiled."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


# Not `None` while the frames that Python starts are offered to Dynamo.
frame_callback: Callable[[], Any] = private(
    "torch._C._dynamo.eval_frame.get_eval_frame_callback", lambda: None, "torch.compile"
)


@never_a_frame
def is_call_compiled() -> bool:
    """Tell whether the innermost running module is itself one that was compiled."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not nn.Module._wrapped_call_impl.__code__:
        if frame.f_code.co_name == "compile_wrapper":
            return True
        frame = frame.f_back
    caller = frame and frame.f_back
    return caller is not None and caller.f_code.co_name == "compile_wrapper"


def with_own_graphs(function: Function) -> Function:
    """Return a copy of a function. Dynamo keeps, and limits, graphs for each code object.

    Those refer back to the code, where the garbage collector cannot see, so they are dropped here.
    """
    copy = FunctionType(function.__code__.replace(), function.__globals__)
    weakref.finalize(copy, _drop_graphs, copy.__code__).atexit = False
    return cast(Function, copy)


def at_each_compilation(start: Callable[[Any], None]) -> bool:
    """Have `start` called as each compilation begins. Return whether that is new.

    This does nothing until the compiler is imported, and `torch.compiler.reset` undoes it.
    """
    handler = _callbacks()
    if handler is None or start in handler.start_callbacks:
        return False
    handler.register_start_callback(start)
    return True


def has_compiled() -> bool:
    """Tell whether any frame has been compiled since the compiler was imported or reset."""
    codes = getattr(sys.modules.get("torch._dynamo.convert_frame"), "output_codes", None)
    return codes is not None and bool(codes.seen)


def _callbacks() -> Any:
    return getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
