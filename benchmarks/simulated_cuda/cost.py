"""What a piece of work costs. Each of its tensors is read once, written once, or both."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

_FREE = ("empty", "new_empty", "resize_", "set_", "_unsafe_view", "is_", "lift")
# These write to, or take a shape from, a first argument that they do not read.
_BLIND = ("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "new_", "bernoulli_")
# These read only the rows that they pick from their first argument.
_LOOKUPS = ("embedding", "_embedding_bag", "index", "index_select", "gather", "nll_loss_forward")
# Arguments that only give a shape, and one that the schema wrongly says is written.
_UNREAD = {("max_pool2d_with_indices_backward", "self"), ("nll_loss_backward", "self")}
_UNWRITTEN = {("_fused_adamw_", "grads")}
# Kernels that find their tensors in a table, with the traffic for each byte of those. The update
# reads a weight, its gradient and two moments, and writes three of the four.
_PASSES = {"_update": 7 / 4, "_sum_chunks": 1}


class Work(NamedTuple):
    name: str
    launches: int
    bytes: int


def is_free(op: Any) -> bool:
    return op.is_view or op.__name__.startswith(_FREE)


def of_op(op: Any, args: Any, kwargs: Any, made: list[Tensor]) -> Work:
    """An ATen op counts as one launch, however many kernels it has."""
    name = op.overloadpacket.__name__
    if is_free(op):
        return Work(name, 0, 0)
    total, given = _bytes(made), op._schema.arguments
    values = dict(zip((each.name for each in given), args, strict=False)) | kwargs
    for place, each in enumerate(given):
        size = _bytes(tree_leaves(values.get(each.name)))
        if each.alias_info and each.alias_info.is_write and (name, each.name) not in _UNWRITTEN:
            total += size
        if place == 0 and name in _LOOKUPS:
            rows = args[1].numel() / max(len(made[0]), 1) if name == "_embedding_bag" else 1
            size = min(size, round(_bytes(made[:1]) * rows))
        is_blind = place == 0 and (name.startswith(_BLIND) or name.endswith("_like"))
        if not (is_blind or each.is_out or (name, each.name) in _UNREAD):
            total += size
    return Work(name, 1, total)


def of_triton(launches: Sequence[Any], sizes: dict[int, int]) -> Work:
    """Each of our kernels is a launch. Those that make up one op share its tensors."""
    names = [launch.kernel.__name__ for launch in launches]
    total = _bytes(tree_leaves([launch.arguments for launch in launches]))
    for name in _PASSES.keys() & names:
        table = launches[names.index(name)].arguments[0]
        addresses = (ctypes.c_int64 * len(table)).from_address(table.data_ptr())
        total += round(_PASSES[name] * sum(sizes.get(address, 0) for address in addresses))
    return Work("triton " + " ".join(dict.fromkeys(names)), len(launches), total)


def _bytes(values: Iterable[Any]) -> int:
    """Count each distinct tensor, without the repeats of a broadcast one."""
    sizes = {}
    for tensor in (value for value in values if isinstance(value, Tensor)):
        stored = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        sizes[tensor.data_ptr()] = math.prod(stored) * tensor.itemsize if tensor.numel() else 0
    return sum(sizes.values())
