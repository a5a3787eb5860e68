"""Timing contenders in turn, so that a noisy machine treats them alike."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping

# The work, the peer, their cost over ours, and the least that this should be.
Row = tuple[str, str, float, float | None]
Part = Callable[[], Iterable[Row]]


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 15, warm_up: int = 2
) -> dict[str, list[float]]:
    """Return each contender's seconds in each round. Who goes first changes every round."""
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(-warm_up, rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            contenders[name]()
            if number >= 0:
                seconds[name].append(time.perf_counter() - start)
    return seconds


def speed_up(ours: list[float], theirs: list[float]) -> float:
    """Return the median, over rounds, of their time over ours."""
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))


def compare(ours: Callable[[], object], theirs: Callable[[], object], rounds: int = 15) -> float:
    """Return how many times faster `ours` is."""
    return speed_up(*race({"ours": ours, "theirs": theirs}, rounds).values())


def chosen(*parts: Part) -> list[Part]:
    """Return the parts that the command line names, or all if it names none."""
    by_name = {part.__name__: part for part in parts}
    if not by_name.keys() >= {*sys.argv[1:]}:
        sys.exit(f"Choose from: {', '.join(by_name)}")
    return [by_name[name] for name in sys.argv[1:] or by_name]


def show(rows: Iterable[Row]) -> None:
    """Print a Markdown table as its rows arrive, and exit with 1 if a target is missed."""
    print("| work | against | ratio | target |\n|---|---|---|---|", flush=True)
    has_missed = False
    for work, against, ratio, target in rows:
        is_short = target is not None and ratio < target
        goal = "" if target is None else f"{target:g}x" + " MISSED" * is_short
        print(f"| {work} | {against} | {ratio:.2f}x | {goal} |", flush=True)
        has_missed |= is_short
    raise SystemExit(int(has_missed))
