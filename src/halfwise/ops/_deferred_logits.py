"""Logits that are computed only if something other than their loss reads them.

A model's head is proved by watching it. If it does anything that `_head_steps` cannot follow, its
steps are replayed on real logits.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_autograd, torch_dispatch, torch_tensors
from halfwise._core import PrecisionError, map_tensors, tensors_in
from halfwise.ops._head_steps import Logits, follow, other_arguments
from halfwise.ops._linear_loss import Head
from halfwise.policy import Args, Kwargs

_FACTS = "shape dtype device ndim layout requires_grad is_cpu is_cuda is_meta is_nested is_sparse"
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in _FACTS.split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}


def circumstances() -> tuple[Any, ...]:
    """Return what decides how autograd records an op here."""
    is_outside_function = torch_autograd.forward_grad_enabled()
    return torch.is_grad_enabled(), is_outside_function, torch_autograd.top_saved_tensor_hooks()


class Family:
    """The logits of one call of an output layer, and all that was made from them."""

    def __init__(self, head: Head) -> None:
        self._circumstances, self._is_inference = circumstances(), torch.is_inference_mode_enabled()
        # With nodes of their own, their gradients can be taken apart from the rest of the model's.
        self.sources = [t.view_as(t) for t in (head.input, head.factor, head.bias) if t is not None]
        self._members: list[weakref.ref[_Recipe]] = []
        self.is_real = self.has_loss = False

    @property
    def can_wait(self) -> bool:
        return not self.is_real and circumstances() == self._circumstances

    def add(self, recipe: "_Recipe") -> "Deferred":
        self._members.append(weakref.ref(recipe))
        return _Stand.apply(recipe, *self.sources)

    def make_real(self) -> None:
        """Compute every member that is still alive, in order, so that views share as they would."""
        if self.is_real:
            return
        self.is_real = True
        with self.as_at_first():
            for member in self._members:
                if recipe := member():
                    recipe.value = recipe.run(real)
                    recipe.first_node = recipe.value.grad_fn

    @contextlib.contextmanager
    def as_at_first(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_dispatch.without_modes())
            stack.enter_context(torch_dispatch.without_autocast())
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(torch.set_grad_enabled(self._circumstances[0]))
            if circumstances()[2] != self._circumstances[2]:  # A checkpoint's rerun would miss it.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, real))
            yield


class _Recipe:
    """One tensor, both as a head and as the call that would make it."""

    def __init__(self, family: Family, logits: Logits, call: Any) -> None:
        self.family, self.logits, self.call = family, logits, call
        self.value: Any = None
        # The value's node as it was made, and as code that bypasses the mode found it. A write in
        # place changes that node.
        self.first_node: Any = None
        self.nodes_read: set[Any] = set()

    def run(self, resolve: Callable[[Any], Tensor]) -> Tensor:
        func, args, kwargs = self.call
        args, kwargs = map_tensors(resolve, (args, kwargs), Deferred)
        return func(*args, **kwargs)


class Deferred(Tensor):
    """Stands for float32 logits, and has no memory."""

    recipe: _Recipe

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _QUERIES and not args[0].recipe.family.is_real:
            with torch_dispatch.without_modes():
                return func(*args, **kwargs)
        args, kwargs = map_tensors(real, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """TorchScript comes here, below autograd, which has recorded the op for `_Stand`."""
        with torch_dispatch.with_autograd():
            args, kwargs = map_tensors(
                lambda t: real(t, bypasses=True).detach(), (args, kwargs or {}), Deferred
            )
        return func(*args, **kwargs)


def defer(head: Head, product: Callable[..., Tensor]) -> Deferred:
    """Stand in for `product(input, factor, bias)`, which is the head's float32 logits."""
    family = Family(head)
    sources = (*family.sources, None)[:3]
    return family.add(_Recipe(family, Logits(head), (product, sources, {})))


def real(tensor: Tensor, bypasses: bool = False) -> Tensor:
    if not isinstance(tensor, Deferred):
        return tensor
    recipe = tensor.recipe
    recipe.family.make_real()
    if bypasses or not torch_autograd.forward_grad_enabled():  # The second is `Function.forward`.
        with torch_dispatch.without_modes():
            recipe.nodes_read.add(recipe.value.grad_fn)
    return recipe.value


def _afresh(logits: Deferred) -> Tensor:
    return logits.recipe.run(_afresh)


class _Stand(torch.autograd.Function):
    """Serves code that takes the stand-in itself into a graph, as `Function.apply` does."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *sources: Tensor) -> Tensor:
        ctx.recipe, shape, device = recipe, recipe.logits.shape, recipe.logits.head.input.device
        stand_in = torch_tensors.without_memory(Deferred, shape, torch.float32, device)
        stand_in.recipe = recipe
        return stand_in

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        recipe, family = ctx.recipe, ctx.recipe.family
        if recipe.nodes_read <= {recipe.first_node}:
            with family.as_at_first():  # Another reader's backward may have freed the first graph.
                value = recipe.run(_afresh)
        elif recipe.nodes_read == {recipe.value.grad_fn}:
            value = recipe.value
        else:
            raise PrecisionError(
                "The model wrote to its logits in place between two reads by autograd.Function or "
                "TorchScript, while they were put off for the loss. Write that op out of place, or "
                'give the output layer the rule "wide" in the policy\'s `modules`.'
            )
        wanted = [source for source in family.sources if source.requires_grad]
        found = iter(torch.autograd.grad(value, wanted, grad, True, torch.is_grad_enabled()))
        return None, *(next(found) if t.requires_grad else None for t in family.sources)


def through(func: Any, usual: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Run a call that may be given deferred logits. `usual(args, kwargs)` never sees those."""
    found = [t for t in tensors_in((args, kwargs)) if isinstance(t, Deferred)]
    if found and func in _QUERIES:
        return func(*args, **kwargs)
    if len(found) == 1 and found[0].recipe.family.can_wait:
        with torch_dispatch.without_modes(), torch_dispatch.without_autocast():
            if (result := _follow(found[0], func, args, kwargs)) is not None:
                return result
    return usual(*map_tensors(real, (args, kwargs)))


def _follow(logits: Deferred, func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    """Return a call's result without the logits, or `None` if that is not known to be the same."""
    family, others = logits.recipe.family, other_arguments(logits, func, args)
    result = None if others is None else follow(logits.recipe.logits, func, others, kwargs)
    if isinstance(result, Logits):
        return family.add(_Recipe(family, result, (func, args, kwargs)))
    family.has_loss |= result is not None
    return result
