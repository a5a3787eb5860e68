"""Summing in float32 the gradients of a half tensor that many ops read.

Autograd adds them in the tensor's own type, where a sum of 4,096 stalls. So hooks on the readers'
nodes hold the gradients back, and the last reader hands on their sum. The tensor's own hooks,
`retain_grad` and `autograd.grad` all come after that, and see the whole gradient.
"""

import collections
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from halfwise._compat import torch_autograd, torch_tensors
from halfwise._core import PrecisionError
from halfwise.ops import HALVES, refine_activations
from halfwise.policy import Policy

# Up to this many gradients are left to autograd, whose sum is then off by a rounding or two.
FEW = 8

Edge = tuple[Node, int]  # A node, and which of its op's results is meant.
Grads = tuple[Tensor | None, ...]
# By the number of a backward pass. An entry lives only as long as its pass.
_PASSES: "weakref.WeakValueDictionary[int, _Sums]" = weakref.WeakValueDictionary()


def is_refined(policy: Policy) -> bool:
    """Tell whether a policy asks for what `refine_backward` does."""
    return policy.dtype in HALVES and policy.accumulate != "native"


def crowded(repeats: collections.Counter[Edge], among: Iterable[Edge]) -> set[Edge]:
    """Return the half tensors with many readers, given each one's count beyond the first."""
    many = {edge for edge in among if repeats[edge] >= FEW}
    return {edge for edge in many if torch_autograd.gradient_type(*edge) in HALVES}


def refine_backward(roots: list[Node] | None = None) -> None:
    """Put these hooks on what is left of the running backward pass. Call it from a prehook.

    If the pass builds a graph, its activation functions get their hooks too.
    """
    number = torch_autograd.backward_number()
    if number in _PASSES or not torch_tensors.is_ordinary():
        return
    sums = _Sums()
    if _PASSES.setdefault(number, sums) is not sums:  # Another device's thread came first.
        return
    torch_autograd.after_backward(sums.close)
    running = torch_autograd.running_node()
    roots = roots or torch_autograd.running_roots() or [running]
    nodes, repeats = _walk(roots)
    if torch.is_grad_enabled():
        sums.handles += refine_activations(nodes)
    if edges := crowded(repeats, repeats):
        if roots != [running]:  # Autograd runs the newest node first, so newer ones have run.
            latest = torch_autograd.node_number(running)
            nodes = [node for node in nodes if torch_autograd.node_number(node) <= latest]
        sums.hold(edges, nodes)


def _walk(roots: list[Node]) -> tuple[list[Node], collections.Counter[Edge]]:
    """Return the nodes of the running pass, and the edges to each beyond the first."""
    # A pass that was given `inputs` may be a small part of a long graph.
    is_whole = torch_autograd.writes_every_grad()
    found: list[Any] = [*dict.fromkeys(roots)]
    seen, repeats = {None, *found}, []
    for node in found:
        for after, index in node.next_functions:
            if after not in seen:
                seen.add(after)
                if is_whole or _runs(after):
                    found.append(after)
            elif after is not None:
                repeats.append((after, index))
    return found, collections.Counter(repeats)


def _runs(node: Node) -> bool:
    return type(node) is not torch_autograd.LeafNode and torch_autograd.will_run(node)


class _Sums:
    """The hooks of one backward pass. They refer to it weakly, since an error skips `close`."""

    def __init__(self) -> None:
        self._number = torch_autograd.backward_number()
        self._lock = threading.Lock()  # Each device's nodes run on a thread of their own.
        self._sums: dict[Edge, _Sum] = {}
        self._places: dict[Node, list[tuple[int, _Sum]]] = collections.defaultdict(list)
        self.handles: list[Any] = []

    def hold(self, edges: set[Edge], nodes: list[Node]) -> None:
        readers = collections.defaultdict(list)
        for node in nodes:
            for place, edge in enumerate(node.next_functions):
                if edge in edges:
                    readers[edge].append((node, place))
        for edge, reads in readers.items():
            if _depth([node for node, _ in reads]) > FEW:
                total = self._sums[edge] = _Sum(len(reads))
                for node, place in reads:
                    self._places[node].append((place, total))
                late = self._hook(_Sums._add_late, edge[1], weakref.ref(total))
                self.handles.append(torch_autograd.register_first_prehook(edge[0], late))
        take = self._hook(_Sums._take)
        self.handles += [node.register_hook(take) for node in self._places]

    def close(self) -> None:
        for handle in self.handles:
            handle.remove()
        if any(total.value is not None and _runs(node) for (node, _), total in self._sums.items()):
            raise PrecisionError(
                "A half tensor that many ops read did not get all their gradients, since backward "
                "ran them out of order. Have those ops read tensor.float()."
            )

    def _hook(self, method: Callable[..., Grads], *args: Any) -> Callable[..., Grads | None]:
        return functools.partial(_call, weakref.ref(self), method, args)

    def _take(self, grads: Grads) -> Grads:
        results = list(grads)
        for place, total in self._places[torch_autograd.running_node()]:
            results[place] = total.take(grads[place])
        return tuple(results)

    def _add_late(self, grads: Grads, index: int, total: Callable[[], Any]) -> Grads:
        """Add what no reader could hand on. The tensor's own hooks have missed it."""
        if total().value is None:
            return grads
        return (*grads[:index], total().finish(grads[index]), *grads[index + 1 :])


def _call(owner: Any, method: Callable[..., Grads], args: Any, grads: Grads, *_: Any) -> Any:
    # A custom function may run a pass of its own over the same nodes.
    if (sums := owner()) is None or sums._number != torch_autograd.backward_number():
        return None
    with sums._lock:
        return method(sums, grads, *args)


class _Sum:
    """The gradient of one tensor."""

    def __init__(self, readers: int) -> None:
        self.value: Tensor | None = None
        self._waiting = readers
        self._zeros: Tensor | None = None
        self._stream: Any = None

    def take(self, grad: Tensor | None) -> Tensor | None:
        """Take one reader's gradient, and return what autograd is to have in its place."""
        self._waiting -= 1
        if grad is None or grad.dtype not in HALVES or not torch_tensors.is_ordinary(grad):
            # A hook may not put a tensor in place of `None`, so the sum goes in the first
            # reader's zeros, if autograd still holds those.
            zeros = None if self._waiting or grad is not None else self._zeros
            if zeros is not None and torch_tensors.is_held_elsewhere(zeros):
                zeros.copy_(self.finish(zeros))
            return grad
        if self.value is None:
            if not self._waiting:
                return grad
            self._follow_stream(grad)
            self.value, self._zeros = grad.float(), torch.zeros_like(grad)
            return self._zeros
        if not self._waiting:
            return self.finish(grad)
        self._follow_stream(grad)
        self.value.add_(grad)
        return None

    def finish(self, grad: Tensor) -> Tensor:
        """Return the sum with one last gradient, rounded once."""
        self._follow_stream(grad)
        value, self.value, self._zeros = self.value, None, None
        assert value is not None
        return value.add_(grad).to(grad.dtype)

    def _follow_stream(self, grad: Tensor) -> None:
        """Each reader's backward runs on the stream that its forward did."""
        if grad.is_cuda and (stream := torch.cuda.current_stream(grad.device)) != self._stream:
            if self.value is not None:
                stream.wait_stream(self._stream)
                self.value.record_stream(stream)
            self._stream = stream


def _depth(readers: list[Node]) -> int:
    """Return how many gradients may meet in one element. Those of `x[:, step]` meet no others."""
    slices = sorted(filter(None, map(torch_autograd.slice_of, readers)))
    is_apart = all(a[0] == b[0] and a[1] < a[2] <= b[1] for a, b in itertools.pairwise(slices))
    return len(readers) - len(slices[1:]) if is_apart else len(readers)
