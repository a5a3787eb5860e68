"""The report of an audit."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import final

from halfwise._core import printable, replacing
from halfwise.diagnosis import _html, _text
from halfwise.diagnosis._findings import Finding, Summary
from halfwise.diagnosis._wording import Sources, read_sources
from halfwise.policy import Policy


@final
class Report:
    """What an audit has found so far. Print it, show it in a notebook, or save it."""

    __module__ = "halfwise.diagnosis"

    def __init__(self, summarise: Callable[[], Summary]) -> None:
        self._summarise = summarise
        self._loaded_sources: Sources | None = None
        try:
            self._folder = os.getcwd()
        except OSError:  # It has been removed.
            self._folder = ""

    @property
    def findings(self) -> list[Finding]:
        """The findings, worst first."""
        return list(self._summarise().findings)

    @property
    def policy(self) -> Policy | None:
        """All the findings' policies in one, or `None` if no half type was seen or forecast."""
        return self._summarise().policy

    @property
    def notes(self) -> list[str]:
        """What is worth knowing about the run, but is not a finding."""
        return list(self._summarise().notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.html` or `.json` file, whole or not at all. It holds no absolute path."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".json"):
            raise ValueError(
                f"Cannot tell the report's format from the name {os.fspath(path)!r}. "
                "End it with .html or .json."
            )
        self._write(path, suffix)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a JSON report. A fault in it is a `ValueError` that names the file and the cause."""
        from halfwise.diagnosis import _json  # It imports pydantic, which is slow.

        try:
            summary, sources = _json.read(path)
        except ValueError as error:
            raise ValueError(f"{printable(os.fspath(path))}: {error}") from None
        report = cls(lambda: summary)
        # Source files are not opened: they may have changed, and a report could name a private one.
        report._loaded_sources = sources
        return report

    def __repr__(self) -> str:
        return _text.render(*self._contents())

    def _repr_html_(self) -> str:
        return _html.render_fragment(*self._contents())

    def _write(self, path: str | os.PathLike[str], suffix: str) -> None:
        from halfwise.diagnosis import _json

        text = (_json.render if suffix == ".json" else _html.render)(*self._contents())
        with replacing(path, "report") as file:
            file.write(text.encode())

    def _contents(self) -> tuple[Summary, Sources]:
        summary = self._summarise()
        return summary, self._loaded_sources or read_sources(summary.findings, self._folder)
