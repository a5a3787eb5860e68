"""The `halfwise` command."""

from halfwise.cli._app import main

__all__ = ["main"]
