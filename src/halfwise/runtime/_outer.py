"""Recognising an outer product. It sums nothing, so half would only cost it digits."""

import functools
from typing import Any

from torch import Tensor

from halfwise.ops._describe import Op
from halfwise.policy._arguments import Args, Kwargs, argument


def is_outer_product(op: Op, args: Args, kwargs: Kwargs, floats: list[Tensor]) -> bool:
    """Tell whether each element of this product has a single term."""
    if op.name in ("matmul", "mm", "bmm", "inner"):
        position = -1 if op.func is Tensor.__rmatmul__ else 0
        left: Any = args[position] if args else kwargs.get("input")
        return _is_dense(left, *floats) and left.shape[-1:] == (1,)
    if op.name == "tensordot":
        dims = argument(op.name, op.func, args, kwargs, "dims")
        if isinstance(dims, int):
            return 0 <= dims <= floats[0].dim() and floats[0].shape[::-1][:dims] == (1,) * dims
        return isinstance(dims, list | tuple) and not any(isinstance(d, int) or d for d in dims)
    if op.name == "einsum" and args and isinstance(args[0], str):
        places = _summed(args[0])
        return not places or (
            _is_dense(*floats)
            and all(at < len(floats) and floats[at].shape[dim:][:1] == (1,) for at, dim in places)
        )
    return False


@functools.lru_cache(maxsize=1024)
def _summed(equation: str) -> list[tuple[int, int]]:
    """Return the operand and dimension of each subscript that an einsum sums over."""
    inputs, arrow, output = "".join(equation.split()).partition("->")
    places = []
    for at, term in enumerate(inputs.split(",")):
        before, _, after = term.partition("...")
        for dim, letter in (*enumerate(before), *enumerate(after, -len(after))):
            if letter not in output if arrow else inputs.count(letter) > 1:
                places.append((at, dim))
    return places


def _is_dense(*values: Any) -> bool:
    return all(isinstance(value, Tensor) and not value.is_nested for value in values)
