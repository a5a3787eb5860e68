"""Logits that are computed only if something other than their loss reads them.

A model's head is proved by watching it: reshaping, slicing rows, scaling, soft-capping and
`F.cross_entropy` are followed on the layer's input. For anything else, they are replayed.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_autograd, torch_dispatch, torch_tensors
from halfwise._core import PrecisionError, map_tensors, tensors_in
from halfwise.ops._linear_loss import Head, Labels, can_fuse, fused_loss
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

    def __init__(self, family: Family, head: Head, call: Any, is_turned: bool = False) -> None:
        self.family, self.head, self.call = family, head, call
        self.is_turned = is_turned  # Whether it is (batch, classes, time), as the stock loss wants.
        self.value: Any = None
        # The value's node as it was made, and as code that bypasses the mode found it. A write in
        # place changes that node.
        self.first_node: Any = None
        self.nodes_read: set[Any] = set()

    def run(self, resolve: Callable[[Any], Tensor]) -> Tensor:
        func, args, kwargs = self.call
        args, kwargs = map_tensors(resolve, (args, kwargs), Deferred)
        return func(*args, **kwargs)

    @property
    def shape(self) -> tuple[int, ...]:
        rows, classes = self.head.input.shape[:-1], len(self.head.weight)
        return (rows[0], classes, rows[1]) if self.is_turned else (*rows, classes)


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
    return family.add(_Recipe(family, head, (product, sources, {})))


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
        ctx.recipe, device = recipe, recipe.head.input.device
        stand_in = torch_tensors.without_memory(Deferred, recipe.shape, torch.float32, device)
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
    recipe, name = logits.recipe, getattr(func, "__name__", "").strip("_")
    if name in ("mul", "rmul") and len(args) == 2 and args[1] is logits:
        args = args[::-1]
    if not args or args[0] is not logits or "out" in kwargs:
        return None
    if func is F.cross_entropy:
        return _loss(recipe, *args[1:], **kwargs)
    if name in ("float", "to", "type", "contiguous", "transpose", "permute"):
        return _rearranged(logits, func, args, kwargs)
    if recipe.is_turned or (name not in _STEPS or (kwargs and name != "flatten")):
        return None
    head = _STEPS[name](recipe, func, *args[1:], **kwargs)
    return head and recipe.family.add(_Recipe(recipe.family, head, (func, args, kwargs)))


def _rearranged(logits: Deferred, func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    recipe, options = logits.recipe, (*args[1:], *kwargs.values())
    is_turned = recipe.is_turned
    if func.__name__ in ("transpose", "permute"):
        if logits.ndim != 3:
            return None
        is_turned = not is_turned
        if func(torch.empty(2, 3, 4, device="meta"), *args[1:], **kwargs).shape != (2, 4, 3):
            return None
    elif (func.__name__ == "type" and not options) or not all(
        type(o) in (torch.dtype, torch.device) and o in (torch.float32, logits.device)
        for o in options
    ):
        return None
    return recipe.family.add(_Recipe(recipe.family, recipe.head, (func, args, kwargs), is_turned))


def _reshaped(recipe: _Recipe, func: Any, *args: Any, **kwargs: Any) -> Head | None:
    head, result = recipe.head, func(torch.empty(recipe.shape, device="meta"), *args, **kwargs)
    if result.shape[-1:] != head.weight.shape[:1] or result.dtype != torch.float32:
        return None
    return head._replace(input=head.input.reshape(*result.shape[:-1], head.input.shape[-1]))


def _indexed(recipe: _Recipe, func: Any, index: Any) -> Head | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(type(part) in (int, slice, Tensor) or part is ... for part in parts):
        return None
    is_mask = [
        isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8) for part in parts
    ]
    used = sum(part.ndim if mask else 1 for part, mask in zip(parts, is_mask, strict=True))
    reaches_classes = any(part is ... for part in parts[:-1]) or used >= len(recipe.shape)
    last = parts[-1] if parts else ...
    if reaches_classes and not (last is ... or (type(last) is slice and last == slice(None))):
        return None
    if last is ... and used > len(recipe.shape):
        return None
    return recipe.head._replace(input=recipe.head.input[index])


def _scaled(recipe: _Recipe, func: Any, number: Any) -> Head | None:
    if type(number) not in (int, float) or not 1e-6 < abs(number) < 1e6:
        return None
    head, factor = recipe.head, number if "mul" in func.__name__ else 1 / number
    return (
        head._replace(cap=head.cap * factor)
        if head.cap
        else head._replace(scale=head.scale * factor)
    )


def _capped(recipe: _Recipe, func: Any) -> Head | None:
    return None if recipe.head.cap else recipe.head._replace(cap=1.0)


def _shifted(recipe: _Recipe, func: Any, other: Any) -> Head | None:
    head, classes = recipe.head, recipe.shape[-1]
    if not (
        type(other) is Tensor
        and (head.scale, head.cap, other.requires_grad) == (1, 0, False)
        and (other.dtype, other.device) == (torch.float32, head.input.device)
        and other.shape in ((classes,), (1, classes))[: len(recipe.shape)]
    ):
        return None
    return head._replace(bias=other.flatten() + (0 if head.bias is None else head.bias))


_STEPS: dict[str, Callable[..., Head | None]] = {
    **dict.fromkeys(("view", "reshape", "flatten"), _reshaped),
    **dict.fromkeys(("mul", "rmul", "div", "truediv"), _scaled),
    "getitem": _indexed,
    "tanh": _capped,
    "add": _shifted,
}


def _loss(
    recipe: _Recipe,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    labels = Labels(target, weight, ignore_index, label_smoothing)
    is_usual = (size_average, reduce) == (None, None) and reduction in ("none", "mean", "sum")
    has_classes_second = recipe.is_turned or len(recipe.shape) <= 2
    if not (is_usual and has_classes_second and can_fuse(recipe.head, labels)):
        return None
    recipe.family.has_loss = True
    return fused_loss(recipe.head, labels, reduction)
