"""Finding a plan that holds on the examples, and on other sizes and strides of them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from halfwise._core import (
    MOST_DRIFT,
    PrecisionError,
    Progress,
    distance,
    has_nan,
    is_blank,
    type_name,
    warn,
)
from halfwise.conversion import _variants
from halfwise.conversion._examples import Feed
from halfwise.conversion._gauge import Agreement, Gauge
from halfwise.conversion._plan import Options, Plan, Planner
from halfwise.conversion._products import work
from halfwise.conversion._promote import Search, Trial
from halfwise.conversion._ranges import Ranges
from halfwise.conversion._source import Source
from halfwise.conversion._time_limit import TookTooLong


class Settled(NamedTuple):
    plan: Plan
    error: float | None  # on the examples
    variants: list[str]  # what else it meets the tolerance on
    logits: Sequence[Agreement] = ()


def settle(source: Source, options: Options, tolerance: float, show: Progress) -> Settled:
    dtype = type_name(options.policy.dtype)
    if source.converted_to not in (None, dtype) and dtype != "float32":
        raise PrecisionError(
            f"This model was already converted, to {source.converted_to}. "
            f"For {dtype}, convert the float32 original."
        )
    if source.converted_to or dtype == "float32":
        why = "The model was already converted" if source.converted_to else "The type is float32"
        source.notes.append(f"{why}, so it is unchanged.")
        return Settled(Plan(), 0.0 if source.examples else None, [])
    show("measuring ranges")
    if not (measured := _measured(source)):
        show("planning")
        planner = Planner(source.graph, options, None)
        source.notes += planner.notes
        return Settled(planner.plan(), None, [])

    examples, (wanted, ranges) = source.examples, measured
    gauge = Gauge(source, options.metric, tolerance)
    for run in wanted:
        gauge.check(run)
    planner = Planner(source.graph, options, ranges)
    plan, got = _fitted(source, planner, examples, wanted, gauge, show)
    show("validating on other sizes")
    variants, results = _varied(source, gauge, dict(zip(examples, wanted, strict=True)))
    if variants and gauge.error(source.run(plan, variants, quick=False), results) > tolerance:
        everything = examples | variants
        results, ranges = source.measure(everything)
        planner = Planner(source.graph, options, ranges)
        plan, _ = _fitted(source, planner, everything, results, gauge, show)
        got = source.run(plan, examples, quick=False)
    source.notes += planner.notes
    return Settled(plan, gauge.error(got, wanted), list(variants), gauge.agreements(got, wanted))


def _measured(source: Source) -> tuple[list[Any], Ranges] | None:
    """Return the original's outputs and ranges: on the examples, or else on a stored sample."""
    if source.examples:
        return _informative(source, source.examples)
    try:
        sample = source.stored_sample()
        measured = _informative(source, sample) if sample else None
    except TookTooLong:
        raise
    except ValueError as error:
        source.notes.append(f"The sample that is stored in the program is of no use. {error}")
        return None
    if measured:
        source.examples = sample
        source.notes.append(
            "The example is the sample that is stored in the program. If that is not a real "
            "input, give one."
        )
    return measured


def _informative(source: Source, examples: dict[str, Feed]) -> tuple[list[Any], Ranges]:
    wanted, ranges = source.measure(examples)
    if all(map(_variants.is_void, examples.values())):
        raise ValueError(
            "The examples are empty, or hold only NaN or infinities, so they can validate "
            "nothing. Give real inputs."
        )
    if is_blank(wanted):
        raise ValueError(
            "The float32 model gives only empty results, NaN or infinities on the examples, so "
            "they can validate nothing. Give real inputs."
        )
    if has_nan(wanted):
        warn("The float32 model gives NaN on the examples. Those places cannot be validated.")
    return wanted, ranges


def _fitted(
    source: Source,
    planner: Planner,
    examples: dict[str, Feed],
    wanted: list[Any],
    gauge: Gauge,
    show: Progress,
) -> tuple[Plan, list[Any]]:
    """Return the plan that promotes least and meets the tolerance, and its outputs; or raise."""
    runs, tolerance = itertools.count(1), gauge.tolerance

    def measure(plan: Plan, quick: bool) -> float:
        show(f"looking for what to promote: run {next(runs)}")
        return gauge.error(source.run(plan, examples, quick), wanted)

    def validated(plan: Plan) -> tuple[Trial, list[Any]]:
        show("validating")
        got = source.run(plan, examples, quick=False)
        return Trial(plan, gauge.error(got, wanted)), got

    trial, got = validated(planner.plan())
    first = trial
    for quick in True, False:  # Again only if the real kernels do worse than a quick run.
        if trial.error > tolerance:
            budget = _budget(source, len(examples))
            search = Search(planner, first, functools.partial(measure, quick=quick), budget)
            trial, got = validated(search.run(tolerance, gauge.metric.power).plan)
    return trial.plan, got


def _varied(
    source: Source, gauge: Gauge, wanted: dict[str, Any]
) -> tuple[dict[str, Feed], list[Any]]:
    """Return variants of one example that the original takes, and its outputs for them."""
    name = _variants.smallest({n: e for n, e in source.examples.items() if not is_blank(wanted[n])})
    example, variants, results = source.examples[name], {}, []

    def takes(feed: Feed, label: str = "") -> bool:
        key = f"{name} with {label or _variants.shapes(feed, example)}"
        try:
            (result,) = source.reference({key: feed})
        except ValueError:
            return False
        # Cutting may leave only padding, which is no real input.
        if is_blank(result) or (has_nan(result) and not has_nan(wanted[name])):
            return False
        # Code that reads raw memory has no one right answer for other strides.
        if label and distance(result, wanted[name]) > MOST_DRIFT:
            return False
        try:
            gauge.check(result)
        except Exception:  # The user's function may hold labels for the examples' sizes.
            return False
        variants[key] = feed
        results.append(result)
        return True

    if other := _variants.restrided(example):
        takes(other, "other strides")
    axes = _variants.unvaried(list(source.examples.values()), source.inputs)
    if left := _variants.second_sizes(example, [a for a in axes if a[0] in example], takes):
        names = ", ".join(f"dimension {dim} of {name}" for name, dim in left[:3])
        more = f" and {len(left) - 3:,} more" if len(left) > 3 else ""
        source.notes.append(
            f"Only one size was validated for {names}{more}: the model refused those that were "
            "tried. Add an example with another."
        )
    return variants, results


def _budget(source: Source, examples: int) -> int:
    """Return how many runs take about a minute. It is estimated, so that results repeat."""
    graph = source.graph
    elements = sum(value.size for value in graph.values if value.kind == "float32")
    each = 4e-11 * sum(map(work, graph.nodes)) + 3e-9 * elements
    seconds = 0.02 + 3e-4 * len(graph.nodes) + each * examples
    return min(max(round(60 / seconds), 32), 400)
