"""Noticing a plain backward pass into code that belongs to no prepared model.

Nothing says which tensors leave a block, so its latest living results stand for them. Backward
reaches those first, and the first that it reaches has the rest of the pass refined.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from halfwise._compat import torch_autograd, torch_dispatch
from halfwise.runtime._cublas import float32_sums_in_backward
from halfwise.runtime._gradient_hooks import running_backward
from halfwise.runtime._readers import FEW, refine_backward


class Results:
    """The latest results of a thread's blocks. It keeps none of them alive."""

    def __init__(self) -> None:
        self.latest: collections.deque[weakref.ref[Tensor]] = collections.deque(maxlen=1024)
        self.has_model = False  # Whether a prepared model has run, which looks behind its outputs.

    def expect_backward(self) -> None:
        """Hook the last few results that a gradient can reach, and start afresh."""
        if self.latest:
            is_brief = self.has_model and len(self.latest) <= FEW
            expect_backward((reference() for reference in reversed(self.latest)), is_brief)
            self.latest.clear()
        self.has_model = False


def expect_backward(tensors: Iterable[Tensor | None], is_brief: bool = False) -> None:
    """Have a backward pass that reaches one of the first few of these refined."""
    hook = functools.partial(_on_gradient, is_brief)
    with torch_dispatch.without_modes():
        nodes = (tensor.grad_fn for tensor in tensors if tensor is not None)
        for node in itertools.islice(filter(None, nodes), 16):
            node.register_prehook(hook)


def _on_gradient(is_brief: bool, _: object) -> None:
    float32_sums_in_backward()
    backward, node = running_backward(), torch_autograd.running_node()
    if backward and backward.refines and backward.has_seen(node):
        return
    # A few calls after a model, such as a loss's, are not worth a second walk of its graph.
    if not is_brief or torch.is_grad_enabled() or _is_near_a_long_list(node):
        refine_backward()


def _is_near_a_long_list(node: torch.autograd.graph.Node) -> bool:
    """Tell whether one of the last few ops had many inputs, as `cat` may."""
    nodes = [node]
    for each in itertools.islice(nodes, 4 * FEW):
        if len(each.next_functions) > FEW:
            return True
        nodes += [after for after, _ in each.next_functions if after is not None]
    return False
