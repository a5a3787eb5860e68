"""Finding the cheapest nodes and weights to promote, so that a graph meets its tolerance."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from halfwise._core import (
    MARGIN,
    Group,
    blame,
    lost_gain,
    pruned,
    shortest_prefix,
    too_noisy,
    unmet,
)
from halfwise.conversion._graph import Node, Value, readers
from halfwise.conversion._plan import Plan, Planner, Unit
from halfwise.conversion._products import work

# Where all blocks err alike, these keep the number of runs from growing with the depth.
_MOST_EVEN_SPLITS, _MOST_FAILURES, _SLACK = 2, 8, 1 / 16


class Trial(NamedTuple):
    plan: Plan
    error: float


class Search:
    """`measure` gives a plan's error. It is called about `budget` times."""

    def __init__(
        self, planner: Planner, first: Trial, measure: Callable[[Plan], float], budget: int
    ) -> None:
        self._planner, self._first, self._measure, self._budget = planner, first, measure, budget
        graph, plan = planner.graph, first.plan
        self._nodes = [node for node in graph.nodes if node in plan.half]
        self._weights = [v for v in graph.values if v.is_weight and v in plan.stored]
        self._work = {node: work(node) for node in graph.nodes}
        self._total_work = sum(self._work.values()) or 1
        self._total_size = sum(value.size for value in graph.values if value.tied) or 1
        self._total_weight = sum(value.size for value in self._weights) or 1
        self._trials = {frozenset[Unit](): first}

    def run(self, tolerance: float, power: int = 1) -> Trial:
        """Return a plan within the tolerance, or raise. `power` is the metric's."""
        is_binding = self._planner.is_binding
        free = [node for node in self._nodes if not is_binding(node)]
        free = self._sparing_cache(free, tolerance / 2**power)
        floor = self._try([*free, *self._weights]).error
        if floor > tolerance and not any(map(is_binding, self._nodes)):
            raise too_noisy(tolerance, floor)
        if floor > tolerance:
            groups = self._blame([list(filter(is_binding, self._nodes))], tolerance, power)
            fix = "They are half because the policy or half_io says so: change that, or raise"
            raise unmet(tolerance, floor, groups, _name, fix)
        kinds: list[list[Unit]] = [[], [], [*self._weights]]
        for node in free:
            kinds[bool(self._work[node])].append(node)
        groups = self._blame(kinds, tolerance, power)
        groups.sort(
            key=lambda group: -(max(group.error, 0) ** (2 / power)) / self._cost(group.parts)
        )
        ranked = [unit for group in groups for unit in group.parts]
        # A product's error is partly its weight's, so it may pay to promote both of fewer.
        # Where all err alike, neighbours are best promoted together, which saves their casts.
        orders = ranked, self._with_weights(ranked), self._with_weights([*free, *self._weights])
        for target in max(MARGIN**power * tolerance, floor), tolerance:
            passes = functools.partial(self._passes, target)
            start = min(
                (shortest_prefix(o, passes, len(o), _SLACK) for o in orders), key=self._cost
            )
            parts = (group.parts for group in groups)
            kept = pruned(
                start, parts, self._cost, passes, self._budget // 3, _MOST_FAILURES, slack=_SLACK
            )
            trial = self._try(kept)
            if self._is_useful(trial.plan):
                return trial
        best = min(t.error for t in self._trials.values() if self._is_useful(t.plan))
        fix = "Only the float32 original meets it. Use float16 if you have not, or raise"
        raise unmet(tolerance, best, groups, _name, fix)

    def _sparing_cache(self, nodes: list[Node], most: float) -> list[Node]:
        """Leave out a half cache, and if possible its readers, unless they err by over `most`."""
        cache = self._planner.cache
        if cache and self._first.plan.half.issuperset(cache.nodes):
            for spared in {*cache.nodes, *cache.attention}, set(cache.nodes):
                rest = [node for node in nodes if node not in spared]
                if self._passes(most, [*rest, *self._weights]):
                    return rest
        return nodes

    def _try(self, promoted: Sequence[Unit]) -> Trial:
        if (key := frozenset(promoted)) not in self._trials:
            plan = self._planner.plan(promoted)
            self._trials[key] = Trial(plan, self._measure(plan))
        return self._trials[key]

    def _passes(self, target: float, promoted: Sequence[Unit]) -> bool:
        return self._try(promoted).error <= target

    def _blame(self, kinds: list[list[Unit]], tolerance: float, power: int) -> list[Group]:
        """Tell the roles apart first, as a fault in one block is most often in all of them."""
        roles = {unit: _role(unit) for units in kinds for unit in units}

        def by_role(units: list[Unit]) -> list[Unit]:
            alike = defaultdict(list)
            for unit in units:
                alike[roles[unit]].append(unit)
            return [unit for each in alike.values() for unit in each]

        def is_worth_splitting(group: Group) -> bool:
            if len({*map(roles.get, group.parts)}) > 1:
                return group.error > tolerance / 8**power
            return group.error > tolerance / 2**power and group.even_splits < _MOST_EVEN_SPLITS

        return blame(
            map(by_role, filter(None, kinds)),
            lambda units: self._measure(self._first.plan.only(units)),
            lambda groups: [*filter(is_worth_splitting, groups)],
            self._budget // 4,
            roles.get,
            lambda less, more: less * 2**power > more,
        )

    def _with_weights(self, units: Sequence[Unit]) -> list[Unit]:
        order: list[Unit] = []
        for unit in units:
            values = unit.sources() if isinstance(unit, Node) and self._work[unit] else []
            order += [unit, *(v for v in values if v.is_weight and v in self._first.plan.stored)]
        return list(dict.fromkeys(order))

    def _cost(self, units: Sequence[Unit]) -> float:
        """Return how much of the conversion's gain, in speed and in size, promoting these loses."""
        weights = [unit for unit in units if isinstance(unit, Value)]
        nodes = {unit for unit in units if isinstance(unit, Node)}
        nodes.update(node for weight in weights for node in readers(weight))
        products = math.fsum(self._work[node] for node in nodes) / self._total_work
        traffic = sum(value.size for node in nodes for value in node.outputs) / self._total_size
        size = sum(weight.size for weight in weights) / self._total_weight
        return lost_gain(products, size, traffic) + 1e-6 * len(units)

    def _is_useful(self, plan: Plan) -> bool:
        """Tell whether a plan keeps any of the products or weights that the first had in half."""
        products = [node for node in self._nodes if self._work[node]]
        if not products and not self._weights:
            return bool(plan.half) or not self._nodes
        return any(n in plan.half for n in products) or any(w in plan.stored for w in self._weights)


def _role(unit: Unit) -> object:
    """Return what a node or a weight shares with its like in the model's other blocks."""
    if isinstance(unit, Value):
        return re.sub(r"\d+", "", unit.name), unit.shape
    weights = tuple(value.shape for value in unit.sources() if value.is_weight)
    after = frozenset(node.label for value in unit.outputs for node in readers(value))
    return re.sub(r"\d+", "", unit.name), unit.label, weights, after


def _name(units: list[Unit]) -> str:
    first = str(units[0]) if isinstance(units[0], Node) else f"the weight {units[0].name}"
    return f"{first} with the next {len(units) - 1}" if len(units) > 1 else first
