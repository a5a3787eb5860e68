"""The phrases that the terminal text and the page share. All of them are safe to print."""

import collections
import linecache
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from halfwise._core import printable
from halfwise.diagnosis._findings import Finding, Summary

LONGEST_QUOTE = 200


@dataclass(frozen=True)
class Sources:
    """What is known of the code that findings point at."""

    lines: Mapping[str, str]  # `file:line` -> its text, where that could be read
    folder: str = ""  # files under this one are shown relative to it

    def place(self, finding: Finding) -> str:
        folder = os.path.join(self.folder, "")
        return printable(finding.source.removeprefix(folder))

    def line(self, finding: Finding) -> str:
        return shortened(self.lines.get(finding.source, ""), LONGEST_QUOTE)


def read_sources(findings: Sequence[Finding], folder: str) -> Sources:
    """Look up each finding's line as a traceback would, which finds a notebook's cells too."""
    lines = {}
    for finding in findings:
        file, _, line = finding.source.rpartition(":")
        try:
            text = linecache.getline(file, int(line)).strip()
        except ValueError:
            continue
        if text:
            lines[finding.source] = text
    return Sources(lines, folder)


def verdict(summary: Summary) -> str:
    """Return the whole audit in one line."""
    found = counted(len(summary.findings), "finding") if summary.findings else "No findings"
    if summary.dtype:
        found += f"{' forecast for' if summary.is_forecast else ' in'} {printable(summary.dtype)}"
    steps = f"{counted(summary.steps, 'step')}, " if summary.steps else ""
    found += f" ({steps}{counted(summary.ops, 'op')})"
    if summary.failure is not None:
        return f"{found}, {'and' if summary.findings else 'but'} the run failed."
    if summary.findings:
        return f"{found}."
    if not summary.ops:
        return "Nothing was audited: no op ran."
    return f"{found}." if summary.dtype else f"{found}, but nothing ran in half precision."


def title(finding: Finding) -> str:
    op = f" in {finding.op}" if finding.op else ""
    return printable(f"{finding.kind[:1].upper()}{finding.kind[1:]}{op}")


def when(finding: Finding) -> str:
    phase = "optimizer step" if finding.phase == "step" else printable(finding.phase)
    if finding.count == 1:
        return f"{phase}, in step {finding.first_step:,}"
    return f"{phase}, {finding.count:,} times from step {finding.first_step:,}"


def layer_name(module: str) -> str:
    return printable(module) or "(top level)"


def modules(finding: Finding) -> str:
    """Return `blocks.0.norm and 11 more`."""
    more = f" and {len(finding.also_in):,} more" if finding.also_in else ""
    return printable(finding.module) + more


def others(finding: Finding) -> str:
    """Return the other modules that have a finding, in a line."""
    names = [*map(layer_name, finding.also_in)]
    if len(names) <= 2:
        return ", ".join(names)
    return f"{len(names):,} more, from {names[0]} to {names[-1]}"


def worst_layers(finding: Finding) -> list[tuple[str, float]]:
    return sorted(finding.layers.items(), key=lambda item: -item[1])


def tally(findings: Sequence[Finding]) -> str:
    """Return `overflow (3), rounding (1)`."""
    kinds = collections.Counter(finding.kind for finding in findings)
    return ", ".join(f"{printable(kind)} ({count:,})" for kind, count in kinds.items())


def lines_of(text: str) -> list[str]:
    """Split text that may have several lines, such as code or an exception's message."""
    return [printable(line.rstrip().expandtabs(4)) for line in text.strip("\r\n").split("\n")]


def shortened(text: str, most: int) -> str:
    return printable(text[:most].replace("\t", " ")) + ("..." if len(text) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(value: float) -> str:
    """Return a percentage that never rounds to none or all."""
    if 0 < value < 0.01:
        return "<1%"
    return ">99%" if 0.99 < value < 1 else f"{value:.0%}"


def number(value: float) -> str:
    """Return `65,504`, `0.25` or `6.1e-5`."""
    if 100 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    if 1e-3 <= abs(value) < 100 or not value or not math.isfinite(value):
        return f"{value:.3g}"
    digits, exponent = f"{value:.1e}".split("e")
    return f"{digits.removesuffix('.0')}e{int(exponent)}"
