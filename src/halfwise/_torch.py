"""The private or version-dependent parts of PyTorch's dispatcher, autograd and modules.

Only this file and its `_torch_*` siblings touch such parts.
"""

import collections
import contextlib
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils import _python_dispatch

_C: Any = torch._C

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

NormBase = nn.modules.batchnorm._NormBase
FunctionNode = torch.autograd.function.BackwardCFunction
LeafNode, CastNode = _C._functions.AccumulateGrad, _C._functions.ToCopyBackward0
# Its nodes are there only to run a module's backward hooks.
MODULE_HOOK_FUNCTION = nn.modules._functions.BackwardHookFunction
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)

without_autocast = _C._DisableAutocast
without_modes = _C.DisableTorchFunction
# Off inside `autograd.Function.forward` and in inference mode, and nowhere else.
forward_grad_enabled = _C._is_fwd_grad_enabled


# Operators


def operator_name(func: Any) -> str:
    """Return `namespace::name` for an entry of `torch.ops`."""
    return getattr(func, "overloadpacket", func)._qualified_op_name


def aten_signatures(name: str) -> Iterator[list[tuple[str, bool, Any]]]:
    """Yield (name, keyword only, default) for the arguments of each overload of an ATen op."""
    for schema in _C._jit_get_schemas_for_operator(f"aten::{name}"):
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


count_function_modes, function_mode_at = _C._len_torch_function_stack, _C._get_function_stack_at


def function_modes() -> list[Any]:
    """Return this thread's active `TorchFunctionMode`s, outermost first."""
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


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
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


# Tensors


# Tells whether a `torch.func` transform is running.
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active
_is_jit_tracing, _is_batched = _C._is_tracing, _C._functorch.is_legacy_batchedtensor
_is_key_included, _BEFORE_DISPATCH = (
    _C._dispatch_tls_is_dispatch_key_included,
    _C.DispatchKey.PreDispatch,
)
_PLAIN = frozenset({Tensor, nn.Parameter})


def is_ordinary(*tensors: Tensor | None) -> bool:
    """Tell whether these are dense tensors in eager mode, with no tracer or transform watching."""
    if (
        torch.compiler.is_compiling()
        or is_transforming()
        or forward_ad._current_level >= 0
        or _is_jit_tracing()
    ):
        return False
    for t in tensors:  # A generator would double the cost.
        if t is not None and (
            type(t) not in _PLAIN or t.layout is not torch.strided or t.is_nested or _is_batched(t)
        ):
            return False
    return True


def is_watched() -> bool:
    """Tell whether a dispatch mode, a tracer or a transform has to see each ATen op."""
    return bool(
        _C._len_torch_dispatch_stack()
        or is_transforming()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
        or _is_key_included(_BEFORE_DISPATCH)
        or torch.compiler.is_compiling()
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` for ordinary tensors, without the Python that looks for others."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_zero_tensor(tensor: Tensor) -> bool:
    """Tell whether this is autograd's stand-in for zeros, which has no memory."""
    return tensor._is_zerotensor()


def viewed(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def version(tensor: Tensor) -> int:
    """Return the count of in-place changes that autograd knows of."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: list[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # An inference tensor has none.
        return [*map(version, tensors)]


def sparse_values(tensor: Tensor) -> Tensor:
    """Return the values of a sparse tensor, with repeated indices summed."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor.values()


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source to its target, in few launches."""
    if targets:
        torch._foreach_copy_(targets, sources)


def divide_all(tensors: list[Tensor], divisor: Tensor) -> None:
    torch._foreach_div_(tensors, divisor)


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def joined(tensors: list[Tensor]) -> Tensor:
    """Return a new tensor with all their elements, end to end."""
    ranks = {tensor.ndim for tensor in tensors}
    if ranks == {1} or len(tensors) == 1:
        return torch.cat(tensors if ranks == {1} else [tensors[0].reshape(-1)])
    return torch.stack(tensors) if ranks == {0} else _C._nn.flatten_dense_tensors(tensors)


def has_gradient_hooks(leaf: Tensor) -> bool:
    """Tell whether a hook on the tensor runs before or after its `.grad` is written."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    """Return the hooks that `register_hook` gave this tensor. Backward reads this very dict."""
    return tensor._backward_hooks


def set_gradient_hooks(tensor: Tensor, hooks: dict[int, Any]) -> None:
    """Choose the dict that `register_hook` adds to. It needs `connect_gradient_hooks` too."""
    tensor._backward_hooks = hooks


def connect_gradient_hooks(tensor: Tensor) -> None:
    """Have the tensor's present node run the tensor's hooks."""
    if tensor.grad_fn is not None:
        tensor.grad_fn._register_hook_dict(tensor)


def accumulation_hooks(leaf: Tensor) -> dict[int, Any] | None:
    """Return the hooks that run once the leaf's `.grad` has been written."""
    return leaf._post_accumulate_grad_hooks


# Autograd


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


backward_number = _C._current_graph_task_id
will_run = _C._will_engine_execute_node
# False in `autograd.grad`, and in a backward pass that was given `inputs`.
writes_every_grad = torch.autograd._is_checkpoint_valid


def after_backward(callback: Callable[[], object]) -> bool:
    """Call back when the running backward pass ends. Return False if none is running."""
    if is_in_backward():
        torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]
    return is_in_backward()


def stash(key: str, value: object) -> None:
    """Keep a value for this thread, and for the threads that run its backward passes."""
    if value is None and hasattr(_C, "_remove_obj_from_tls"):
        _C._remove_obj_from_tls(key)
    else:
        _C._stash_obj_in_tls(key, value)


is_stashed = _C._is_key_in_tls


def stashed(key: str) -> Any:
    return _C._get_obj_in_tls(key) if _C._is_key_in_tls(key) else None


def autocast_depth() -> int:
    """Return how many `torch.autocast` blocks this thread is inside, enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def takes_float16(node: Any) -> bool:
    """Tell whether the gradient that a node is given is float16."""
    inputs = node._input_metadata
    return bool(inputs) and inputs[0].dtype == torch.float16


def function_of(node: Any) -> type:
    """Return the `autograd.Function` that made a node."""
    return node._forward_cls


def node_hooks(node: Node) -> dict[int, Any] | None:
    """Return the Python hooks that run after a node. Backward reads this very dict."""
    handle = node.register_hook(_ignore)
    hooks: Any = handle.hooks_dict_ref()
    del hooks[handle.id]
    return hooks


def _ignore(*_: object) -> None:
    pass


def saved_tensor_hooks_allowed() -> bool:
    """Tell whether `saved_tensors_hooks` may be entered; `torch.func` forbids them."""
    return _C._autograd._saved_tensors_hooks_is_enabled()


# Returns the pack and unpack hooks in force.
top_saved_tensor_hooks: Callable[[], Hooks | None] = functools.partial(
    _C._autograd._top_saved_tensors_default_hooks, True
)


def open_checkpoints() -> list[Any]:
    """Return the frames of the non-reentrant checkpoints whose forward pass is running.

    Each has a `recompute_fn`, which backward calls.
    """
    stack = []
    while hooks := top_saved_tensor_hooks():
        stack.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _C._autograd._push_saved_tensors_default_hooks(*hooks)
    frames = []
    for pack, _ in stack:
        if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
            cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
            if "frame" in cells:
                frames.append(cells["frame"].cell_contents)
    return frames


def nodes_behind(outputs: Iterable[Tensor]) -> set[Node]:
    """Return every node that backward would reach from these tensors."""
    stack = [output.grad_fn for output in outputs]
    seen: set[Node] = set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [after for after, _ in node.next_functions]
    return seen


def leaf_of(node: Node) -> Tensor | None:
    """Return the tensor whose `.grad` this node writes, if it writes one."""
    return node.variable if type(node) is LeafNode else None  # type: ignore[attr-defined]


# Modules and optimizers


def running_modules() -> list[nn.Module]:
    """Return the modules that this thread is inside, innermost first."""
    modules = []
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is nn.Module._call_impl.__code__:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return modules


def has_forward_pre_hooks(module: nn.Module) -> bool:
    """Tell whether anything runs before the module's `forward`, or once did under a policy."""
    return bool(module._forward_pre_hooks) or "_call_impl" in vars(module)


def has_forward_hooks(module: nn.Module) -> bool:
    """Tell whether a hook is given the module's result."""
    return bool(module._forward_hooks)


def call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    """Return what calling the module runs: its hooks and its `forward`."""
    return types.MethodType(type(module)._call_impl, module)


run_with_hooks = nn.Module._call_impl


def modules_in(root: nn.Module) -> list[nn.Module]:
    """Return what `root.modules()` gives, in another order and several times faster."""
    found: dict[Any, None] = {None: None, root: None}
    level: Any = [root]
    while level:
        level = {m: None for parent in level for m in parent._modules.values() if m not in found}
        found |= level
    return [*found][1:]


class ModuleTree:
    """The modules under a root, which it does not hold, and a quick check that they still are."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = modules_in(root)[1:]
        self._children: list[Any] = [module._modules for module in (root, *self._modules)]
        self._found = self._listed()
        self._buffers = [module._buffers for module in self._modules]
        foreign = (m for m in self._modules if not type(m).__module__.startswith("torch."))
        self._foreign = [*foreign]
        self._parameters = [module._parameters for module in self._foreign]

    def is_current(self, root: nn.Module) -> bool:
        return root._modules is self._children[0] and self._listed() == self._found

    def with_state(self) -> list[nn.Module]:
        """Return those that have buffers, or that are not PyTorch's own and have parameters."""
        found = [*itertools.compress(self._modules, self._buffers)]
        others = itertools.compress(self._foreign, self._parameters)
        return found + [module for module in others if not module._buffers]

    def _listed(self) -> list[int]:
        return [*map(id, itertools.chain.from_iterable(map(_values, self._children)))]


_values = operator.methodcaller("values")


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its own buffers."""
    return module._buffers


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the dict in which a module keeps its own parameters."""
    return module._parameters


# A scheduler wraps an optimizer's `step`, unless that has this attribute.
SCHEDULERS_MARK = "_wrapped_by_lr_sched"
_SCHEDULERS = torch.optim.lr_scheduler.__file__
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_STATE_HOOKS = tuple(
    f"_optimizer_{event}_{when}_hooks"
    for event in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
)


def share_optimizer_hooks(inner: torch.optim.Optimizer, outer: torch.optim.Optimizer) -> None:
    """Give a wrapper its optimizer's hooks. One that skipped `Optimizer.__init__` has none yet."""
    for name in (*_STEP_HOOKS, *_STATE_HOOKS):
        vars(outer)[name] = vars(inner).setdefault(name, collections.OrderedDict())


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether any hook runs around this optimizer's steps, its own or a global one."""
    module: Any = sys.modules["torch.optim.optimizer"]
    hooks = [module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks]
    return any(hooks) or any(getattr(optimizer, name, None) for name in _STEP_HOOKS)


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether a hook may rearrange a state before the optimizer loads it."""
    return bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """Return the dicts of hooks that run before a module's call, and around its loading."""
    names = "_forward_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
    return [vars(module).get(name, {}) for name in names]


def with_step_hooks(step: Callable[..., Any], optimizer: torch.optim.Optimizer) -> Any:
    """Return a function that runs `step(optimizer, ...)` between the optimizer's step hooks."""
    has_places = all(hasattr(optimizer, name) for name in _STEP_HOOKS)
    return torch.optim.Optimizer.profile_hook_step(step) if has_places else step


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """Return the `step` of the optimizer's class, without its hooks."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def patched_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any] | None:
    """Return the `step` that was set on this one optimizer, unless only a scheduler did so."""
    step = vars(optimizer).get("step")
    is_schedulers = getattr(getattr(step, "__code__", None), "co_filename", "") == _SCHEDULERS
    inner = getattr(step, "__wrapped__", None)
    return None if is_schedulers and inner is type(optimizer).step else step


def leave_unscaling_to_scaler(optimizer: torch.optim.Optimizer) -> None:
    """Keep a `GradScaler` from handing a fused optimizer gradients that are still scaled."""
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        vars(optimizer)["_step_supports_amp_scaling"] = False


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell schedulers that this optimizer has stepped, so that they do not warn about order."""
    vars(optimizer)["_opt_called"] = True


# Sees every ATen call, below autograd and during backward too.
DispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
# The node that backward is running on this thread, if any.
running_node = _C._current_autograd_node
# Autograd numbers each thread's nodes as it makes them, which is before their op is dispatched.
next_node_number = _C._autograd._get_sequence_nr
MODULE_CALL = nn.Module._call_impl.__code__
ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__


def is_counting_flops() -> bool:
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in dispatch_modes())


has_dispatch_mode = _C._len_torch_dispatch_stack


def has_torchs_dispatch_mode() -> bool:
    """Tell whether PyTorch itself is watching ops: to trace them, or to repeat them in order."""
    if not _C._len_torch_dispatch_stack():
        return False
    return any(type(mode).__module__.startswith("torch.") for mode in dispatch_modes())


def has_kernel(func: Any, key: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(func.name(), key)


def call_composite(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op's C++ decomposition. `func.decompose` prefers Python ones, whose bits differ."""
    return func._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def node_number(node: Any) -> int:
    return node._sequence_nr()


def schema(op: Any) -> Any:
    return op._schema
