"""Timing contenders in turn, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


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
