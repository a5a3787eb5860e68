"""Walking an autograd graph, and seeing to it that only true gradients leave it."""

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from halfwise._compat import torch_autograd, torch_tensors
from halfwise._core import tensors_in
from halfwise.ops import HALVES
from halfwise.policy import Policy
from halfwise.runtime import Readers, is_refined, refine_backward, running_backward
from halfwise.training._loss_scale import scaled, unscaled
from halfwise.training._verdict import Norms

_next_functions = operator.attrgetter("next_functions")
_MIX_RANKS = ("torch.distributed", "torch.nn.modules._functions")


def sum_in_float32(weight: Tensor) -> None:
    """Make autograd widen each gradient of a half weight before it adds them up."""
    if weight.grad is not None and weight.grad.dtype != torch.float32:
        weight.grad_dtype = None
        weight.grad = weight.grad.float()
    weight.grad_dtype = torch.float32


class Graph:
    """The graph of one backward pass: `visit` it, set `scale`, `arm` it, run, and `close` it.

    Unscaling covers every leaf, not one optimizer's: other models, and inputs that need a gradient.
    """

    def __init__(self, policy: Policy, looks_for_float16: bool = False) -> None:
        self.scale: Tensor | None = None
        self.leaves: dict[Node, Tensor] = {}
        self.has_float16 = self.mixes_ranks = False
        # The norms of gradients as they were before a hook could change them.
        self.raw: list[Norms] = []
        self.wrappers: set[nn.Module] = set()  # The DDP wrappers that are ready for this pass.
        self.undo = contextlib.ExitStack()
        # The weights, by id, that need no hook and nothing said of them.
        self.routine: dict[int, Tensor] = {}
        # Under a float32 policy, half weights are the user's own affair.
        self._widens = policy.dtype in HALVES
        self._looks = looks_for_float16 and self._widens
        self.refines = is_refined(policy)
        self._readers = Readers()
        self._seen = self._readers.first
        self._roots: list[Node] = []
        self._expected: set[Node] = set()
        self._uses: collections.Counter[Node] | None = None
        self._new: list[Node] = []
        self._module_hooks: list[dict[int, Any] | None] = []
        self._handles: list[Any] = []
        self._has_checkpoint = self.has_foreign_function = False

    def on_leaf(self, leaf: Tensor, node: Node) -> None:
        """Called before a leaf's gradient is written."""

    def before_rerun(self) -> None:
        """Called before any code runs under a policy, as a checkpoint's does."""

    def show_true_gradients(self) -> None:
        """Called before the user's code runs in a hook."""

    def on_pass(self, forward: Any, tracker: Any, node: Node) -> None:
        """Called when the gradient reaches a prepared model's result."""

    def visit(self, nodes: Iterable[Node], takes: Callable[[Tensor], bool] | None = None) -> None:
        """Find the leaves behind these nodes, or only those that `takes` accepts."""
        roots = list(nodes)
        by_kind: dict[Any, list[Any]] = collections.defaultdict(list)
        for node in self._readers.walk(roots):
            by_kind[type(node)].append(node)
        if self.refines:
            self._refine(roots)
        self._roots += roots
        self._uses = None
        functions = [kind for kind in by_kind if issubclass(kind, torch_autograd.FunctionNode)]
        for kind in functions:
            if not torch_autograd.function_of(kind).__module__.startswith("halfwise."):
                self.has_foreign_function = True
                for node in by_kind[kind]:
                    self._meet_function(node)
        if self._looks and not self.has_float16:
            # Gradients leave float16 through a cast, which may be one of ours.
            casts = (by_kind[kind] for kind in (torch_autograd.CastNode, *functions))
            self.has_float16 = any(map(torch_autograd.take_float16, casts))
        leaves = {node: node.variable for node in by_kind[torch_autograd.LeafNode]}
        if takes is not None:
            leaves = {node: leaf for node, leaf in leaves.items() if takes(leaf)}
        self.leaves |= leaves
        self._new += leaves

    def _refine(self, roots: list[Node]) -> None:
        """Have the pass refined, if it turns out to need that."""
        readers = self._readers

        def refine(given: tuple[Any, ...], _: object = None) -> None:
            if readers.crowded or torch.is_grad_enabled():
                refine_backward(*given)

        if torch_autograd.running_node() in roots:  # The pass has begun, at nodes unknown to us.
            refine(())
        else:  # A later visit is for a pass inside this one, which has only some of the readers.
            hook = functools.partial(refine, (roots, None if self._roots else readers))
            self._handles += [root.register_prehook(hook) for root in roots if root.next_functions]

    def has_seen(self, node: Node) -> bool:
        return node in self._seen

    def has_node_among(self, numbers: range) -> bool:
        """Tell whether the graph has a node with one of these numbers."""
        nodes = itertools.chain(self._roots, filter(None, self._seen))
        return any(torch_autograd.node_number(node) in numbers for node in nodes)

    def _is_used_once(self, leaf: Node) -> bool:
        if self._uses is None:
            edges = itertools.chain.from_iterable(map(_next_functions, filter(None, self._seen)))
            self._uses = collections.Counter([*self._roots, *(after for after, _ in edges)])
        return self._uses[leaf] == 1 and leaf not in self._expected

    def arm(self) -> None:
        """Get ready for the gradients of all that has been visited since the last call."""
        while self._new:
            node = self._new.pop()
            if id(leaf := self.leaves[node]) not in self.routine:
                self.on_leaf(leaf, node)
                self._arm_leaf(node, leaf)
        while self._module_hooks and self.scale is not None:
            self.wrap(self._module_hooks.pop(), self._call_module_hook)

    def expect(self, weights: Iterable[Tensor]) -> None:
        """Arm these too: a custom function can start a backward pass on a graph of its own."""
        found = {*map(id, self.leaves.values()), *self.routine}
        for weight in weights:
            if (
                id(weight) not in found
                and weight.requires_grad
                and not nn.parameter.is_lazy(weight)
            ):
                found.add(id(weight))
                node = get_gradient_edge(weight).node
                self.leaves[node] = weight
                self._seen.setdefault(node)
                self._expected.add(node)
                self._hook(node, self._reach)
                self._arm_leaf(node, weight)

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self.undo.close()

    def wrap(self, hooks: dict[int, Any] | None, wrapper: Callable[..., Any]) -> None:
        """Have each hook in this dict run as `wrapper(hook, ...)`, during this pass alone."""
        for key, hook in list(hooks.items()) if hooks else ():
            assert hooks is not None
            self.undo.callback(_put_back, hooks, key, hook)
            hooks[key] = functools.partial(self._call_hook, wrapper, hook)

    def call_unscaled(self, hook: Any, grad: Any, weight: Tensor | None = None) -> Any:
        """Run a tensor's hook on the true gradient, which the verdict sees first."""
        if grad is None or (self.scale is None and weight is None):
            return hook(grad)
        true = self._true(grad)
        with torch.no_grad():
            # With no scale, a NaN is the program's own, and its hook may be there to mend it.
            seen = true if self.scale is not None else _infinities(true)
            raw = Norms.of_gradients([weight], [seen])
        result = hook(true)
        if weight is not None or result is not None:
            self.raw.append(raw)
        return self._like(grad, true if result is None else result)

    def _call_module_hook(self, hook: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        given = [*map(self._true, inputs)], [*map(self._true, outputs)]
        results = hook(*map(tuple, given))
        if results is None:
            return None
        if any(
            result is not a and result is not b
            for result, a, b in zip(results, *given, strict=True)
        ):
            grads = [grad for grad in given[0] if grad is not None]
            self.raw.append(Norms.of_gradients([None] * len(grads), grads))
        return tuple(map(self._like, inputs, results))

    def _true(self, grad: Any) -> Any:
        if grad is None or self.scale is None:
            return grad
        return unscaled(grad.float() if grad.dtype in HALVES else grad, self.scale)

    def _like(self, grad: Any, true: Any) -> Any:
        return true if grad is None or true is None else scaled(true, self.scale).to(grad.dtype)

    def _arm_leaf(self, node: Node, leaf: Tensor) -> None:
        is_weight = isinstance(leaf, nn.Parameter)
        if leaf.dtype in HALVES and is_weight and self._widens and leaf.grad_dtype != torch.float32:
            # A bfloat16 gradient that nothing is added to would gain nothing in float32 but bytes.
            is_alone = leaf.grad is None and not self._has_checkpoint and self._is_used_once(node)
            if not (is_alone and leaf.dtype == torch.bfloat16 and self.scale is None):
                self.undo.callback(setattr, leaf, "grad_dtype", None)
                sum_in_float32(leaf)
            self.undo.callback(_widen_if_sparse, leaf)
        if hooks := torch_autograd.gradient_hooks(leaf):
            self.wrap(
                hooks, functools.partial(self.call_unscaled, weight=leaf if is_weight else None)
            )
        if self.scale is not None:
            # A hook on the node runs only when `.grad` is written. One on the tensor would also
            # run for a nested `autograd.grad`, whose result would then be unscaled twice.
            self._hook(node, self._unscale)

    def _reach(self, _: object) -> None:
        node = torch_autograd.running_node()
        self.on_leaf(self.leaves[node], node)

    def _unscale(self, grads: Any) -> Any:
        assert self.scale is not None
        return None if grads[0] is None else (unscaled(grads[0], self.scale),)

    def _hook(self, node: Node, hook: Callable[[Any], Any]) -> None:
        self._handles.append(
            node.register_prehook(lambda grads: hook(grads) if running_backward() is self else None)
        )

    def _call_hook(self, wrapper: Callable[..., Any], hook: Callable[..., Any], *args: Any) -> Any:
        # Ctrl-C can leave one of our hooks in place, and it must then do nothing.
        if running_backward() is not self:
            return hook(*args)
        self.show_true_gradients()
        return wrapper(hook, *args)

    def _meet_function(self, node: Any) -> None:
        function = torch_autograd.function_of(node)
        if function is torch_autograd.MODULE_HOOK_FUNCTION:
            self._module_hooks.append(torch_autograd.node_hooks(node))
        elif function.__module__.startswith(_MIX_RANKS):
            self.mixes_ranks = True
        elif "run_function" in vars(node):
            self._follow_checkpoint(node)

    def _follow_checkpoint(self, node: Any) -> None:
        """A reentrant checkpoint builds its graph in backward: visit it then."""
        self._has_checkpoint = True
        run_function = node.run_function

        def run_and_visit(*args: Any) -> Any:
            # Its inputs are leaves too, but their gradients travel on, and must stay scaled.
            self.visit(nodes_of(tensors_in(args)), takes=lambda _: False)
            outputs = run_function(*args)
            self.visit(nodes_of(tensors_in(outputs)))
            self.arm()
            return outputs

        self.undo.callback(setattr, node, "run_function", run_function)
        node.run_function = run_and_visit


def nodes_of(tensors: Iterable[Tensor]) -> list[Node]:
    """Return the nodes that these tensors' gradients go to."""
    with torch.enable_grad():
        return [get_gradient_edge(tensor).node for tensor in tensors if tensor.requires_grad]


def _put_back(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:  # It may have removed itself.
        hooks[key] = hook


def _widen_if_sparse(weight: Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:  # Its repeated rows are yet to be added.
        sum_in_float32(weight)
        weight.grad_dtype = None


def _infinities(grad: Tensor) -> Tensor:
    values = grad if grad.layout == torch.strided else torch_tensors.sparse_values(grad)
    return values.where(values.isinf(), 0)
