"""The passes over an operand. They take any strides, and transpose nothing on the CPU."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from halfwise._core import type_name
from halfwise.kernels import _triton
from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._graph_ops import graph_op
from halfwise.kernels._memory import on_huge_pages
from halfwise.kernels._tensors import TYPE_CODES, address_or_null, addressable
from halfwise.kernels.eight_bit import reference

FAMILY = "halfwise.kernels.eight_bit"
Vector = TypeVar("Vector", Tensor, Tensor | None)


def _new_sums(matrix: Tensor) -> tuple[Tensor, ...]:
    return tuple(matrix.new_empty(matrix.shape[dim], dtype=torch.float32) for dim in (0, 1, 1))


@graph_op(_new_sums)
def sum_squares(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sum of squares of each row and of each column, and each column's sum."""
    _check_matrix(matrix)
    if (gpu := _triton.kernels_for(FAMILY, matrix)) and (found := gpu.sum_squares(matrix)):
        return found
    if kernels := kernels_for(matrix):
        rows, columns, sums = _new_sums(matrix)
        if addressable(rows):  # Under a fake tensor mode it is not.
            matrix = _with_dense_rows(matrix)
            places = rows.data_ptr(), columns.data_ptr(), sums.data_ptr()
            kernels.sum_squares(_described(matrix), *places, torch.get_num_threads())
            return rows, columns, sums
    return reference.sum_squares(matrix)


@graph_op(lambda *vectors: tuple(vector.new_empty(vector.shape) for vector in vectors))
def balance(
    left_squares: Tensor, right_squares: Tensor, left_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the factors that give two operands' channels equal sums of squares, and a direction.

    That is the left operand's mean row, smoothed and of length 1. It is zeros if there is none.
    """
    count = left_squares.numel()
    given = (
        dense_vector("left_squares", left_squares, count),
        dense_vector("right_squares", right_squares, count),
        dense_vector("left_sums", left_sums, count),
    )
    if (gpu := _triton.kernels_for(FAMILY, *given)) and (found := gpu.balance(*given)):
        return found
    if (kernels := kernels_for(*given)) and addressable(left := torch.empty_like(given[0])):
        found = left, torch.empty_like(left), torch.empty_like(left)
        kernels.balance(*map(Tensor.data_ptr, given), count, *map(Tensor.data_ptr, found))
        return found
    return reference.balance(*given)


def _new_operand(
    matrix: Tensor, dtype: torch.dtype, _: Tensor | None = None, direction: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The CPU's product takes either layout, and CUDA's needs each row to be dense."""
    rows, depth = matrix.shape
    depth = (depth + reference.BLOCK - 1) // reference.BLOCK * reference.BLOCK
    strides = (1, rows) if matrix.is_cpu and _is_column_major(matrix) else (depth, 1)
    values = matrix.new_empty_strided((rows, depth), strides, dtype=dtype)
    scales = matrix.new_empty(rows, dtype=torch.float32)
    return values, scales, scales.new_empty(0 if direction is None else rows)


@graph_op(_new_operand)
def quantise(
    matrix: Tensor,
    dtype: torch.dtype,
    factors: Tensor | None = None,
    direction: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows in 8 bits, padded to whole blocks, with their scales and their shares.

    The scale of a row with inf or NaN in it is NaN. Without a direction there are no shares.
    """
    _check_matrix(matrix)
    if dtype not in reference.LARGEST:
        raise TypeError(f"dtype must be int8 or float8_e4m3fn, not {type_name(dtype)}")
    factors = dense_vector("factors", factors, matrix.shape[1])
    direction = dense_vector("direction", direction, matrix.shape[1])
    values, scales, shares = operand = _new_operand(matrix, dtype, factors, direction)
    tensors = [t for t in (matrix, values, factors, direction) if t is not None]
    gpu = _triton.kernels_for(FAMILY, *tensors)
    if gpu and gpu.quantise(matrix, factors, direction, *operand):
        return operand
    if kernels := kernels_for(*tensors):
        is_flipped = _is_column_major(matrix)
        matrix = matrix if is_flipped else _with_dense_rows(matrix)
        kernel = kernels.quantise_columns if is_flipped else kernels.quantise_rows
        smoothing = address_or_null(factors), address_or_null(direction)
        places = on_huge_pages(values).data_ptr(), scales.data_ptr(), shares.data_ptr()
        out = dtype != torch.int8, *places
        kernel(_described(matrix, is_flipped), smoothing, out, torch.get_num_threads())
        return operand
    rounded, scales, shares = reference.quantise(matrix, dtype, factors, direction)
    return values.copy_(rounded), scales, shares


def dense_vector(name: str, vector: Vector, length: int) -> Vector:
    """Return the argument as native code can read it, or raise if it is no such vector."""
    if vector is None:
        return vector
    if vector.shape != (length,) or vector.dtype != torch.float32:
        raise ValueError(
            f"{name} must be {length} float32 values, not {type_name(vector.dtype)} of shape "
            f"{tuple(vector.shape)}"
        )
    return vector.contiguous()


def _check_matrix(matrix: Tensor) -> None:
    if matrix.ndim != 2 or not matrix.numel():
        raise ValueError(f"matrix must have rows and columns, not shape {tuple(matrix.shape)}")
    if matrix.dtype not in TYPE_CODES:
        raise TypeError(f"matrix must be float32 or half, not {type_name(matrix.dtype)}")


def _is_column_major(matrix: Tensor) -> bool:
    return matrix.stride(0) == 1 and matrix.stride(1) != 1 and matrix.shape[0] != 1


def _with_dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _described(matrix: Tensor, is_flipped: bool = False) -> tuple[Any, ...]:
    shape = matrix.shape[::-1] if is_flipped else matrix.shape
    return TYPE_CODES[matrix.dtype], matrix.data_ptr(), *shape, matrix.stride(int(is_flipped))
