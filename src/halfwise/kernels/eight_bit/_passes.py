"""The passes over an operand. They take any strides, and transpose nothing on the CPU."""

from typing import Any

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


@graph_op(lambda left, right: (left.new_empty(left.shape), right.new_empty(right.shape)))
def balance(left_squares: Tensor, right_squares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors that give two operands' channels equal sums of squares."""
    count = left_squares.numel()
    check_vector("left_squares", left_squares, count)
    check_vector("right_squares", right_squares, count)
    squares = left_squares.contiguous(), right_squares.contiguous()
    if (gpu := _triton.kernels_for(FAMILY, *squares)) and (found := gpu.balance(*squares)):
        return found
    if (kernels := kernels_for(*squares)) and addressable(left := torch.empty_like(squares[0])):
        right = torch.empty_like(left)
        kernels.balance(*map(Tensor.data_ptr, squares), count, left.data_ptr(), right.data_ptr())
        return left, right
    return reference.balance(*squares)


def _new_operand(matrix: Tensor, _: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The CPU's product takes either layout, and CUDA's needs each row to be dense."""
    rows, depth = matrix.shape
    depth = (depth + reference.BLOCK - 1) // reference.BLOCK * reference.BLOCK
    scales = matrix.new_empty(rows, dtype=torch.float32)
    if not matrix.is_cpu:
        return matrix.new_empty((rows, depth), dtype=dtype), scales
    strides = (1, rows) if _is_column_major(matrix) else (depth, 1)
    return matrix.new_empty_strided((rows, depth), strides, dtype=dtype), scales


@graph_op(_new_operand)
def quantise(matrix: Tensor, factors: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the smoothed and rotated rows in 8 bits, padded to whole blocks, and their scales.

    The scale of a row with inf or NaN in it is NaN.
    """
    _check_matrix(matrix)
    if dtype not in reference.LARGEST:
        raise TypeError(f"dtype must be int8 or float8_e4m3fn, not {type_name(dtype)}")
    if factors is not None:
        check_vector("factors", factors, matrix.shape[1])
        factors = factors.contiguous()
    values, scales = _new_operand(matrix, factors, dtype)
    gpu = _triton.kernels_for(FAMILY, matrix, factors, values)
    if gpu and gpu.quantise(matrix, factors, values, scales):
        return values, scales
    if kernels := kernels_for(matrix, values, values if factors is None else factors):
        is_flipped = _is_column_major(matrix)
        matrix = matrix if is_flipped else _with_dense_rows(matrix)
        kernel = kernels.quantise_columns if is_flipped else kernels.quantise_rows
        out = dtype != torch.int8, on_huge_pages(values).data_ptr(), scales.data_ptr()
        kernel(
            _described(matrix, is_flipped), address_or_null(factors), out, torch.get_num_threads()
        )
        return values, scales
    rounded, scales = reference.quantise(matrix, factors, dtype)
    return values.copy_(rounded), scales


def check_vector(name: str, vector: Tensor, length: int) -> None:
    if vector.shape != (length,) or vector.dtype != torch.float32:
        raise ValueError(
            f"{name} must be {length} float32 values, not {type_name(vector.dtype)} of shape "
            f"{tuple(vector.shape)}"
        )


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
