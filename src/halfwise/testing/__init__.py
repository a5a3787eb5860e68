"""Checks for people who write their own ops. Each raises `AssertionError` with the figures."""

from halfwise.testing._checks import check_backward, check_consistency, check_double_backward

__all__ = ["check_backward", "check_consistency", "check_double_backward"]
