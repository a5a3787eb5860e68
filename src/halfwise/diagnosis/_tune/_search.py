"""Finding the least to promote, in a number of runs that hardly grows with the model.

As in the converter, errors add about in quadrature, so a group's share shows when it alone is
rounded. Modules are grouped by their role, since what fails in one layer tends to fail in all.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

from halfwise.conversion._tolerance import least_passing
from halfwise.diagnosis._tune._layout import Layout

Part = TypeVar("Part")

_MOST_SPLITS = 32
_MOST_PRUNINGS = 48
_MOST_FAILURES_IN_A_ROW = 16


class Group(NamedTuple):
    paths: list[str]
    error: float
    # How many splits of its role, in a row, found both halves over the target.
    even_splits: int = 0


def blame(layout: Layout, error_with: Callable[[set[str]], float], target: float) -> list[Group]:
    """Split the modules into groups, each with the error from rounding it alone.

    `error_with` gives the error when the own code of some modules is promoted.
    """
    roles = {path: layout.role(path) for path in layout.free}

    def alone(paths: list[str]) -> Group:
        return Group(paths, error_with(set(roles).difference(paths)))

    groups = [alone(sorted(roles, key=roles.__getitem__))]
    for _ in range(_MOST_SPLITS):
        several = [group for group in groups if len(group.paths) > 1 and group.even_splits < 2]
        if math.hypot(*(group.error for group in several)) <= 0.7 * target:
            break
        # Among overflows, finish one before starting on the next.
        worst = max(several, key=lambda group: (group.error, -len(group.paths)))
        paths, place = worst.paths, groups.index(worst)
        borders = [at for at in range(1, len(paths)) if roles[paths[at - 1]] != roles[paths[at]]]
        cut = min(borders, key=lambda at: abs(2 * at - len(paths)), default=len(paths) // 2)
        halves = alone(paths[:cut]), alone(paths[cut:])
        is_even = not borders and min(half.error for half in halves) > target
        splits = worst.even_splits + 1 if is_even else 0
        groups[place : place + 1] = [half._replace(even_splits=splits) for half in halves]
    return groups


def shortest_prefix(ranked: Sequence[Part], passes: Callable[[list[Part]], bool]) -> list[Part]:
    """Return the shortest start of `ranked` that passes, or else all of it. None of it fails."""
    low, high = 0, 1
    while high < len(ranked) and not passes(list(ranked[:high])):  # It is usually short.
        low, high = high, 4 * high
    count = least_passing(low, min(high, len(ranked)), lambda n: passes(list(ranked[:n])))
    return list(ranked[:count])


def pruned(
    groups: list[list[Part]],
    cost: Callable[[Collection[Part]], float],
    passes: Callable[[list[Part]], bool],
) -> list[Part]:
    """Return the groups' members without those that prove needless. The dearest are tried first."""
    kept = [part for group in groups for part in group]
    waiting = [(cost(group), group) for group in groups if group]
    failures = 0
    for _ in range(_MOST_PRUNINGS):
        if not waiting or failures == _MOST_FAILURES_IN_A_ROW:
            break
        waiting.sort(key=lambda entry: entry[0])
        group = waiting.pop()[1]
        dropped = set(group)
        if passes(rest := [part for part in kept if part not in dropped]):
            kept, failures = rest, 0
            continue
        failures += 1
        if len(group) > 1:
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            waiting += [(cost(half), half) for half in halves]
    return kept
