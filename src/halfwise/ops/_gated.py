"""SwiGLU, GeGLU and their kin: `activation(gate) * up`, which then saves `gate` and `up` alone.

The activation saves its input, and the product would save the activation's result. Backward works
that out again instead. The graph and its bits are the stock ones, so hooks and higher derivatives
need nothing more.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_autograd, torch_dispatch, torch_tensors
from halfwise.ops._floats import HALVES
from halfwise.ops._widen import hooks_in_force

# The attribute of a storage that holds its `_Source`, or `None` if it may be written unseen.
_SOURCE = "_halfwise_source"
_STOCK_NODES = torch_autograd.SiluNode, torch_autograd.GeluNode


class _Source(NamedTuple):
    function: Callable[[Tensor], Tensor]
    input: Tensor
    version: int = 0
    hooks: Any = None


def note_source(result: Tensor, function: Callable[[Tensor], Tensor], input: Tensor) -> None:
    """Tie an activation's input to its result, where saved-tensor hooks will hide that input."""
    if (hooks := torch_autograd.top_saved_tensor_hooks()) and not torch_autograd.recomputes(hooks):
        source = _Source(function, input.detach(), torch_tensors.version(input), hooks)
        setattr(result.untyped_storage(), _SOURCE, source)


def forget_source(tensor: Tensor) -> None:
    """Note that a tensor may be written without its version changing, as through `.data`."""
    if tensor.dtype in HALVES and torch_tensors.is_ordinary(tensor):
        setattr(tensor.untyped_storage(), _SOURCE, None)


def gated_product(multiply: Callable[..., Tensor], left: Tensor, right: Tensor) -> Tensor:
    """Return the product of two half tensors."""
    if not right.requires_grad:
        return multiply(left, right)
    activated, source = left, _source_of(left)
    if source is None:
        activated, source = right, _source_of(right)
    if source is None:
        return multiply(left, right)
    with _SaveSource(activated, source):
        return multiply(left, right)


def _source_of(tensor: Tensor) -> _Source | None:
    """Return how to make this tensor again, if it is still just as an activation left it."""
    node = tensor.grad_fn
    is_ours = hasattr(node, "activation")  # Our own node names its function so.
    if not (is_ours or type(node) in _STOCK_NODES) or not torch.is_grad_enabled():
        return None
    if (
        not torch_tensors.is_ordinary(tensor)
        or torch_tensors.version(tensor)
        or torch_dispatch.has_torchs_dispatch_mode()
        or not torch_autograd.saved_tensor_hooks_allowed()
    ):
        return None
    hooks = torch_autograd.top_saved_tensor_hooks()
    if _SOURCE in (marks := vars(tensor.untyped_storage())):
        source: _Source | None = marks[_SOURCE]
        is_current = source and torch_tensors.version(source.input) == source.version
        return source if source and is_current and source.hooks == hooks else None
    try:
        input = None if hooks else torch_autograd.saved_input(node)
    except RuntimeError:  # It has been written, or freed by a backward pass.
        return None
    if input is None:
        return None
    if is_ours:
        return _Source(node.activation, input)  # type: ignore[union-attr]
    if type(node) is torch_autograd.SiluNode:
        return _Source(F.silu, input)
    return _Source(functools.partial(F.gelu, approximate=torch_autograd.gelu_form(node)), input)


class _SaveSource(torch.autograd.graph.saved_tensors_hooks):
    """Saves an activation's input in place of its result, through the hooks already in force."""

    def __init__(self, activated: Tensor, source: _Source) -> None:
        (save, load), function = hooks_in_force(), source.function
        # The graph keeps both hooks alive, so they may hold no tensor once the op has run.
        self._inputs = inputs = {id(activated): source.input}

        def pack(tensor: Tensor) -> Any:
            return save(inputs.get(id(tensor), tensor)), id(tensor) in inputs

        def unpack(packed: Any) -> Tensor:
            saved, is_source = packed
            return function(load(saved).detach()) if is_source else load(saved)

        super().__init__(pack, unpack)

    def __exit__(self, *exception: object) -> None:
        self._inputs.clear()
        super().__exit__(*exception)
