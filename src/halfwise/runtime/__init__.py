"""Applies a policy to running code."""

from halfwise.runtime._autocast import autocast
from halfwise.runtime._cast import Cast

__all__ = ["Cast", "autocast"]
