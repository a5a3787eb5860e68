"""Showing true gradients to the hooks on intermediate tensors, while the loss is scaled."""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from halfwise._compat import torch_autograd
from halfwise.runtime._cublas import Float32Sums

_KEY = "halfwise_backward"


@contextlib.contextmanager
def running(backward: Any) -> Iterator[None]:
    """Make `backward` known to the hooks that the block runs, on whichever thread they run."""
    before = torch_autograd.stashed(_KEY)
    sums = Float32Sums() if backward.refines else None
    try:
        torch_autograd.stash(_KEY, weakref.ref(backward))
        yield
    finally:
        torch_autograd.stash(_KEY, before)
        if sums:
            sums.release()


def running_backward() -> Any:
    """Return the backward pass of a prepared optimizer that called this hook, if one did."""
    reference = torch_autograd.stashed(_KEY)
    return reference and reference()


def unscale_for_hooks(tensor: Tensor) -> None:
    """Have any hook that is registered on this tensor from now on see its true gradient."""
    if tensor.grad_fn is not None and torch_autograd.gradient_hooks(tensor) is None:
        torch_autograd.set_gradient_hooks(tensor, _Hooks(tensor))


class _Hooks(OrderedDict[int, Any]):
    def __init__(self, tensor: Tensor) -> None:
        self._tensor: weakref.ref[Tensor] | None = weakref.ref(tensor)

    def __setitem__(self, key: int, hook: Callable[[Tensor], Any]) -> None:
        if self._tensor and (tensor := self._tensor()) is not None:
            torch_autograd.connect_gradient_hooks(
                tensor
            )  # Only now: an in-place op changes its node.
            self._tensor = None
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        # PyTorch's own, such as FSDP's, only want to know when the gradient arrives.
        is_torchs = home.startswith("torch.distributed")
        super().__setitem__(key, hook if is_torchs else functools.partial(_call, hook))


def _call(hook: Callable[[Tensor], Any], grad: Tensor) -> Any:
    backward = running_backward()
    return hook(grad) if backward is None else backward.call_unscaled(hook, grad)
