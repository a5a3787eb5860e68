"""The private parts of `torch.compile` that halfwise touches. Importing this does not load it."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfwise._compat._lookup import MISSING, private, require

Function = TypeVar("Function", bound=Callable[..., Any])

# Without these, uncompiled code runs as ever.
_Action, _Strategy, _set_strategy = (
    private(f"torch._C._dynamo.eval_frame.{name}", needed_by="torch.compile")
    for name in ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy")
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
    """Return a copy of a function. Dynamo keeps, and limits, graphs for each code object."""
    return cast(Function, FunctionType(function.__code__.replace(), function.__globals__))


# Changes to Dynamo, each of which ends with the compilation that it was made in

_replaced: dict[tuple[Any, str], Any] = {}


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


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> bool:
    """Turn calls of a function into `wrapper(function, ...)`. Return whether that is new."""
    if (owner, name) in _replaced:
        return False
    handler = _callbacks()
    if _unwrap not in handler.end_callbacks:
        handler.register_end_callback(_unwrap)
    _replaced[owner, name] = stock = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
    return True


def _unwrap(_: Any) -> None:
    while _replaced:
        (owner, name), stock = _replaced.popitem()
        setattr(owner, name, stock)


def hide_wide_gradients(_: Any = None) -> None:
    """Let a half weight be compiled while its `.grad` is float32.

    The compiler copies each input with its gradient, but not its `grad_dtype`, and so raises.
    """
    from torch._dynamo.variables import builder
    from torch._subclasses import meta_utils

    for module in (meta_utils, builder):
        _wrap(module, "safe_grad", _unless_wide)


def _unless_wide(read: Callable[[Tensor], Tensor | None], tensor: Tensor) -> Tensor | None:
    grad = read(tensor)
    is_wide = grad is not None and tensor.itemsize == 2 and grad.dtype == torch.float32
    return None if is_wide else grad


_INDEXING: dict[Any, Any] = {
    operator.getitem: Tensor.__getitem__,
    operator.setitem: Tensor.__setitem__,
}
Route = Callable[[Callable[..., Any], list[Any]], tuple[Callable[..., Any], int] | None]


def reroute_unseen_ops(route: Route) -> bool:
    """Offer `route` each op on floats that Dynamo records without asking the function modes.

    Eager PyTorch does ask them. Which ops these are varies with the version: `F.pad`,
    `torch.index_put_`, `x[i] = y`. `route(op, modes)` may return `(run, number)`, to have
    `run(number, kwargs, *args)` recorded instead. Return whether this was not yet in force.
    """
    from torch._dynamo.output_graph import OutputGraph

    return _wrap(OutputGraph, "create_proxy", functools.partial(_record, route))


def _record(route: Route, record: Any, output: Any, kind: str, *call: Any, **options: Any) -> Any:
    state = getattr(output.root_tx, "symbolic_torch_function_state", None)
    # A mode is off this stack while it handles an op, so those that are on it were passed by.
    if state and state.mode_stack and state.torch_function_mode_enabled and len(call) == 3:
        target, args, kwargs = call
        if (op := _as_op(kind, target)) and _has_floats((args, kwargs)):
            modes = [mode.realize().value for mode in state.mode_stack]
            if found := route(op, modes):
                kind, call = "call_function", (found[0], (found[1], kwargs, *args), {})
    return record(output, kind, *call, **options)


def _as_op(kind: str, target: Any) -> Callable[..., Any] | None:
    """Return the function that a mode would be given for a node of the graph."""
    if kind == "call_method":
        return getattr(Tensor, target, None)
    return _INDEXING.get(target, target) if kind == "call_function" else None


def _has_floats(arguments: Any) -> bool:
    values = torch.utils._pytree.tree_leaves(arguments)
    examples = (v.node.meta.get("example_value") for v in values if isinstance(v, torch.fx.Proxy))
    return any(isinstance(x, Tensor) and x.is_floating_point() for x in examples)


# The compilation in progress


def _tracer() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    require("torch.compile")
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


def traced_nodes(name: str) -> Any:
    """Return a variable of the traced function, with the graph's nodes in place of its tensors.

    Any other value in it becomes `None`, and so does a name that the function lacks.
    """

    def nodes(variable: Any) -> Any:
        variable = variable.realize()
        if isinstance(items := vars(variable).get("items"), dict):
            return {key.vt.as_python_constant(): nodes(value) for key, value in items.items()}
        if isinstance(items, list):
            return tuple(map(nodes, items))
        return getattr(vars(variable).get("proxy"), "node", None)

    variable = _tracer().output.current_tx.symbolic_locals.get(name)
    return None if variable is None else nodes(variable)


def traced_callers() -> Iterator[tuple[CodeType, int]]:
    """Yield the code and the instruction's offset of each caller of the traced function."""
    frame = _tracer().output.current_tx
    while (frame := getattr(frame, "parent", None)) is not None:
        yield frame.f_code, frame.current_instruction.offset or 0


def traced_object(name: str, essence: Callable[[Any], Any], description: str) -> Any:
    """Return an object that the traced function names, and reuse the graph for an equal essence.

    PyTorch 2.11 cannot pass it as an argument.
    """
    variable = _tracer().output.current_tx.symbolic_locals[name].realize()
    if variable.source is not None:
        kind, expected = type(variable.value), essence(variable.value)

        def holds(now: Any) -> bool:
            return type(now) is kind and essence(now) == expected

        _forget_identity(variable.source)
        _guard(variable.source, holds, description, is_global=False)
    return variable.value


def _forget_identity(source: Any) -> None:
    """Drop the guard that Dynamo puts on the identity of a `forward` that is set on an instance."""
    from torch._dynamo.guards import GuardBuilder

    guards = _tracer().output.guards.inner
    for guard in [g for g in guards if g.create_fn is GuardBuilder.CLOSURE_MATCH]:
        if guard.originating_source == source:
            guards.discard(guard)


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


def record_autocast(device: str, enabled: bool, dtype: torch.dtype) -> Callable[[], Any]:
    """Open a `torch.autocast` block in the graph alone. Return a function that closes it.

    These are the nodes that Dynamo itself uses, so a graph can be split between them.
    """
    record, amp = _tracer().output.create_node, cast(Any, torch.amp)
    block = record("call_function", amp._enter_autocast, (device, dtype, enabled, False), {})
    return lambda: record("call_function", amp._exit_autocast, (block,), {})


def open_autocasts() -> int:
    """Return how many `torch.autocast` blocks the traced code is inside."""
    targets = [node.target for node in _tracer().output.graph.nodes]
    amp = cast(Any, torch.amp)
    return targets.count(amp._enter_autocast) - targets.count(amp._exit_autocast)


def is_taking_gradient() -> bool:
    """Tell whether the traced code is inside `torch.func.grad` or one of its kin."""
    functorch: Any = torch._C._functorch
    levels = functorch.get_interpreter_stack() or ()
    return any(level.key() == functorch.TransformType.Grad for level in levels)


def forward_of_traced_backward() -> torch.fx.Graph | None:
    """In the `backward` of an `autograd.Function`, return the graph of its `forward`."""
    output = _tracer().output
    tracer = output.current_tracer if output.current_tx.strict_checks_fn else None
    while tracer is not None and tracer.source_target != "autograd.Function":
        tracer = tracer.parent
    return tracer and tracer.parent.graph


def start_again_if_begun() -> None:
    """Trace the frame anew, unless nothing but its inputs has been recorded."""
    if any(node.op != "placeholder" for node in _tracer().output.graph.nodes):
        raise torch._dynamo.exc.RestartAnalysis(restart_reason="halfwise missed the first ops")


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
