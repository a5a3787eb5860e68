"""The precision policy: the value, the table of default rules, and the file format."""

from halfwise.policy._conditions import When
from halfwise.policy._policy import Policy

__all__ = ["Policy", "When"]
