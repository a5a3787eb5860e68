"""The private or version-dependent parts of PyTorch's tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from halfwise._compat._lookup import private
from halfwise._compat.torch_dispatch import has_dispatch_mode

_flatten_dense_tensors = private("torch._C._nn.flatten_dense_tensors")

# Tells whether a `torch.func` transform is running.
is_transforming: Callable[[], bool] = private("torch._C._are_functorch_transforms_active")
_is_jit_tracing = private("torch._C._is_tracing")
_is_batched = private("torch._C._functorch.is_legacy_batchedtensor", lambda tensor: False)
_is_key_included = private("torch._C._dispatch_tls_is_dispatch_key_included")
_is_alias_of = private("torch._C._is_alias_of", lambda tensor, other: tensor is other)
_BEFORE_DISPATCH = private("torch._C.DispatchKey.PreDispatch", needed_by="a policy")
_PLAIN = frozenset({Tensor, nn.Parameter})
_compilation = private("torch._guards.CompileContext.try_get", lambda: None)
# What a tracer puts in place of a plain tensor.
TRACED_TYPES = frozenset(
    {
        private("torch._subclasses.fake_tensor.FakeTensor"),
        private("torch._subclasses.functional_tensor.FunctionalTensor"),
    }
)


def is_ordinary(*tensors: Tensor | None) -> bool:
    """Tell whether these are dense tensors in eager mode, with no tracer or transform watching."""
    if (
        torch.compiler.is_compiling()
        or is_transforming()
        or forward_ad._current_level >= 0
        or _is_jit_tracing()
    ):
        return False
    for t in tensors:  # A generator would double the cost.
        if t is not None and (
            type(t) not in _PLAIN or t.layout is not torch.strided or t.is_nested or _is_batched(t)
        ):
            return False
    return True


def is_compiled(*tensors: Tensor | None) -> bool:
    """Tell whether these stand for dense tensors in a graph that may hold `halfwise::` ops.

    That is a graph of `torch.compile`, outside any transform. An exported one must run without us.
    """
    if torch.compiler.is_dynamo_compiling() or _compilation() is None:
        return False
    if torch.compiler.is_exporting() or is_transforming() or forward_ad._current_level >= 0:
        return False
    return all(
        t is None or (type(t) in TRACED_TYPES and t.layout is torch.strided and not t.is_nested)
        for t in tensors
    )


def is_watched() -> bool:
    """Tell whether a dispatch mode, a tracer or a transform has to see each ATen op."""
    return bool(
        has_dispatch_mode()
        or is_transforming()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
        or _is_key_included(_BEFORE_DISPATCH)
        or torch.compiler.is_compiling()
    )


def likely_size(tensor: Tensor) -> int:
    """Return the number of elements, to choose a kernel by. A dynamic shape gives its first value.

    Comparing the symbolic size itself would compile the graph again on each side of the threshold.
    """
    size: Any = tensor.numel()
    return size if type(size) is int else getattr(getattr(size, "node", None), "hint", None) or 0


def without_memory(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Return an instance of a subclass that has `__torch_dispatch__`, and holds no values."""
    return private("torch.Tensor._make_wrapper_subclass")(kind, shape, dtype=dtype, device=device)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Tell whether this is autograd's stand-in for zeros, which has no memory."""
    return tensor._is_zerotensor()


def is_held_elsewhere(tensor: Tensor) -> bool:
    """Tell whether C++ code, such as autograd's, refers to this very tensor."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def viewed(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def is_alias(tensor: Tensor, other: Tensor) -> bool:
    """Tell whether two tensors share a storage."""
    try:
        return bool(_is_alias_of(tensor, other))
    except RuntimeError:  # A sparse or batched tensor has none.
        return False


def version(tensor: Tensor) -> int:
    """Return the count of in-place changes that autograd knows of."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: list[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # An inference tensor has none.
        return [*map(version, tensors)]


def sparse_values(tensor: Tensor) -> Tensor:
    """Return the values of a sparse tensor, with repeated indices summed."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor.values()


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source to its target, in few launches."""
    if targets:
        torch._foreach_copy_(targets, sources)


def divide_all(tensors: list[Tensor], divisor: Tensor) -> None:
    torch._foreach_div_(tensors, divisor)


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def joined(tensors: list[Tensor]) -> Tensor:
    """Return a new tensor with all their elements, end to end."""
    ranks = {tensor.ndim for tensor in tensors}
    if ranks == {1} or len(tensors) == 1:
        return torch.cat(tensors if ranks == {1} else [tensors[0].reshape(-1)])
    return torch.stack(tensors) if ranks == {0} else _flatten_dense_tensors(tensors)
