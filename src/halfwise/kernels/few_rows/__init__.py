"""The product of a few rows and a large half matrix, as in generating a token."""

from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch
from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._observe import observed
from halfwise.kernels._survey import Memo, routine_kernels, survey
from halfwise.kernels._tensors import HALF_CODES, TYPE_CODES, address_or_null, addressable

_CPU = torch.device("cpu")
# For each form of the arguments that needed no copies: the result's shape, and the kernel's sizes.
_LAUNCHES = Memo()


@observed
def few_rows(rows: Tensor, weight: Tensor, bias: Tensor | None, flips: bool) -> Tensor:
    """Return `rows @ weight + bias`, rounded once. If `flips`, the weight is given transposed.

    Float32 rows are first rounded to the weight's type.
    """
    half = weight.dtype
    if half not in HALF_CODES or rows.dtype not in (half, torch.float32):
        raise TypeError("weight must be float16 or bfloat16, and rows the same or float32")
    matrix = weight.t() if flips else weight
    if matrix.ndim != 2 or rows.shape[-1:] != matrix.shape[:1]:
        raise ValueError(f"cannot multiply {tuple(rows.shape)} by {tuple(matrix.shape)}")
    if bias is not None and (bias.shape, bias.dtype) != (matrix.shape[1:], half):
        raise ValueError("bias must have a value for each column, in the weight's type")
    shape, by_columns = (*rows.shape[:-1], matrix.shape[1]), not matrix.is_contiguous()
    kernels = kernels_for(rows, weight, weight if bias is None else bias)
    has_work = rows.numel() and matrix.numel()
    if not (kernels and has_work and addressable(out := weight.new_empty(shape))):
        return reference(rows, weight, bias, flips)
    lines = matrix.t() if by_columns else matrix
    dense = rows.contiguous(), lines.contiguous(), None if bias is None else bias.contiguous()
    codes = TYPE_CODES[rows.dtype], HALF_CODES[half]
    launch = shape, half, codes, rows.numel(), (*matrix.shape, by_columns)
    is_as_given = all(a is b for a, b in zip(dense, (rows, lines, bias), strict=True))
    if is_as_given and (form := survey((rows, weight, bias), 3)[0]):
        _LAUNCHES[form, flips] = launch
    return _launch(kernels, launch, [*map(address_or_null, dense)], out)


def few_rows_again(rows: Tensor, weight: Tensor, bias: Tensor | None, flips: bool) -> Tensor | None:
    """Do the same for a form that has been checked before; else return `None`."""
    if kernels := routine_kernels():
        form, places = survey((rows, weight, bias), 3)
        if form and (launch := _LAUNCHES.get((form, flips))):
            out = torch.empty(launch[0], dtype=launch[1], device=_CPU)
            return _launch(kernels, launch, places, out)
    return None


def reference(rows: Tensor, weight: Tensor, bias: Tensor | None, flips: bool) -> Tensor:
    with torch_dispatch.without_autocast():
        result = rows.to(weight.dtype).float() @ (weight.t() if flips else weight).float()
        return (result if bias is None else result + bias).to(weight.dtype)


def _launch(kernels: Any, launch: Any, places: list[int], out: Tensor) -> Tensor:
    _, _, codes, size, sizes = launch
    weight = codes[1], places[1], places[2], *sizes
    kernels.few_rows((codes[0], places[0], size), weight, out.data_ptr(), torch.get_num_threads())
    return out
