"""Each layer's magnitudes against the format's range: an overview, then a row for each."""

import collections
import html
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import final

from halfwise._core import printable
from halfwise.diagnosis._findings import Layer, Magnitudes, Summary
from halfwise.diagnosis._html._axis import Axis, limits_of
from halfwise.diagnosis._wording import counted, layer_name, number

_ALL_OPEN = 60  # layers; with more, only the groups with findings start open
_SMALLEST_GROUP = 3
_MOST_BADGES = 2
_LIMITS = {"subnormal": "smallest subnormal", "normal": "smallest normal", "largest": "largest"}


def escape(text: str) -> str:
    """Return anyone's text as HTML that shows it."""
    return html.escape(printable(text))


@final
class Chart:
    """The chart of a summary. Every id in it starts with `prefix`."""

    def __init__(self, summary: Summary, prefix: str) -> None:
        self._prefix, self._dtype = prefix, summary.dtype
        self._layers = [layer for layer in summary.layers if layer.activations or layer.gradients]
        self._rows = {layer.module: row for row, layer in enumerate(self._layers)}
        self._limits = limits_of(summary.dtype)
        self._series = [
            name
            for name in ("activations", "gradients")
            if any(getattr(layer, name) for layer in self._layers)
        ]
        self._ranks: dict[str, list[int]] = collections.defaultdict(list)  # of a module's findings
        self._origins: dict[str, int] = {}  # the first finding that began in a module
        for rank, finding in enumerate(summary.findings, 1):
            # One that is about other layers, such as an optimizer's, is not about the top level.
            origin = [finding.module] if finding.module or not finding.layers else []
            for module in origin:
                self._origins.setdefault(module, rank)
            for module in {*origin, *finding.also_in, *finding.layers}:
                self._ranks[module].append(rank)
        drawn = [m for layer in self._layers for m in (layer.activations, layer.gradients) if m]
        self._axis = Axis(drawn or [Magnitudes(1, 1, 1, 1)], self._limits)

    def link(self, module: str) -> str:
        """Return a module's name, as a link to its row if it has one."""
        name = escape(layer_name(module)).replace(".", ".<wbr>")
        if module not in self._rows:
            return name
        return f'<a href="#{self._prefix}layer-{self._rows[module]}">{name}</a>'

    def render(self) -> Iterator[str]:
        if not self._layers:
            return
        against = f" against {self._dtype}'s range" if self._limits else ""
        yield f"<h2>Magnitudes of {counted(len(self._layers), 'layer')}{against}</h2>"
        yield from self._key()
        yield '<div class="hw-overview">'
        for series in self._series:
            yield from self._panel(series)
        yield "</div>"
        yield f'<div class="hw-chart" style="--hw-scale:{self._background("right")}">'
        yield from self._head()
        yield '<div class="hw-rows">'
        numbered = enumerate(self._layers)
        for name, members in itertools.groupby(numbered, lambda item: _group_of(item[1].module)):
            yield from self._group(name, list(members))
        yield "</div></div>"

    def _key(self) -> Iterator[str]:
        yield '<p class="hw-key">'
        for series in self._series:
            sample = f'<span class="hw-sample">{_mark(series, 0, 30, 62, 96)}</span>'
            yield f"<span>{sample}{series}</span>"
        if self._origins.keys() & self._rows.keys():
            yield '<span><span class="hw-pin"></span> a finding</span>'
        if self._limits:
            yield '<span><span class="hw-zone hw-outside"></span> out of range</span>'
            yield '<span><span class="hw-zone"></span> subnormal</span>'
        yield (
            "<span>The bar runs from the 1st to the 99th percentile, with a mark at the median; "
            "the line ends at the largest. Values are taken before rounding, without zeros."
        )
        if self._axis.breaks:
            yield "The axis is compressed where it is grey."
        if self._limits:
            yield "An op that runs in float32 may leave the range unharmed."
        else:
            yield "No half type was seen, so no range is drawn."
        yield "</span></p>"

    def _background(self, direction: str) -> str:
        """Return CSS gradients that draw the grid and the format's zones behind the marks."""
        lines = [(place, "grid") for _, place in self._axis.ticks]
        zones = [(0.0, at, "far") if at < 50 else (at, 100.0, "far") for at in self._axis.breaks]
        if self._limits:
            subnormal, normal, largest = map(self._axis.place, self._limits)
            lines = [(subnormal, "bad"), (normal, "weak"), (largest, "bad"), *lines]
            zones += [(0, subnormal, "bad-tint"), (subnormal, normal, "weak-tint")]
            zones += [(largest, 100, "bad-tint")]
        bands = [(f"{at}%", f"calc({at}% + 1px)", colour) for at, colour in lines]
        bands += [(f"{start}%", f"{end}%", colour) for start, end, colour in zones]
        return ",".join(
            f"linear-gradient(to {direction},#0000 {start},var(--hw-{colour}) 0 {end},#0000 0)"
            for start, end, colour in bands
        )

    def _ticks(self) -> str:
        return "".join(
            f'<span class="hw-tick" style="--at:{place}%">{f"1e{power}" if power else 1}</span>'
            for power, place in self._axis.ticks
        )

    def _panel(self, series: str) -> Iterator[str]:
        """Draw all the layers side by side, at a size that does not depend on their number."""
        count = len(self._layers)
        band = median = peak = ""
        for row, layer in enumerate(self._layers):
            if magnitudes := getattr(layer, series):
                low, middle, high, largest = (100 - at for at in self._places(magnitudes))
                band += f"M{row} {low:.1f}h1V{min(high, low - 0.5):.1f}h-1z"
                median += f"M{row} {middle:.1f}h1"
                peak += f"M{row} {high:.1f}h1V{largest:.1f}h-1z"
        yield f'<div class="hw-panel hw-{series}"><h3>{series.capitalize()}</h3>'
        yield f'<div class="hw-plot" style="background:{self._background("top")}">{self._ticks()}'
        yield (
            f'<svg viewBox="0 0 {count} 100" preserveAspectRatio="none" role="img" '
            f'aria-label="The {series} of every layer"><path class="hw-peak" d="{peak}"/>'
            f'<path class="hw-band" d="{band}"/><path class="hw-median" d="{median}"/></svg>'
        )
        # The worst comes last, so that it is on top.
        for module, rank in reversed(self._origins.items()):
            if module in self._rows:
                row = self._rows[module]
                yield (
                    f'<a class="hw-pin" style="left:{100 * (row + 0.5) / count:.2f}%" '
                    f'href="#{self._prefix}layer-{row}" '
                    f'title="Finding {rank}, in {escape(layer_name(module))}"></a>'
                )
        yield '</div><p class="hw-ends"><span>first layer to run</span><span>last</span></p></div>'

    def _head(self) -> Iterator[str]:
        yield (
            '<div class="hw-head"><div class="hw-filter" hidden>'
            '<input type="search" placeholder="Filter modules" aria-label="Filter modules">'
            '<label><input type="checkbox"> with findings</label> <output></output></div>'
            '<div class="hw-axis">'
        )
        for name, value in self._limits._asdict().items() if self._limits else ():
            yield (
                f'<span class="hw-limit hw-{name}" style="--at:{self._axis.place(value)}%">'
                f"{_LIMITS[name]} <b>{number(value)}</b></span>"
            )
        yield f"{self._ticks()}</div></div>"

    def _group(self, name: str, members: Sequence[tuple[int, Layer]]) -> Iterator[str]:
        if not name or not _SMALLEST_GROUP <= len(members) < len(self._layers):
            yield from (self._row(row, layer, "") for row, layer in members)
            return
        layers = [layer for _, layer in members]
        whole = Layer(
            name,
            _envelope([layer.activations for layer in layers]),
            _envelope([layer.gradients for layer in layers]),
        )
        is_marked = any(layer.module in self._ranks for layer in layers)
        is_open = len(self._layers) <= _ALL_OPEN or any(x.module in self._origins for x in layers)
        yield (
            f'<details{" open" * is_open}><summary class="hw-row{" hw-marked" * is_marked}">'
            f'<span class="hw-name"><bdi>{escape(name)}</bdi>'
            f"<small>{len(layers):,} layers</small></span>{self._track(whole)}</summary>"
        )
        yield from (self._row(row, layer, name) for row, layer in members)
        yield "</details>"

    def _row(self, row: int, layer: Layer, group: str) -> str:
        ranks = self._ranks.get(layer.module, [])
        badges = "".join(
            f'<a class="hw-badge" href="#{self._prefix}finding-{rank}">{rank}</a>'
            for rank in ranks[:_MOST_BADGES]
        )
        if len(ranks) > _MOST_BADGES:
            badges += f"<small>+{len(ranks) - _MOST_BADGES:,}</small>"
        name = layer_name(layer.module)
        figures = [escape(name)]
        for series in self._series:
            if magnitudes := getattr(layer, series):
                low, median, high, largest = map(number, astuple(magnitudes))
                figures.append(f"{series}: {low} to {high}, median {median}, largest {largest}")
        short = name.removeprefix(printable(group)) or "(its own ops)"
        return (
            f'<div class="hw-row{" hw-marked" * bool(ranks)}" id="{self._prefix}layer-{row}" '
            f'tabindex="-1" title="{"&#10;".join(figures)}">'
            f'<span class="hw-name"><bdi>{escape(short)}</bdi>{badges}</span>'
            f"{self._track(layer)}</div>"
        )

    def _track(self, layer: Layer) -> str:
        marks = (
            _mark(series, *self._places(magnitudes))
            for series in self._series
            if (magnitudes := getattr(layer, series))
        )
        return f'<span class="hw-track">{"".join(marks)}</span>'

    def _places(self, magnitudes: Magnitudes) -> list[float]:
        # A percentile is rough, so it may be above the exact largest value.
        return [self._axis.place(min(x, magnitudes.largest)) for x in astuple(magnitudes)]


def _mark(series: str, low: float, median: float, high: float, largest: float) -> str:
    places = f"--l:{low}%;--m:{median}%;--h:{high}%;--x:{largest}%"
    return f'<i class="hw-{series}" style="{places}"></i>'


def _group_of(module: str) -> str:
    """Return the numbered block that a module is in, such as `encoder.layer.3`, or its parent."""
    block = re.match(r"(?:[^.]*\.)*?[0-9]+(?=\.|$)", module)
    return block[0] if block else module.rpartition(".")[0]


def _envelope(members: Sequence[Magnitudes | None]) -> Magnitudes | None:
    if not any(members):
        return None
    lows, medians, highs, peaks = zip(*map(astuple, filter(None, members)), strict=True)
    return Magnitudes(min(lows), statistics.median_low(medians), max(highs), max(peaks))
