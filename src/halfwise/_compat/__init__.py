"""All private or version-dependent API of PyTorch, with a module for each of its subsystems."""

from halfwise._compat._lookup import MISSING, require

__all__ = ["MISSING", "require"]
