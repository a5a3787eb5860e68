"""The `halfwise` command."""

import sys
from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its status."""
    try:
        from halfwise.cli._app import run  # Importing takes long enough to be interrupted.

        run(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
