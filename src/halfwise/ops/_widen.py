"""The shared way to make any op right: compute in a wider type, and round the result once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_autograd, torch_tensors
from halfwise.ops._floats import asked_type, cast, map_call
from halfwise.policy import Args, Kwargs


def widened(
    func: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    wide: torch.dtype = torch.float32,
    result: torch.dtype | None = None,
    written: Sequence[Tensor | None] = (),
    has_sparse_gradient: bool = False,
) -> Any:
    """Call `func` on `wide` copies of its float inputs, and cast what it returns to `result`.

    Every order of derivative runs in `wide` too. Backward keeps the narrow inputs, not their
    copies. `written` lists the inputs that the op updates, such as running statistics.
    """
    copies: list[tuple[Tensor, Tensor]] = []

    def widen(tensor: Tensor) -> Tensor:
        if tensor.dtype == wide:
            return tensor
        copy = _Widen.apply(tensor, wide) if has_sparse_gradient else tensor.to(wide)
        copies.append((tensor, copy))
        return copy

    args, kwargs = map_call(widen, args, kwargs)
    asked = asked_type(args, kwargs)
    if asked in (torch.float16, torch.bfloat16, torch.float32) and asked != wide:
        # An output type says how to round the result, not how to sum it.
        args, result = tuple(wide if arg is asked else arg for arg in args), asked
        kwargs = {key: wide if value is asked else value for key, value in kwargs.items()}
    elif asked is not None:
        result = None
    updated = [pair for pair in copies if any(pair[0] is tensor for tensor in written)]
    kept = [pair for pair in copies if not any(pair is other for other in updated)]
    if kept and torch.is_grad_enabled() and _can_save_narrow(kept):
        with _SaveNarrow(kept):
            output = func(*args, **kwargs)
    else:
        output = func(*args, **kwargs)
    for original, copy in updated:
        if original.shape != copy.shape:  # A per-channel observer sizes its buffers on first use.
            original.resize_(copy.shape)
        # A compiler does not see a write through `.data`.
        (original.detach() if torch.compiler.is_compiling() else original.data).copy_(copy.detach())
    return output if result is None else cast(output, result)


class _Widen(torch.autograd.Function):
    """A cast that lets a sparse gradient through, which `Tensor.to` refuses. Autograd casts it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _can_save_narrow(copies: list[tuple[Tensor, Tensor]]) -> bool:
    return (
        torch_tensors.is_ordinary(*(original for original, _ in copies))
        and not kernels.is_tiny(sum(copy.numel() for _, copy in copies))
        and torch_autograd.saved_tensor_hooks_allowed()
        and not any(original.is_meta or original.is_inference() for original, _ in copies)
    )


class _SaveNarrow(torch.autograd.graph.saved_tensors_hooks):
    """Saves the original wherever autograd would save its wide copy, or a view of that copy.

    Hooks do not nest, so this hands what it saves to the ones already in force: checkpointing and
    offloading keep working.
    """

    def __init__(self, copies: list[tuple[Tensor, Tensor]]) -> None:
        save, load = hooks_in_force()
        # The graph keeps both hooks alive, so they may hold no tensor once the op has run.
        self._by_address = by_address = {
            copy.untyped_storage().data_ptr(): (original, copy)
            for original, copy in copies
            if copy.numel() and copy.itemsize > original.itemsize
        }

        def pack(tensor: Tensor) -> Any:
            address = (
                tensor.untyped_storage().data_ptr() if torch_tensors.is_ordinary(tensor) else 0
            )
            if address not in by_address:
                return save(tensor), None
            original, copy = by_address[address]
            if (
                torch_tensors.version(copy) or copy.dtype != tensor.dtype
            ):  # no longer the same values
                return save(tensor), None
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return save(original), (copy.dtype, copy.stride(), view)

        def unpack(packed: Any) -> Tensor:
            saved, layout = packed
            tensor = load(saved)
            if layout is None:
                return tensor
            dtype, strides, view = layout
            copy = tensor.new_empty_strided(tensor.shape, strides, dtype=dtype)
            return copy.copy_(tensor.detach()).as_strided(*view)

        super().__init__(pack, unpack)

    def __exit__(self, *exception: object) -> None:
        self._by_address.clear()
        super().__exit__(*exception)


def hooks_in_force() -> torch_autograd.Hooks:
    """Return the hooks that save and load a tensor now, or a pair that acts as autograd would."""
    return torch_autograd.top_saved_tensor_hooks() or (_save, _load)


def _save(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), torch_tensors.version(tensor)


def _load(saved: tuple[Tensor, int]) -> Tensor:
    # Under hooks, autograd leaves this check to us.
    tensor, version = saved
    if torch_tensors.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is at version "
            f"{torch_tensors.version(tensor)}; expected version {version}."
        )
    return tensor
