"""An audit as text for a terminal."""

import textwrap
from collections.abc import Iterator

from halfwise._core import printable
from halfwise.diagnosis import _wording as wording
from halfwise.diagnosis._findings import Finding, Summary
from halfwise.diagnosis._wording import Sources

_IN_FULL = 8
_IN_ONE_LINE = 12
_LAYERS = 3
_FAILURE_LINES = 5


def render(summary: Summary, sources: Sources, *, width: int | None = None) -> str:
    """Return the report. Prose is wrapped if there is a `width`; code and paths never are."""
    blocks = [[wording.verdict(summary)]]
    for rank, finding in enumerate(summary.findings[:_IN_FULL], 1):
        blocks.append([*_finding(rank, finding, sources, width)])
    blocks.append([*_the_rest(summary, sources)])
    if summary.failure is not None:
        first, *rest = wording.lines_of(summary.failure)
        blocks.append(
            [
                _wrapped("Failure: ", first, width),
                *(_wrapped(" " * 9, line, width) for line in rest[: _FAILURE_LINES - 1]),
                *([" " * 9 + "..."] if len(rest) >= _FAILURE_LINES else []),
            ]
        )
    blocks.append([_wrapped("Note: ", printable(note), width) for note in summary.notes])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _finding(rank: int, finding: Finding, sources: Sources, width: int | None) -> Iterator[str]:
    yield f"{rank}. {wording.title(finding)}: {wording.when(finding)}"
    for line in wording.lines_of(finding.message):
        yield _wrapped("   ", line, width)
    if finding.module:
        yield f"   module  {printable(finding.module)}"
    if finding.also_in:
        yield f"           and {wording.others(finding)}"
    if finding.source:
        yield f"   source  {sources.place(finding)}"
    if line := sources.line(finding):
        yield f"           {line}"
    layers = wording.worst_layers(finding)
    for index, (module, lost) in enumerate(layers[:_LAYERS]):
        label = "" if index else "lost"
        yield f"   {label:8}{wording.share(lost):>4} in {wording.layer_name(module)}"
    if len(layers) > _LAYERS:
        yield f"           and {wording.counted(len(layers) - _LAYERS, 'more layer')}"
    fix = wording.lines_of(finding.fix)
    if len(fix) > 1:
        yield "   fix"  # alone, so that the lines can be copied as one block
        yield from (f"           {line}".rstrip() for line in fix)
    elif finding.fix:
        yield f"   fix     {fix[0]}"


def _the_rest(summary: Summary, sources: Sources) -> Iterator[str]:
    rest = summary.findings[_IN_FULL:]
    for rank, finding in enumerate(rest[:_IN_ONE_LINE], _IN_FULL + 1):
        where = ", ".join(filter(None, [wording.modules(finding), sources.place(finding)]))
        yield f"{rank}. {wording.title(finding)}: {where or wording.when(finding)}"
    if unlisted := rest[_IN_ONE_LINE:]:
        yield f"And {len(unlisted):,} more: {wording.tally(unlisted)}."
    if rest:
        yield "The HTML and JSON reports have every finding in full."


def _wrapped(label: str, text: str, width: int | None) -> str:
    if width is not None:
        room = max(width - len(label), 20)
        lines = textwrap.wrap(text, room, break_on_hyphens=False, break_long_words=False)
        text = ("\n" + " " * len(label)).join(lines)
    return (label + text).rstrip()
