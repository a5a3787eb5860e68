"""Finding the few parts of a model that must be promoted to float32, in few runs.

The errors of separate roundings add about in quadrature, so a part's share shows when it alone is
rounded. `blame` halves the worst groups of parts, `shortest_prefix` promotes them in order of
merit, and `pruned` puts back what proves needless. A part is a node, a weight, a module or a rule.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

Part = TypeVar("Part")


class Group(NamedTuple):
    """Some parts, and the model's error when they alone are rounded."""

    parts: list[Any]
    error: float
    # How many splits in a row, among parts of one role, left both halves to blame.
    even_splits: int = 0


def blame(
    starts: Iterable[list[Part]],
    error_alone: Callable[[list[Part]], float],
    worth_splitting: Callable[[list[Group]], list[Group]],
    most_splits: int,
    role: Callable[[Part], object] = lambda _: None,
    is_even: Callable[[float, float], bool] = lambda less, more: False,
) -> list[Group]:
    """Halve the worst group that is worth it, until none is. Cut between roles if possible.

    `is_even` tells from the errors of two halves whether both are to blame.
    """

    def alone(parts: list[Part]) -> Group:
        return Group(parts, error_alone(parts))

    groups = [alone(parts) for parts in starts]
    for _ in range(most_splits):
        if not (candidates := worth_splitting([g for g in groups if len(g.parts) > 1])):
            break
        # Among overflows, whose errors are all infinite, finish one before starting on the next.
        worst = max(candidates, key=lambda group: (group.error, -len(group.parts)))
        parts, place = worst.parts, groups.index(worst)
        borders = [at for at in range(1, len(parts)) if role(parts[at - 1]) != role(parts[at])]
        cut = min(borders, key=lambda at: abs(2 * at - len(parts)), default=len(parts) // 2)
        halves = alone(parts[:cut]), alone(parts[cut:])
        errors = sorted(half.error for half in halves)
        splits = worst.even_splits + 1 if not borders and is_even(*errors) else 0
        groups[place : place + 1] = [half._replace(even_splits=splits) for half in halves]
    return groups


def least_passing(low: int, high: int, passes: Callable[[int], bool], slack: float = 0) -> int:
    """Bisect between a number that fails and one that is taken to pass. Neither is tried.

    The result may be too large by the share `slack`.
    """
    while high - low > max(slack * high, 1):
        middle = (low + high) // 2
        low, high = (low, middle) if passes(middle) else (middle, high)
    return high


def shortest_prefix(
    ranked: list[Part], passes: Callable[[list[Part]], bool], guess: int, slack: float = 0
) -> list[Part]:
    """Return the shortest start of `ranked` that passes, or else all. The empty one must fail."""
    low, high = 0, guess
    while high < len(ranked) and not passes(ranked[:high]):
        low, high = high, 4 * high
    high = min(high, len(ranked))
    return ranked[: least_passing(low, high, lambda n: passes(ranked[:n]), slack)]


def pruned(
    kept: list[Part],
    groups: Iterable[list[Part]],
    cost: Callable[[list[Part]], float],
    passes: Callable[[list[Part]], bool],
    most_runs: int,
    most_failures: float = math.inf,
    last_first: bool = False,
    slack: float = 0,
) -> list[Part]:
    """Return `kept` without the parts that prove needless, trying the dearest group first.

    It gives up after `most_failures` in a row, and leaves a group that costs less than the share
    `slack` of all that is kept. `last_first` is the order among equal costs.
    """
    members, failures = set(kept), 0
    waiting = [(cost(g), g) for group in groups if (g := [p for p in group if p in members])]
    for _ in range(most_runs):
        if not waiting or failures == most_failures:
            break
        waiting.remove(dearest := max(waiting[:: -1 if last_first else 1], key=lambda e: e[0]))
        if slack and dearest[0] < slack * cost(kept):
            break
        group, dropped = dearest[1], set(dearest[1])
        if passes(rest := [part for part in kept if part not in dropped]):
            kept, failures = rest, 0
            continue
        failures += 1
        if len(group) > 1:
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            waiting += [(cost(half), half) for half in halves]
    return kept
