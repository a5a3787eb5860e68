"""Checks for people who write their own ops. Each raises `AssertionError` with the figures."""

from halfwise.testing._checks import check_backward, check_consistency, check_double_backward
from halfwise.testing._isolation import Surroundings as Surroundings
from halfwise.testing._tensors import leaves_of as leaves_of

__all__ = ["check_backward", "check_consistency", "check_double_backward"]
