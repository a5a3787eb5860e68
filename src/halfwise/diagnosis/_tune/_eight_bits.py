"""The last stage of tuning: which layers can take 8-bit products, once half ones pass."""

import collections
import functools
import math
from collections.abc import Collection

from torch import nn

from halfwise._core import MARGIN, Group, blame, pruned, shortest_prefix
from halfwise.diagnosis._tune._op_recorder import LOSS
from halfwise.diagnosis._tune._patterns import role, shortened
from halfwise.diagnosis._tune._runs import WAYS, Runs
from halfwise.policy import Policy
from halfwise.runtime import Rules, output_paths

_MOST_SPLITS = 24


def with_eight_bits(
    runs: Runs, model: nn.Module, half: Policy, products: str, tolerance: float
) -> tuple[Policy, bool]:
    """Return `half` with 8 bits where the tolerance allows, and whether it refused every layer."""
    work = _work_by_layer(runs, model, half)
    root = 1 / runs.metric.power  # Errors here are in proportion to the rounding, as L2's are.
    tolerance **= root
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]

    def policy(kept: Collection[str]) -> Policy:
        named = dict.fromkeys(shortened(kept, paths), "half")
        return half.replace(products=products, modules={**half.modules, **named})

    @functools.cache
    def error(kept: frozenset[str], way: str) -> float:
        return runs.error(policy(kept), [way]) ** root

    def is_within(kept: Collection[str], limit: float, ways: Collection[str] = WAYS) -> bool:
        return all(error(frozenset(kept), way) <= limit for way in ways)

    def cost(layers: list[str]) -> float:
        return sum(work[path] for path in layers)

    runs.step = f"choosing the layers for {products}"
    if is_within((), tolerance):
        return policy(()), False
    kept, every = list(work), frozenset(work)
    if is_within(every, tolerance):
        # The way with more error mostly decides, so the other is run only when that one passes.
        ways = sorted(WAYS, key=lambda way: -error(every, way))
        floor = error(every, ways[0])
        target = max(MARGIN * tolerance, floor)

        def added(layers: list[str]) -> float:
            """Return what these layers add to half's error, if errors add in quadrature."""
            return math.sqrt(max(error(every - {*layers}, ways[0]) ** 2 - floor**2, 0))

        def worth_splitting(groups: list[Group]) -> list[Group]:
            return groups if math.hypot(floor, *(g.error for g in groups)) > target else []

        def passes(layers: list[str]) -> bool:
            return is_within(layers, target, ways)

        groups = blame([sorted(work, key=role)], added, worth_splitting, _MOST_SPLITS, role)
        groups.sort(key=lambda group: -(group.error**2) / cost(group.parts))
        kept = shortest_prefix([path for group in groups for path in group.parts], passes, guess=1)
        parts = (group.parts for group in groups)
        kept = pruned(kept, parts, cost, passes, most_runs=24, most_failures=8, last_first=True)
    # No rule reaches a product in the loss, and "half" may round a module's other ops too.
    return (policy(kept), len(kept) == len(work)) if is_within(kept, tolerance) else (half, True)


def _work_by_layer(runs: Runs, model: nn.Module, policy: Policy) -> dict[str, float]:
    """Return the multiplications of each module that would take 8 bits."""
    rules, others = Rules(policy), {LOSS, *output_paths(model)}
    work: dict[str, float] = collections.defaultdict(float)
    for trace in runs.traces.values():
        for (_, site), calls in trace.calls.items():
            amount = sum(call.work for call in calls if call.suits_eight_bits)
            if amount and site.path not in others and not rules.for_module(site.path):
                work[site.path] += amount
    return dict(work)
