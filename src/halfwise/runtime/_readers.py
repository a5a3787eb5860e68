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
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from halfwise._compat import torch_autograd, torch_tensors
from halfwise._core import PrecisionError
from halfwise.ops import HALVES, refine_activations
from halfwise.policy import Policy

# Up to this many gradients are left to autograd, whose sum is then off by a rounding or two.
FEW = 16

Edge = tuple[Node, int]  # A node, and which of its op's results is meant.
Grads = tuple[Tensor | None, ...]
# By the number of a backward pass. An entry lives only as long as its pass.
_PASSES: "weakref.WeakValueDictionary[int, _Sums]" = weakref.WeakValueDictionary()


def is_refined(policy: Policy) -> bool:
    """Tell whether a policy asks for what `refine_backward` does."""
    return policy.dtype in HALVES and policy.accumulate != "native"


def is_transformed() -> bool:
    """Tell whether a `torch.func` transform is running, in eager mode."""
    return not torch.compiler.is_compiling() and torch_tensors.is_transforming()


class Readers:
    """Which nodes read which, as a walk of a graph finds them."""

    def __init__(self) -> None:
        # Each node that has been met, with the reader that led to it. `None` stands for no node.
        self.first: dict[Any, Any] = {None: None}
        self.crowded: set[Edge] = set()  # The half tensors with many readers.
        self._others: dict[Edge, list[Node]] = collections.defaultdict(list)

    def walk(self, roots: list[Node], enters: Callable[[Node], bool] | None = None) -> list[Any]:
        """Return the nodes behind the roots that had not been met, where `enters` allows."""
        first, others = self.first, self._others
        found = [node for node in dict.fromkeys(roots) if node not in first]
        first |= dict.fromkeys(found)
        # This is the one loop over the whole graph, so it does no more than it must.
        for node in found:
            for after, index in node.next_functions:
                if after not in first:
                    first[after] = node
                    if enters is None or enters(after):  # type: ignore[arg-type]
                        found.append(after)  # type: ignore[arg-type]
                elif after is not None:
                    (readers := others[after, index]).append(node)
                    if len(readers) == FEW and torch_autograd.gradient_type(after, index) in HALVES:
                        self.crowded.add((after, index))
        return found

    def of_crowded(self) -> list[Node]:
        """Return the nodes that may read a half tensor with many readers."""
        groups = ([self.first[edge[0]], *self._others[edge]] for edge in self.crowded)
        return [*filter(None, dict.fromkeys(itertools.chain.from_iterable(groups)))]


def refine_backward(roots: list[Node] | None = None, readers: Readers | None = None) -> None:
    """Put these hooks on what is left of the running backward pass. Call it from a prehook.

    If the pass builds a graph, its activation functions get their hooks too. `readers` saves a
    walk, if it holds just the graph behind `roots`.
    """
    number = torch_autograd.backward_number()
    is_plain = torch_tensors.is_ordinary()
    if number in _PASSES or not (is_plain or is_transformed() or torch_tensors.is_compiled()):
        return
    sums = _Sums()
    if _PASSES.setdefault(number, sums) is not sums:  # Another device's thread came first.
        return
    torch_autograd.after_backward(sums.close)
    running = torch_autograd.running_node()
    roots = roots or torch_autograd.running_roots() or [running]
    if readers is None or torch.is_grad_enabled() or not torch_autograd.writes_every_grad():
        readers = Readers()
        # A pass that was given `inputs` may be a small part of a long graph.
        nodes = readers.walk(roots, None if torch_autograd.writes_every_grad() else _runs)
        if torch.is_grad_enabled() and is_plain:
            sums.handles += refine_activations(nodes)
    nodes = readers.of_crowded()
    if roots != [running]:  # Autograd runs the newest node first, so newer ones have run.
        latest = torch_autograd.node_number(running)
        nodes = [node for node in nodes if torch_autograd.node_number(node) <= latest]
    sums.hold(readers.crowded, nodes)


def refine_traced_backward(results: list[Tensor]) -> None:
    """Have the hooks in place as the compiler traces backward, so that the sums join its graph."""
    for result in results:
        if result.grad_fn is not None and torch_tensors.is_compiled(result):
            result.grad_fn.register_prehook(lambda _: refine_backward())


def _runs(node: Node) -> bool:
    """Autograd cannot be asked about a leaf, or about the node that stands for a graph's input."""
    return bool(node.next_functions) and torch_autograd.will_run(node)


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
        if grad is None or grad.dtype not in HALVES or not _is_dense(grad):
            # A hook may not put a tensor in place of `None`, so the sum goes in the first
            # reader's zeros, if autograd still holds those.
            zeros = None if self._waiting or grad is not None else self._zeros
            is_plain = zeros is not None and torch_tensors.is_ordinary(zeros, self.value)
            if zeros is not None and is_plain and torch_tensors.is_held_elsewhere(zeros):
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
        self.value = _add(self.value, grad)
        return None

    def finish(self, grad: Tensor) -> Tensor:
        """Return the sum with one last gradient, rounded once."""
        self._follow_stream(grad)
        value, self.value, self._zeros = self.value, None, None
        assert value is not None
        return _add(value, grad).to(grad.dtype)

    def _follow_stream(self, grad: Tensor) -> None:
        """Each reader's backward runs on the stream that its forward did."""
        if not grad.is_cuda or torch_tensors.is_compiled(grad):
            return
        if (stream := torch.cuda.current_stream(grad.device)) != self._stream:
            if self.value is not None:
                stream.wait_stream(self._stream)
                self.value.record_stream(stream)
            self._stream = stream


def _is_dense(grad: Tensor) -> bool:
    is_plain = type(grad) is Tensor and grad.layout is torch.strided and not grad.is_nested
    return is_plain or torch_tensors.is_compiled(grad)


def _add(total: Tensor, grad: Tensor) -> Tensor:
    """Under `vmap`, a gradient may have a dimension that the sum so far lacks."""
    return total.add_(grad) if torch_tensors.is_ordinary(grad) else total + grad


def _depth(readers: list[Node]) -> int:
    """Return how many gradients may meet in one element. Those of `x[:, step]` meet no others."""
    slices = sorted(filter(None, map(torch_autograd.slice_of, readers)))
    is_apart = all(a[0] == b[0] and a[1] < a[2] <= b[1] for a, b in itertools.pairwise(slices))
    return len(readers) - len(slices[1:]) if is_apart else len(readers)
