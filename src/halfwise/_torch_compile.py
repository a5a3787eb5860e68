"""The private parts of `torch.compile` that halfwise touches. Importing this does not load it."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

Function = TypeVar("Function", bound=Callable[..., Any])

_C: Any = torch._C

push_mode = _C._push_on_torch_function_stack
pop_mode = _C._pop_torch_function_stack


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


def is_wrapper(module: nn.Module) -> bool:
    """Tell whether this is what `torch.compile` puts around a module."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and isinstance(module, frames.OptimizedModule)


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
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def create(builder: Any, guard: Any) -> None:
        add = builder.guard_manager.root.add_lambda_guard
        stack = (None,) if "arg2" in add.__doc__ else ()
        add(lambda _: holds(), [description], *stack)

    install_guard(GlobalStateSource().make_guard(create))


def around_graph(run: Callable[..., Any]) -> None:
    """Have this frame's graph called as `run(graph, *inputs)`, with no autocast in its backward.

    By default, backward is traced under the autocast that the frame was called under, which would
    narrow the gradients of float32 products.
    """
    from torch._functorch import config

    output = _tracer().output
    backend = output.compiler_fn

    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        with config.patch(backward_pass_autocast="off"):  # type: ignore[attr-defined]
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
