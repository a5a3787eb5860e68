"""8-bit matrix products, and the passes that prepare them. The reference has the arithmetic."""

from halfwise.kernels.eight_bit._passes import balance, quantise, sum_squares
from halfwise.kernels.eight_bit._product import multiply
from halfwise.kernels.eight_bit.reference import restore

__all__ = ["balance", "multiply", "quantise", "restore", "sum_squares"]
