"""Printing that leaves the user's text as text."""

import sys
import textwrap
from collections.abc import Sequence

from rich.console import Console

from halfwise._core import printable


class InputError(Exception):
    """Something that the user can mend. It is shown as one line, with no traceback."""


def console() -> Console:
    """Return a console that reads no markup."""
    return Console(markup=False, emoji=False, highlight=False)


def print_wrapped(text: str, label: str = "") -> None:
    """Print a paragraph beside a label. In a pipe it stays one line, for grep."""
    text = printable(text)
    if sys.stdout.isatty():
        width = max(console().width - len(label), 20)
        lines = textwrap.wrap(text, width, break_on_hyphens=False)
        text = ("\n" + " " * len(label)).join(lines)
    print((label + text).rstrip(), flush=True)


def print_rows(rows: Sequence[tuple[str, str]]) -> None:
    """Print labels and their values in two columns."""
    width = max(len(label) for label, _ in rows) + 2
    for label, value in rows:
        print_wrapped(value, label.ljust(width))


def complain(message: object) -> None:
    """Write one line to standard error."""
    print(f"halfwise: {printable(message)}", file=sys.stderr)
