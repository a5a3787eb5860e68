"""An audit as a page that needs nothing from outside, or as part of a notebook."""

import base64
import hashlib
import uuid
from collections.abc import Iterator
from importlib import resources

from halfwise.diagnosis import _wording as wording
from halfwise.diagnosis._findings import Finding, Summary
from halfwise.diagnosis._html._chart import Chart, escape
from halfwise.diagnosis._portable import portable
from halfwise.diagnosis._wording import Sources

_OPEN = 5  # findings; the rest start folded, so that the chart stays within reach
_LISTED = 12
_LAYERS = 5

# These are for the page alone: a notebook has colours of its own, which the report inherits.
_PAGE_STYLE = """
:root { color-scheme: light dark; --hw-paper: #fff; color: #1c2128; }
@media (prefers-color-scheme: dark) { :root { --hw-paper: #14171c; color: #e2e6ec; } }
body { background: var(--hw-paper); margin: 0 auto; max-width: 1100px; padding: 20px 14px 60px; }
"""


def render(summary: Summary, sources: Sources) -> str:
    """Return a whole page."""
    script = _asset("report.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    allowed = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{allowed}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>halfwise audit: {escape(wording.verdict(summary))}</title>",
            f"<style>{_PAGE_STYLE}{_asset('report.css')}</style>\n</head>\n<body>",
            '<main class="hw-report">',
            *_contents(summary, sources, ""),
            f"</main>\n<script>{script}</script>\n</body>\n</html>\n",
        ]
    )


def render_fragment(summary: Summary, sources: Sources) -> str:
    """Return the report with no script, and with ids that no other cell has."""
    return "\n".join(
        [
            # The last two classes stop MathJax from typesetting what lies between dollar signs.
            '<div class="hw-report hw-embedded tex2jax_ignore mathjax_ignore">',
            f"<style>{_asset('report.css')}</style>",
            *_contents(summary, sources, f"hw-{uuid.uuid4().hex[:8]}-"),
            "</div>",
        ]
    )


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _contents(summary: Summary, sources: Sources, prefix: str) -> Iterator[str]:
    summary, sources = portable(summary, sources)
    chart, findings = Chart(summary, prefix), summary.findings
    is_bad = findings or summary.failure is not None
    state = "hw-failed" if is_bad else "hw-passed" if summary.ops and summary.dtype else ""
    yield '<p class="hw-brand">halfwise audit</p>'
    yield f'<h1 class="{state}">{escape(wording.verdict(summary))}</h1>'
    if summary.failure is not None:
        yield f'<pre class="hw-failure">{_lines(summary.failure)}</pre>'
    for rank, finding in enumerate(findings, 1):
        if rank == _LISTED + 1:
            rest = findings[_LISTED:]
            yield '<details class="hw-more">'
            yield f"<summary>{len(rest):,} more: {escape(wording.tally(rest))}</summary>"
        yield f'<details class="hw-finding" id="{prefix}finding-{rank}"{" open" * (rank <= _OPEN)}>'
        yield from _finding(rank, finding, sources, chart)
        yield "</details>"
    if len(findings) > _LISTED:
        yield "</details>"
    if summary.policy is not None and len({finding.policy for finding in findings} - {None}) > 1:
        yield "<h2>The findings' policies in one</h2>"
        yield _code(f"policy = hw.{summary.policy!r}")
    if summary.notes:
        notes = "".join(f"<li>{escape(note)}</li>" for note in summary.notes)
        yield f"<h2>Notes</h2><ul>{notes}</ul>"
    yield from chart.render()


def _finding(rank: int, finding: Finding, sources: Sources, chart: Chart) -> Iterator[str]:
    yield (
        f'<summary><span class="hw-badge">{rank}</span> <b>{escape(wording.title(finding))}</b> '
        f"<small>{escape(wording.when(finding))}</small> "
        f'<small class="hw-folded">{escape(wording.modules(finding))}</small></summary>'
    )
    yield f'<p class="hw-message">{_lines(finding.message)}</p><dl>'
    if finding.module:
        yield f"<dt>module</dt><dd><code>{chart.link(finding.module)}</code>"
        if finding.also_in:
            more = wording.counted(len(finding.also_in), "more module")
            links = "".join(f"<div><code>{chart.link(m)}</code></div>" for m in finding.also_in)
            yield f"<details><summary>{more}</summary>{links}</details>"
        yield "</dd>"
    if finding.source:
        line = sources.line(finding)
        quote = f'<code class="hw-quote">{escape(line)}</code>' if line else ""
        yield f"<dt>source</dt><dd><code>{escape(sources.place(finding))}</code>{quote}</dd>"
    if layers := wording.worst_layers(finding):
        shares = [
            f'<div><span class="hw-share">{escape(wording.share(lost))}</span> '
            f"<code>{chart.link(module)}</code></div>"
            for module, lost in layers
        ]
        yield f"<dt>lost</dt><dd>{''.join(shares[:_LAYERS])}"
        if rest := shares[_LAYERS:]:
            more = wording.counted(len(rest), "more layer")
            yield f"<details><summary>{more}</summary>{''.join(rest)}</details>"
        yield "</dd>"
    if finding.fix:
        yield f"<dt>fix</dt><dd>{_code(finding.fix)}</dd>"
    yield "</dl>"


def _code(text: str) -> str:
    return f'<div class="hw-fix"><pre>{_lines(text)}</pre></div>'


def _lines(text: str) -> str:
    return "\n".join(map(escape, wording.lines_of(text)))
