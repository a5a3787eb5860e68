"""The private or version-dependent parts of PyTorch's autograd."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from halfwise._compat._lookup import MISSING, private

_get_obj_in_tls = private("torch._C._get_obj_in_tls")
_saved_tensors_hooks_is_enabled = private("torch._C._autograd._saved_tensors_hooks_is_enabled")
_pop_saved_tensors_default_hooks = private("torch._C._autograd._pop_saved_tensors_default_hooks")
_push_saved_tensors_default_hooks = private("torch._C._autograd._push_saved_tensors_default_hooks")

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

FunctionNode = private("torch.autograd.function.BackwardCFunction", needed_by="a policy")
LeafNode = private("torch._C._functions.AccumulateGrad", needed_by="a policy")
CastNode = private("torch._C._functions.ToCopyBackward0", needed_by="a policy")
_SelectNode = private("torch._C._functions.SelectBackward0")
_SliceNode = private("torch._C._functions.SliceBackward0")
GeluNode = private("torch._C._functions.GeluBackward0")
SiluNode = private("torch._C._functions.SiluBackward0")
# Its nodes are there only to run a module's backward hooks.
MODULE_HOOK_FUNCTION = private(
    "torch.nn.modules._functions.BackwardHookFunction", needed_by="a policy"
)
ENGINE_CALL = private("torch.autograd.graph._engine_run_backward.__code__", needed_by="a policy")
# Off inside `autograd.Function.forward` and in inference mode, and nowhere else.
forward_grad_enabled = private("torch._C._is_fwd_grad_enabled")
# The node that backward is running on this thread, if any.
running_node = private("torch._C._current_autograd_node")
# Autograd numbers each thread's nodes as it makes them, which is before their op is dispatched.
next_node_number = private("torch._C._autograd._get_sequence_nr")


def is_inference() -> bool:
    """Tell whether gradients are off, and not just because an `autograd.Function` is running."""
    if torch.is_grad_enabled():
        return False
    return bool(forward_grad_enabled()) or torch.is_inference_mode_enabled()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` for ordinary tensors, without the Python that looks for others."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def node_number(node: Any) -> int:
    return node._sequence_nr()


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


is_profiling = private("torch.autograd._profiler_enabled", lambda: False)


def is_in_backward() -> bool:
    return backward_number() != -1


backward_number = private("torch._C._current_graph_task_id")
will_run = private("torch._C._will_engine_execute_node")
# False in `autograd.grad`, and in a backward pass that was given `inputs`.
writes_every_grad = private("torch.autograd._is_checkpoint_valid")


def running_roots() -> list[Node]:
    """Return the nodes that the running backward pass began at, or none if they cannot be found.

    Only the call that began it knows them. For a GPU's nodes, that call is on another thread.
    """
    if roots := _roots_given(sys._getframe()):
        return roots
    for roots in map(_roots_given, sys._current_frames().values()):
        nexts = (node for root in roots for node, _ in root.next_functions if node is not None)
        if any(type(node) is not LeafNode and will_run(node) for node in nexts):
            return roots
    return []


def _roots_given(frame: FrameType | None) -> list[Node]:
    while frame and frame.f_code is not ENGINE_CALL:
        frame = frame.f_back
    outputs = frame.f_locals[ENGINE_CALL.co_varnames[0]] if frame else ()
    nodes = (each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs)
    return [node for node in nodes if node is not None]


_queue_callback = private("torch.autograd.Variable._execution_engine.queue_callback")


def after_backward(callback: Callable[[], object]) -> bool:
    """Call back when the running backward pass ends. Return False if none is running."""
    if is_in_backward():
        _queue_callback(callback)
    return is_in_backward()


def stash(key: str, value: object) -> None:
    """Keep a value for this thread, and for the threads that run its backward passes."""
    if value is None:
        _unstash(key)
    else:
        _stash(key, value)


def _stash(key: str, value: object) -> None:
    if _STASH_STEALS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _stash_obj_in_tls(key, value)


_stash_obj_in_tls = private("torch._C._stash_obj_in_tls")
_unstash = private("torch._C._remove_obj_from_tls", lambda key: _stash(key, None))
# PyTorch 2.11 takes no reference to what it stashes, yet drops one later. Were a release that lacks
# this name sound after all, the extra reference would only leak a small object.
_STASH_STEALS = "torch._C._remove_obj_from_tls" in MISSING
is_stashed = private("torch._C._is_key_in_tls")


def stashed(key: str) -> Any:
    return _get_obj_in_tls(key) if is_stashed(key) else None


def take_float16(nodes: list[Any]) -> bool:
    """Tell whether the gradient that any of these nodes is given is float16."""
    return torch.float16 in [inputs[0].dtype for node in nodes if (inputs := node._input_metadata)]


def gradient_type(node: Any, index: int) -> torch.dtype:
    """Return the type of one of the results of a node's op."""
    return node._input_metadata[index].dtype


def slice_of(node: Any) -> tuple[int, int, int] | None:
    """Return the dimension, start and end of what a node's op picked, if that was one slice."""
    if type(node) is _SelectNode:
        start, end = node._saved_index, node._saved_index + 1
    elif type(node) is _SliceNode:
        start, end = 0 if node._saved_start is None else node._saved_start, node._saved_end
    else:
        return None
    # A symbolic bound may have no value to compare.
    return (node._saved_dim, start, end) if type(start) is type(end) is int else None


def saved_input(node: Any) -> Tensor | None:
    """Return the input that a node saved, unless a hook holds it: some unpack only once."""
    if isinstance(node, FunctionNode):
        return None if node._raw_saved_tensors[0].unpack_hook else node.saved_tensors[0]
    return None if node._raw_saved_self.unpack_hook else node._saved_self


def gelu_form(node: Any) -> str:
    return node._saved_approximate


def register_first_prehook(node: Node, hook: Callable[..., Any]) -> Any:
    """`node.register_prehook`, ahead of the Python prehooks that the node already has."""
    handle = node.register_prehook(hook)
    hooks: Any = handle.hooks_dict_ref()
    for key in [*hooks][:-1]:
        hooks[key] = hooks.pop(key)
    return handle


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
    return _saved_tensors_hooks_is_enabled()


# Returns the pack and unpack hooks in force.
top_saved_tensor_hooks: Callable[[], Hooks | None] = functools.partial(
    private("torch._C._autograd._top_saved_tensors_default_hooks"), True
)


def recomputes(hooks: Hooks) -> bool:
    """Tell whether these are a checkpoint's, in its forward pass or in its recomputation."""
    return getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def open_checkpoints() -> list[Any]:
    """Return the frames of the non-reentrant checkpoints whose forward pass is running.

    Each has a `recompute_fn`, which backward calls.
    """
    stack = []
    while hooks := top_saved_tensor_hooks():
        stack.append(hooks)
        _pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _push_saved_tensors_default_hooks(*hooks)
    frames = []
    for hooks in stack:
        if recomputes(hooks):
            pack = hooks[0]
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
