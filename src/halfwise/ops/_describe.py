"""What is known about a function before its arguments are seen."""

import dataclasses
from collections.abc import Callable
from typing import Any

from halfwise import _torch
from halfwise.ops import (
    _attention,
    _bags,
    _elementwise,
    _gather,
    _indexing,
    _losses,
    _lstm,
    _norms,
    _pooling,
    _products,
    _softmax,
    _sound,
)
from halfwise.policy._names import canonical, catalogue, is_in_place
from halfwise.policy._table import Kind, default_entry

# Our own code for half inputs. Each has its function's signature, and may return NotImplemented.
_FAMILIES = (
    _attention, _bags, _elementwise, _gather, _indexing, _losses, _lstm, _norms, _pooling,
    _products, _softmax, _sound,
)  # fmt: skip
_KERNELS: dict[Any, Any] = {
    func: kernel for family in _FAMILIES for func, kernel in family.KERNELS.items()
}


@dataclasses.dataclass(frozen=True, slots=True)
class Op:
    """One spelling of an op."""

    func: Callable[..., Any]
    name: str
    rule: str
    kind: Kind
    in_place: bool = False
    kernel: Callable[..., Any] | None = None


def describe(func: Callable[..., Any]) -> Op:
    """Look a function up in the op table. One that is not PyTorch's own is left untouched."""
    spelling = getattr(func, "__name__", "")
    if isinstance(func, _torch.OPERATOR_TYPES):
        namespace, _, spelling = _torch.operator_name(func).partition("::")
        if namespace != "aten":
            return Op(func, f"{namespace}::{spelling}", "follow", Kind.UNTOUCHED)
    name = canonical(spelling)
    home = getattr(func, "__module__", None) or "torch"
    is_ours = home.partition(".")[0] in ("torch", "halfwise")
    if name not in catalogue() or not is_ours or home.startswith(_NOT_OPS):
        return Op(func, "", "follow", Kind.UNTOUCHED)
    return Op(func, name, *default_entry(name), is_in_place(spelling), _KERNELS.get(func))


# These share names with ops (`gather`, `normal_`), but write into the tensors they are given.
_NOT_OPS = ("torch.distributed", "torch.nn.init")
