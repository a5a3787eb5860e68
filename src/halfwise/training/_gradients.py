"""Running backward so that every `.grad` is the true gradient, summed in float32."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from halfwise import _torch, kernels
from halfwise.ops._floats import HALVES
from halfwise.runtime._containers import tensors_in

_MAY_BE_SPARSE = ("EmbeddingBackward0", "_WidenBackward")


def sum_in_float32(weight: Tensor) -> None:
    """Make autograd widen each gradient of a half weight before it adds them up."""
    if weight.grad is not None and weight.grad.dtype != torch.float32:
        weight.grad_dtype = None
        weight.grad = weight.grad.float()
    weight.grad_dtype = torch.float32


def scaled(output: Tensor, scale: Tensor | None) -> Tensor:
    """Return `output * scale`, in at least float32."""
    if scale is None:
        return output
    return output.to(torch.promote_types(output.dtype, torch.float32)) * scale.to(output.device)


def unscaled(grad: Tensor, scale: Tensor) -> Tensor:
    """Return `grad / scale`, in the gradient's own type."""
    scale = scale.to(grad.device)
    if grad.dtype in HALVES:
        return (grad.float() / scale).to(grad.dtype)
    if grad.is_cpu and not grad.requires_grad and _torch.is_ordinary(grad) and grad.is_contiguous():
        return torch.div(grad, scale, out=kernels.empty(grad.shape, grad.dtype))
    return grad / scale


class Backward:
    """One backward pass. It finds the leaves of the graph, and unscales gradients on their way in.

    That covers every leaf, not one optimizer's: other models, and inputs that need a gradient.
    """

    def __init__(self, scale: Tensor | None, on_leaf: Callable[[Tensor], None] | None) -> None:
        self.leaves: set[Tensor] = set()
        self._scale, self._on_leaf = scale, on_leaf
        self._uses: collections.Counter[Node] = collections.Counter()
        self._accumulators: dict[Node, Tensor] = {}
        self._undo = contextlib.ExitStack()
        self._has_checkpoint = False

    def run(self, loss: Tensor, weights: list[Tensor], halves: list[Tensor], **kwargs: Any) -> None:
        """Call `backward`. `weights` may be reached unseen; `halves` are the half ones."""
        with self._undo:
            root = scaled(loss, self._scale)
            self._visit([root])
            if self._scale is not None:
                # A custom function can start a backward pass of its own, on a graph we never see.
                for weight in weights:
                    if weight.requires_grad and weight not in self.leaves:
                        self._prepare(get_gradient_edge(weight).node, weight)
            self._choose_types(halves)
            root.backward(**kwargs)
        for weight in halves:
            if weight.grad is not None and weight.grad.is_sparse:
                sum_in_float32(weight)  # Its repeated rows are yet to be added up.

    def _choose_types(self, halves: list[Tensor]) -> None:
        # A bfloat16 gradient that nothing is added to would gain nothing in float32 but bytes.
        # Two uses pass, for a tied embedding: their sum rounds once more.
        may_stay_half = self._scale is None and not self._has_checkpoint
        uses = {leaf: self._uses[node] for node, leaf in self._accumulators.items()}
        for weight in halves:
            is_alone = weight.grad is None and uses.get(weight) in (1, 2)
            if may_stay_half and is_alone and weight.dtype == torch.bfloat16:
                weight.grad_dtype = None
            else:
                sum_in_float32(weight)

    def _visit(self, outputs: Iterable[Tensor], prepare: bool = True) -> None:
        stack: list[Any] = [get_gradient_edge(t).node for t in outputs if t.requires_grad]
        uses = self._uses
        while stack:
            node = stack.pop()
            uses[node] += 1
            if uses[node] > 1:
                continue
            following = [after for after, _ in node.next_functions if after is not None]
            # A stock embedding's gradient may be sparse, with any number of terms for each row.
            stack += following * 3 if type(node).__name__ in _MAY_BE_SPARSE else following
            if not prepare:
                continue
            if (leaf := _torch.leaf_of(node)) is not None:
                self.leaves.add(leaf)
                self._prepare(node, leaf)
            elif hasattr(node, "run_function"):
                self._follow_checkpoint(node)

    def _follow_checkpoint(self, node: Any) -> None:
        """A reentrant checkpoint builds its graph in backward: visit it then."""
        self._has_checkpoint = True
        run_function = node.run_function

        def run_and_visit(*args: Any) -> Any:
            # Its inputs are leaves too, but their gradients travel on, and must stay scaled.
            self._visit(tensors_in(args), prepare=False)
            outputs = run_function(*args)
            self._visit(tensors_in(outputs))
            return outputs

        node.run_function = run_and_visit
        self._undo.callback(setattr, node, "run_function", run_function)

    def _prepare(self, node: Node, leaf: Tensor) -> None:
        if node in self._accumulators:
            return
        self._accumulators[node] = leaf
        if self._on_leaf:
            self._on_leaf(leaf)
        if (scale := self._scale) is None:
            return

        def unscale(grad: Any) -> Any:
            return None if grad is None else unscaled(grad, scale)

        def rescale(grad: Any) -> Any:
            return None if grad is None else scaled(grad, scale).to(grad.dtype)

        # A hook on the node runs only when `.grad` is written. One on the tensor would also run
        # for a nested `autograd.grad`, whose result would then be unscaled twice.
        handles = [node.register_prehook(lambda grads: (unscale(grads[0]),))]
        handles += _torch.surround_grad_hooks(leaf, unscale, rescale)
        for handle in handles:
            self._undo.callback(handle.remove)
