"""Gradients that a kernel cannot give: those with a graph of their own, and batches of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_tensors
from halfwise.ops._floats import float_tensors, widest


def needs_rerun(*grads: Tensor | None) -> bool:
    """Tell whether a backward pass that was given these has to be made of PyTorch ops."""
    return torch.is_grad_enabled() or not (
        torch_tensors.is_ordinary(*grads) or torch_tensors.is_compiled(*grads)
    )


def counted(kernel: Callable[..., Any], formula: Callable[..., Any], *arguments: Any) -> Any:
    """Return a native kernel's result. A FLOP counter cannot see it, so it is shown the formula."""
    if torch_dispatch.is_counting_flops():
        with torch_dispatch.without_autocast():
            formula(*arguments)
    return kernel(*arguments)


def rerun_gradients(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    needs: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Run `function` on wide copies of the inputs, and return the gradients that are needed.

    Autograd rounds each to its input's type when backward returns it.
    """
    create_graph = torch.is_grad_enabled()
    dtype = widest([torch.float32, *(tensor.dtype for tensor in inputs)])
    with torch.enable_grad(), torch_dispatch.without_autocast():
        wide = [tensor.to(dtype, copy=True) for tensor in inputs]
        pairs = [
            (output, grad.to(dtype))
            for output, grad in zip(float_tensors([function(*wide)]), grads, strict=True)
            if grad is not None and output.requires_grad
        ]
        outputs, seeds = zip(*pairs, strict=True)
        wanted = [tensor for tensor, need in zip(wide, needs, strict=False) if need]
        found = iter(
            torch.autograd.grad(
                outputs, wanted, seeds, create_graph=create_graph, allow_unused=True
            )
        )
    return [next(found) if need else None for need in needs]
