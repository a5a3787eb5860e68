"""An audit as it is saved: with no folder of the machine that it ran on."""

import collections
import dataclasses

from halfwise.diagnosis._findings import Summary, portable_finding
from halfwise.diagnosis._paths import code_without_folders, relative_source, without_folders
from halfwise.diagnosis._wording import LONGEST_QUOTE, Sources


def portable(summary: Summary, sources: Sources) -> tuple[Summary, Sources]:
    """Return a report's contents with each file named from its package."""
    names = _distinct_names([*(finding.source for finding in summary.findings), *sources.lines])
    summary = dataclasses.replace(
        summary,
        findings=[
            dataclasses.replace(portable_finding(finding), source=names[finding.source])
            for finding in summary.findings
        ],
        notes=[*map(without_folders, summary.notes)],
        failure=summary.failure and without_folders(summary.failure),
    )
    lines = {
        names[source]: code_without_folders(line)[: LONGEST_QUOTE + 1]
        for source, line in sources.lines.items()
    }
    return summary, Sources(lines)


def _distinct_names(sources: list[str]) -> dict[str, str]:
    """Number the places that shorten to one name, so that each keeps its own line of code."""
    names = {}
    uses = collections.Counter[str]()
    for source in dict.fromkeys(sources):
        name = relative_source(source)
        uses[name] += 1
        file, colon, line = name.rpartition(":")
        names[source] = name if uses[name] == 1 else f"{file} ({uses[name]}){colon}{line}"
    return names
