"""The report of an audit."""

from collections.abc import Callable

from halfwise.diagnosis._findings import Finding, Summary


class Report:
    """What an audit has found so far."""

    def __init__(self, summarise: Callable[[], Summary]) -> None:
        self._summarise = summarise

    @property
    def findings(self) -> list[Finding]:
        """The findings, worst first."""
        return list(self._summarise().findings)
