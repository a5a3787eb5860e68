"""All that halfwise reads or changes inside Dynamo. It is imported when a policy is first compiled.

PyTorch has no supported way to do these. Three functions are wrapped, each until the compilation
that needed it ends, and one guard is dropped: see `reroute_unseen_ops`, `hide_wide_gradients` and
`forget_identity`.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.callback import callback_handler
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import builder
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch._subclasses import meta_utils
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from halfwise._compat._lookup import require
from halfwise._compat.torch_compile import Function, at_trace_time


def kept_whole(function: Function) -> Function:
    """Have Dynamo put each call of `function` in its graph, for the back end to trace."""
    torch.compiler.allow_in_graph(function)
    torch.fx.node.has_side_effect(function)
    return function


def is_higher_order(func: Any) -> bool:
    """Tell whether this is an op that takes functions, as `torch.cond` does."""
    return isinstance(func, torch._ops.HigherOrderOperator)


# Changes to Dynamo

_replaced: dict[tuple[Any, str], Any] = {}


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> bool:
    """Turn calls of a function into `wrapper(function, ...)`. Return whether that is new."""
    if (owner, name) in _replaced:
        return False
    if _unwrap not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(_unwrap)
    _replaced[owner, name] = stock = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
    return True


def _unwrap(_: Any) -> None:
    while _replaced:
        (owner, name), stock = _replaced.popitem()
        setattr(owner, name, stock)


def hide_wide_gradients() -> None:
    """Let a half weight be compiled while its `.grad` is float32.

    The compiler copies each input with its gradient, but not its `grad_dtype`, and so raises.
    """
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
Route = Callable[[Callable[..., Any], list[Any]], tuple[Callable[..., Any], str] | None]


def reroute_unseen_ops(route: Route) -> bool:
    """Offer `route` each op on floats that Dynamo records without asking the function modes.

    Eager PyTorch does ask them. Which ops these are varies with the version: `F.pad`,
    `torch.index_put_`, `x[i] = y`. `route(op, modes)` may return `(run, key)`, to have
    `run(key, kwargs, *args)` recorded instead. Return whether this was not yet in force.
    """
    _wrap(SymNodeVariable, "as_tensor", _without_modes)
    return _wrap(OutputGraph, "create_proxy", functools.partial(_record, route))


def _without_modes(as_tensor: Any, number: Any, tracer: Any, *args: Any) -> Any:
    """Dynamo makes a tensor of each float that a graph returns, when it can no longer trace a mode.

    In PyTorch 2.13, under any mode, the graph then returns `None`.
    """
    state = tracer.symbolic_torch_function_state
    was, state.torch_function_mode_enabled = state.torch_function_mode_enabled, False
    try:
        return as_tensor(number, tracer, *args)
    finally:
        state.torch_function_mode_enabled = was


def _record(route: Route, record: Any, output: Any, kind: str, *call: Any, **options: Any) -> Any:
    state = getattr(output.root_tx, "symbolic_torch_function_state", None)
    # A mode is off this stack while it handles an op, so those that are on it were passed by.
    if state and state.mode_stack and state.torch_function_mode_enabled and len(call) == 3:
        target, args, kwargs = call
        op = as_op(kind, target)
        if op and any(tensor.is_floating_point() for tensor in _examples((args, kwargs))):
            modes = [mode.realize().value for mode in state.mode_stack]
            if found := route(op, modes):
                kind, call = "call_function", (found[0], (found[1], kwargs, *args), {})
    return record(output, kind, *call, **options)


def as_op(kind: str, target: Any) -> Callable[..., Any] | None:
    """Return the function that a mode would be given for a node of the graph."""
    if kind == "call_method":
        return getattr(Tensor, target, None)
    return _INDEXING.get(target, target) if kind == "call_function" else None


def _examples(arguments: Any) -> list[Tensor]:
    nodes = (v.node if isinstance(v, torch.fx.Proxy) else v for v in tree_leaves(arguments))
    examples = (node.meta.get("example_value") for node in nodes if isinstance(node, torch.fx.Node))
    return [example for example in examples if isinstance(example, Tensor)]


# The compilation in progress


def _tracer() -> Any:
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
    _guard(GlobalStateSource(), lambda _: holds(), description, is_global=True)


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


def traced_tensors(name: str) -> list[Tensor]:
    """Return the fake tensors inside a variable of the traced function."""
    return _examples(traced_nodes(name))


def recorded_ops() -> list[torch.fx.Node]:
    """Return the frame's graph so far, less its inputs; nothing, in a function that an op takes."""
    output = _tracer().output
    return [n for n in output.graph.nodes if n.op != "placeholder" and output.is_root_tracer()]


@contextlib.contextmanager
def on_examples() -> Iterator[None]:
    """Let ops run on the graph's fake tensors, whose sizes may be symbolic."""
    with _tracer().output.fake_mode, enable_python_dispatcher():
        yield


def traced_callers() -> Iterator[tuple[CodeType, int]]:
    """Yield the code and the instruction's offset of each caller of the traced function."""
    frame = _tracer().output.current_tx
    while (frame := getattr(frame, "parent", None)) is not None:
        yield frame.f_code, frame.current_instruction.offset or 0


def traced_value(name: str) -> Any:
    """Return an object that the traced function names, or `None` if the traced code made it.

    Passing it as an argument would tie the graph to that very object. This way, Dynamo guards on
    its type, and on its being the same as any that it has met by another name.
    """
    variable = _local(name)
    return None if variable.source is None else variable.value


def forget_identity(name: str) -> None:
    """Drop the guard that Dynamo puts on the identity of a `forward` that is set on an instance.

    No two modules could share a graph with it, and only `torch.compile`'s caller can filter guards.
    """
    source, guards = _local(name).source, _tracer().output.guards.inner
    for guard in [g for g in guards if g.create_fn is GuardBuilder.CLOSURE_MATCH]:
        if guard.originating_source == source:
            guards.discard(guard)


def guard_value(name: str, read: Callable[[Any], Any], expected: Any, description: str) -> None:
    """Reuse the graph while `read` gives an equal value for such an object."""
    _guard(_local(name).source, lambda now: read(now) == expected, description, is_global=False)


def _local(name: str) -> Any:
    return _tracer().output.current_tx.symbolic_locals[name].realize()


def _guard(source: Any, holds: Callable[[Any], bool], description: str, is_global: bool) -> None:
    def create(guards: Any, guard: Any) -> None:
        manager = guards.guard_manager.root if is_global else guards.get_guard_manager(guard)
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


def wrap_backend(compile: Callable[..., Any]) -> None:
    """Have this frame's graph compiled by `compile(backend, graph, inputs)`."""
    output = _tracer().output
    backend = output.compiler_fn
    output.compiler_fn = wrapper = functools.partial(compile, backend)
    vars(wrapper)["__name__"] = getattr(backend, "__name__", "backend")


@contextlib.contextmanager
def backend_settings(cacheable: Iterable[Callable[..., Any]], version: str) -> Iterator[None]:
    """Trace backward with no autocast, and let graphs that call these functions be cached on disk.

    By default, backward is traced under the autocast that the frame was called under, which would
    narrow the gradients of float32 products. A cached graph is used only by the same `version`.
    """
    amp = cast(Any, torch.amp)
    # Under a mode, Dynamo records `x.split(2)` as a call of the method's Python function.
    methods: list[Any] = [*filter(inspect.isfunction, vars(Tensor).values())]
    functions = *cacheable, *methods, amp._enter_autocast, amp._exit_autocast
    marked = {f"{function.__module__}.{function.__name__}": version for function in functions}
    marked |= inductor_config.unsafe_marked_cacheable_functions
    with (
        functorch_config.patch(backward_pass_autocast="off"),
        inductor_config.patch(unsafe_marked_cacheable_functions=marked),
    ):
        yield


def traced_modules() -> Iterator[nn.Module]:
    """Yield the modules whose `forward` is being traced, innermost first, and guard on each."""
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
