"""The result of a conversion, and its report."""

import functools
import itertools
import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, final

from halfwise._core import printable, type_name
from halfwise.conversion import _unmeasured
from halfwise.conversion._graph import Role
from halfwise.conversion._plan import Options, Plan
from halfwise.conversion._products import multiplies, work
from halfwise.conversion._settle import Settled
from halfwise.conversion._source import Built, Source

_WIDTH, _MOST_LOGITS = 100, 8
_UNITS = {"l2": "", "kl": " (KL divergence)", "cosine": " (cosine distance)"}


@final
class Conversion:
    """A converted model. Print it for the report.

    Attributes:
        error: by the metric, on the worst example, with real half rounding; `None` if there were
            no examples.
        size_before, size_after: in bytes, of the ONNX files, or of a program's parameters, buffers
            and constants.
        half_share: the share of the matrix products' multiplications that are half; `None` if the
            model has no float32 products.
        casts: how many casts were added.
        float32_nodes: the name of each node that stays in float32 -> the reason.
        rescaled: the name of each product that is rescaled -> the power of two.
        notes: whatever else you should know.
    """

    __module__ = "halfwise.conversion"

    error: float | None
    size_before: int
    size_after: int
    half_share: float | None
    casts: int
    float32_nodes: Mapping[str, str]
    rescaled: Mapping[str, int]
    notes: Sequence[str]

    def __init__(
        self, source: Source, options: Options, settled: Settled, built: Built, tolerance: float
    ) -> None:
        self._built, self._tolerance, self._dtype = built, tolerance, options.policy.dtype
        plan, self.error, self._variants, self._logits = settled
        self._unit = _UNITS.get(options.metric.name or "", " (your metric)")
        self._examples, self.casts = len(source.examples), built.casts
        self.size_before, self.size_after = built.size_before, built.size_after
        nodes = [node for node in source.graph.nodes if node.is_real]
        products = {n: max(work(n), 1) for n in nodes if multiplies(n)}
        lowered = sum(amount for node, amount in products.items() if node in plan.half)
        is_new = bool(products) and not source.converted_to
        self.half_share = lowered / sum(products.values()) if is_new else None
        reasons = {n: why for n in nodes if (why := plan.reasons.get(n) or n.blocked)}
        self._labels = {node.name: str(node) for node in reasons}
        self.float32_nodes = MappingProxyType({node.name: why for node, why in reasons.items()})
        self.rescaled = MappingProxyType(
            {
                node.name: sum(k for port, k in shifts.items() if port.role is Role.FACTOR)
                for node, shifts in plan.shifts.items()
            }
        )
        self._cache = _cache(options, plan)
        self.notes = (*source.notes, *_notes(source, options, plan))

    @functools.cached_property
    def model(self) -> Any:
        """A callable module, or a `ModelProto` that holds all its weights."""
        return self._built.model()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.pt2` or `.onnx` file, whole or not at all, and never over the original."""
        self._built.save(Path(path))

    def report(self, most_names: int | None = None) -> str:
        """Return the report, with at most `most_names` nodes listed for each reason."""
        rows = [f"{label:13}{printable(text)}" for label, text in self._summary()]
        lines = [line for row in rows for line in _wrapped(row, " " * 13)]
        groups = defaultdict(list)
        for name, power in self.rescaled.items():
            groups["Rescaled to stay in half"].append(f"{name} (by 2^{power})")
        for name, reason in self.float32_nodes.items():
            groups[f"In float32: {reason}"].append(self._labels[name])
        for title, names in sorted(groups.items(), key=lambda item: len(item[1])):
            lines += ["", f"{printable(title)} ({len(names):,})"]
            lines += _columns(map(printable, names[:most_names]))
            if most_names is not None and len(names) > most_names:
                lines.append(f"  and {len(names) - most_names:,} more")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.report()

    def __repr__(self) -> str:
        return self.report(most_names=3)

    def _summary(self) -> Iterator[tuple[str, str]]:
        yield "Type", type_name(self._dtype)
        if self._built.runtime:
            yield "Runtime", self._built.runtime
        if self.error is None:
            yield "Error", "unknown: nothing was validated, since there were no examples"
        else:
            examples = f"{self._examples:,} example{'s' * (self._examples != 1)}"
            yield (
                "Error",
                f"{self.error:.2e}{self._unit} on {examples} (tolerance {self._tolerance:g})",
            )
        for index, variant in enumerate(self._variants):
            yield "" if index else "Also met on", variant
        for index, (name, divergence, same, rows) in enumerate(self._logits[:_MOST_LOGITS]):
            share = f"{math.floor(1000 * same / rows) / 1000:.1%}"  # One change must show.
            choices = f"top choices agree on {share} ({same:,} of {rows:,})"
            yield "" if index else "As logits", f"{name}: KL divergence {divergence:.2e}, {choices}"
        if len(self._logits) > _MOST_LOGITS:
            yield "", f"and {len(self._logits) - _MOST_LOGITS:,} more outputs"
        sizes = f"{_bytes(self.size_before)} -> {_bytes(self.size_after)}"
        yield (
            "Size",
            f"{sizes} ({self.size_after / self.size_before:.2f}x)" if self.size_before else sizes,
        )
        if self.half_share is not None:
            guess = ", by guessed sizes" if self.error is None and 0 < self.half_share < 1 else ""
            yield "Matrix work", f"{self.half_share:.1%} in half{guess}"
        yield "Casts", f"{self.casts:,}"
        if self._cache:
            yield "Cache", self._cache
        for index, text in enumerate(_grouped(self._built.inputs)):
            yield "" if index else "Inputs", text
        if self._built.fixed:
            yield "Fixed", ", ".join(self._built.fixed)
        for note in self.notes:
            yield "Note", note


def _cache(options: Options, plan: Plan) -> str | None:
    if plan.cache is None:
        return None
    nodes, count = (
        plan.cache.nodes,
        f"{plan.cache.tensors:,} tensor{'s' * (plan.cache.tensors > 1)}",
    )
    if plan.half.issuperset(nodes):
        return f"{count}, in {type_name(options.policy.dtype)} from one call to the next"
    held = (node for node in nodes if node.is_real and node not in plan.half)
    why = next((f", as {node} is" for node in held if options.half_cache), "")
    return None if options.half_io else f"{count}, in float32{why}"


def _grouped(inputs: Sequence[str]) -> Iterator[str]:
    """Give one line to a long run of like inputs, such as a cache's."""
    for kind, group in itertools.groupby(inputs, lambda text: text.rpartition(": ")[2]):
        first, *rest = group
        short = f"{first.rpartition(': ')[0]} and the next {len(rest)}: {kind}"
        yield from [first, *rest] if len(rest) < 3 or "float" not in kind else [short]


def _notes(source: Source, options: Options, plan: Plan) -> Iterator[str]:
    if source.converted_to or options.policy.dtype.itemsize > 2:
        return
    if not plan.half and not plan.stored:
        yield "Nothing was converted."
    if not source.examples and _unmeasured.REASON in plan.reasons.values():
        yield (
            "With no examples nothing shows what would overflow, so it computes in float32. "
            "Give a few real inputs (--examples) for half arithmetic."
        )
    weights = [value for value in source.graph.values if value.is_weight]
    if options.half_weights and (wide := [v for v in weights if v not in plan.stored]):
        names = ", ".join(value.name for value in sorted(wide, key=lambda v: -v.size)[:3])
        more = f" and {len(wide) - 3:,} more" if len(wide) > 3 else ""
        size = _bytes(4 * sum(value.size for value in wide))
        yield f"Weights of {size} stay in float32: {names}{more}."
    if any(port.role is Role.MASK and port.node in plan.half for port in source.graph.ports):
        yield "Finite values in attention masks are clamped to the half type's range."


def _bytes(count: int) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{count} bytes"


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _columns(names: Iterable[str]) -> list[str]:
    lines: list[str] = []
    for name in names:
        if lines and len(lines[-1]) + len(name) + 2 <= _WIDTH:
            lines[-1] += f", {name}"
        else:
            lines.append(f"  {name}")
    return lines
