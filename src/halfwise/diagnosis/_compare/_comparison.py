"""The result of `compare`, and how it prints."""

import dataclasses
import html
import math
import shutil
import textwrap
from typing import final

from halfwise.policy import Policy


@final
@dataclasses.dataclass(frozen=True)
class Row:
    """How one setting did in a comparison.

    Attributes:
        name: such as `"float32"`, `"autocast bfloat16"` or `"halfwise bfloat16, master"`.
        policy: its `Policy`, or `None` for float32 and autocast.
        error: the outputs' error against float32, by the metric, on the worst example. It is
            infinite after an overflow, a NaN or an exception.
        gradient_error: the relative L2 error of the whole gradient, or `None` without a loss.
        seconds: the median time of a step, which is infinite after a failure.
        peak_bytes: the most that a step held, weights and optimizer state included, or `None` after
            a failure.
        failure: why it could not be measured, or `None`.
    """

    __module__ = "halfwise.diagnosis"

    name: str
    policy: Policy | None
    error: float
    gradient_error: float | None
    seconds: float
    peak_bytes: int | None
    failure: str | None


@final
@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured. Print it, or show it in a notebook.

    Attributes:
        rows: a `Row` for each setting, with float32's first.
        recommended: the row to use.
        notes: the paragraphs under the table: the recommendation, and then what else to know.
    """

    __module__ = "halfwise.diagnosis"

    rows: list[Row]
    recommended: Row
    notes: list[str]
    _caption: str

    def __repr__(self) -> str:
        columns = self._columns()
        columns[0] = [
            *(f"  {title}" for title in columns[0][:2]),
            *(f"{'*' if row is self.recommended else ' '} {row.name}" for row in self.rows),
        ]
        widths = [max(map(len, column)) for column in columns]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in zip(*columns, strict=True)
        ]
        lines.insert(2, "  " + "-" * (sum(widths) + 2 * len(widths) - 4))
        caption, *notes = map(_wrapped, [self._caption, *self.notes])
        notes[0] += "".join(f"\n    {line}" for line in self._code())
        return "\n\n".join([caption, "\n".join(lines), *notes])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str], style: str = "") -> str:
            sides = ["left", *["right"] * (len(cells) - 1)]
            parts = (
                f'<{tag} style="text-align: {side}">{html.escape(cell.strip())}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f'<tr style="{style}">{"".join(parts)}</tr>'

        columns = self._columns()
        head = line("th", [" ".join(column[:2]) for column in columns])
        body = "".join(
            line("td", cells, "font-weight: bold" * (row is self.recommended))
            for row, *cells in zip(self.rows, *(column[2:] for column in columns), strict=True)
        )
        caption, *notes = (f"<p>{html.escape(text)}</p>" for text in (self._caption, *self.notes))
        notes[0] += "".join(f"<pre>{html.escape(line)}</pre>" for line in self._code())
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        return f"<div>{caption}{table}{''.join(notes)}</div>"

    def _code(self) -> list[str]:
        """Return the line that makes the recommended policy. One with rules is the user's own."""
        policy = self.recommended.policy
        is_plain = policy and not policy.ops and not policy.modules
        return [f"policy = hw.{policy!r}".replace("'", '"')] if is_plain else []

    def _columns(self) -> list[list[str]]:
        """Return each column, as two lines of title and then a cell for each row."""
        rows, base = self.rows, self.rows[0].seconds
        columns = [
            ["", "setting", *(row.name for row in rows)],
            ["output", "error", *(_error(row, row.error) for row in rows)],
            ["gradient", "error", *(_error(row, row.gradient_error or 0) for row in rows)],
            ["step", "time", *(_time(row.seconds) for row in rows)],
            ["", "speed", *(_speed(base, row.seconds) for row in rows)],
            ["peak", "memory", *(_memory(row.peak_bytes) for row in rows)],
        ]
        if rows[0].gradient_error is None:
            del columns[2]
        return columns


def _wrapped(text: str) -> str:
    width = max(min(shutil.get_terminal_size().columns, 80), 20)
    return textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False)


def _error(row: Row, error: float) -> str:
    if math.isinf(error):
        return "-" if row.failure else "inf"
    return f"{error:.1e}" if error else "0"


def _time(seconds: float) -> str:
    if math.isinf(seconds):
        return "-"
    return f"{_figure(seconds)} s" if seconds >= 1 else f"{_figure(1e3 * seconds)} ms"


def _speed(base: float, seconds: float) -> str:
    return "-" if math.isinf(base + seconds) else f"{base / seconds:.2f}x"


def _memory(size: int | None) -> str:
    if size is None:
        return "-"
    power = min(max((size.bit_length() - 1) // 10, 1), 3)
    return f"{_figure(size / 1024**power)} {'KMG'[power - 1]}iB"


def _figure(number: float) -> str:
    """Return about three digits, and never an exponent."""
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f}"
