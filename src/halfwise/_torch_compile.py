"""The private parts of `torch.compile` that halfwise touches. Importing this does not load it."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Function = TypeVar("Function", bound=Callable[..., Any])

_C: Any = torch._C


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
    frames = _C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


@functools.cache
def keep_whole(function: Callable[..., Any]) -> None:
    """Have Dynamo put calls of `function` in its graph, for the back end to trace."""
    torch.compiler.allow_in_graph(function)
    torch.fx.node.has_side_effect(function)


def break_graph(reason: str) -> None:
    """In traced code, leave the graph; under `fullgraph=True`, raise."""
    torch._dynamo.graph_break(msg=reason)


def is_higher_order(func: Any) -> bool:
    """Tell whether this is an op that takes functions, as `torch.cond` does."""
    return isinstance(func, torch._ops.HigherOrderOperator)


def is_wrapper(module: nn.Module) -> bool:
    """Tell whether this is what `torch.compile` puts around a module."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and isinstance(module, frames.OptimizedModule)


# Half weights with float32 gradients

_GradReader = Callable[[Tensor], Tensor | None]
_stock_grad_readers: dict[Any, _GradReader] = {}


def allow_wide_gradients(is_compiling: bool) -> None:
    """Let a half weight be compiled while its `.grad` is float32.

    The compiler copies each input with its gradient, but not its `grad_dtype`, and so raises. It is
    shown no gradient for such a tensor, only for as long as a compilation lasts.
    """
    callbacks = sys.modules.get("torch._dynamo.callback")
    if callbacks and _hide_wide_gradients not in callbacks.callback_handler.start_callbacks:
        callbacks.callback_handler.register_start_callback(_hide_wide_gradients)
        callbacks.callback_handler.register_end_callback(_show_wide_gradients)
        if is_compiling:
            _hide_wide_gradients()


def _hide_wide_gradients(*_: Any) -> None:
    for name in ("torch._subclasses.meta_utils", "torch._dynamo.variables.builder"):
        module: Any = sys.modules.get(name)
        if stock := getattr(module, "safe_grad", None):
            _stock_grad_readers[module] = stock
            module.safe_grad = functools.partial(_grad_of_own_type, stock)


def _grad_of_own_type(read: _GradReader, tensor: Tensor) -> Tensor | None:
    grad = read(tensor)
    return grad if grad is None or grad.dtype == tensor.dtype else None


def _show_wide_gradients(*_: Any) -> None:
    while _stock_grad_readers:
        module, stock = _stock_grad_readers.popitem()
        module.safe_grad = stock


# The compilation in progress


def _tracer() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


def notes() -> dict[str, Any]:
    """Return a dict that lasts for this attempt at tracing a frame."""
    return vars(_tracer().output).setdefault("_halfwise", {})


def modes_outside() -> list[Any]:
    """Return the function modes that the frame was called under. Tracing sets them aside."""
    return _tracer().output.torch_function_mode_stack


def after_tracing(undo: Callable[[], None]) -> None:
    """Call `undo` when tracing ends or is given up. The last to be added is called first."""
    _tracer().output.add_cleanup_hook(undo)


def add_guard(holds: Callable[[], bool], description: str) -> None:
    """Let the graph be reused only while `holds()`."""
    from torch._dynamo.source import GlobalStateSource

    _guard(GlobalStateSource(), lambda _: holds(), description, is_global=True)


def traced_local(name: str, description: str) -> Any:
    """Return an immutable variable of the traced function, and reuse the graph for equal ones.

    Passing it as an argument would tie the graph to that very object. One that the traced code
    made itself does not exist yet, and gives `None`.
    """
    variable = _tracer().output.current_tx.symbolic_locals[name].realize()
    if variable.source is None:
        return None
    value = variable.value
    _guard(variable.source, lambda now: now == value, description, is_global=False)
    return value


def traced_object(name: str) -> Any:
    """Return an object that the traced function names, and reuse the graph only for that one.

    PyTorch 2.11 cannot pass it as an argument.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard

    variable = _tracer().output.current_tx.symbolic_locals[name].realize()
    if variable.source is not None:
        install_guard(variable.make_guard(GuardBuilder.ID_MATCH))
    return variable.value


def _guard(source: Any, holds: Callable[[Any], bool], description: str, is_global: bool) -> None:
    from torch._dynamo.guards import install_guard

    def create(builder: Any, guard: Any) -> None:
        manager = builder.guard_manager.root if is_global else builder.get_guard_manager(guard)
        add = manager.add_lambda_guard
        add(holds, [description], *([None] if "arg2" in add.__doc__ else []))  # A stack, if taken.

    install_guard(source.make_guard(create))


def push_mode(mode: TorchFunctionMode) -> None:
    """In traced code, turn a mode on for tracing alone: `with mode` is a side effect."""
    _push_callers_mode()


@at_trace_time
def _push_callers_mode() -> None:
    mode = _tracer().output.current_tx.symbolic_locals["mode"]
    _tracer().symbolic_torch_function_state.push_torch_function_mode(mode)


@at_trace_time
def pop_mode() -> None:
    """Undo `push_mode`."""
    _tracer().symbolic_torch_function_state.pop_torch_function_mode()


def is_taking_gradient() -> bool:
    """Tell whether the traced code is inside `torch.func.grad` or one of its kin."""
    levels = _C._functorch.get_interpreter_stack() or ()
    return any(level.key() == _C._functorch.TransformType.Grad for level in levels)


def show_to_modes(functions: Iterable[Callable[..., Any]]) -> None:
    """For this frame, have Dynamo offer these to function modes, as eager PyTorch does."""
    from torch._dynamo.variables.torch import get_overridable_functions

    shown = get_overridable_functions()
    added = {*functions, _C._nn.pad} - shown  # It reads through `F.pad`, down to that.
    shown.update(added)
    after_tracing(lambda: shown.difference_update(added))


def around_graph(run: Callable[..., Any]) -> None:
    """Have this frame's graph called as `run(graph, *inputs)`, with no autocast in its backward.

    By default, backward is traced under the autocast that the frame was called under, which would
    narrow the gradients of float32 products.
    """
    from torch._functorch import config

    output = _tracer().output
    backend = output.compiler_fn

    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        with config.patch(backward_pass_autocast="off"):
            graph = backend(*args, **kwargs)
        return lambda *inputs: run(graph, *inputs)

    compile_graph.__name__ = getattr(backend, "__name__", "backend")
    output.compiler_fn = compile_graph


def traced_modules() -> Iterator[nn.Module]:
    """Yield the modules whose `forward` is being traced, innermost first, and guard on each."""
    from torch._dynamo.guards import GuardBuilder, install_guard

    frame = _tracer().output.current_tx
    while frame is not None:
        code = frame.f_code
        first = frame.symbolic_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if first is not None:
            first = first.realize()
            module = vars(first).get("value")
            is_called = any(key.split("@")[0] == str(id(module)) for key in frame.nn_module_stack)
            if isinstance(module, nn.Module) and is_called:
                install_guard(first.source.make_guard(GuardBuilder.ID_MATCH))
                yield module
        frame = getattr(frame, "parent", None)
