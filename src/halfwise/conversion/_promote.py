"""Finding the least to promote so that a model meets its tolerance.

The errors of separate roundings add about in quadrature, so a part's share shows when it alone is
rounded. Halving the worst groups finds the few parts that matter in few runs. They are promoted in
order of error removed for speed and size lost, and what proves needless is then put back.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from halfwise.conversion._graph import Node, Value, readers
from halfwise.conversion._plan import Plan, Planner, Unit
from halfwise.conversion._tolerance import MARGIN, least_passing, lost_gain, too_noisy, unmet
from halfwise.conversion._traits import work


class Trial(NamedTuple):
    plan: Plan
    error: float


class _Group(NamedTuple):
    units: list[Unit]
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

    def run(self, tolerance: float) -> Trial:
        """Return a plan within the tolerance, or raise."""
        is_binding = self._planner.is_binding
        free = [node for node in self._nodes if not is_binding(node)]
        floor = self._try([*free, *self._weights]).error
        if floor > tolerance and not any(map(is_binding, self._nodes)):
            raise too_noisy(tolerance, floor)
        if floor > tolerance:
            groups = self._blame([list(filter(is_binding, self._nodes))], tolerance)
            fix = "They are half because the policy or half_io says so: change that, or raise"
            raise self._failure(tolerance, floor, groups, fix)
        kinds: list[list[Unit]] = [[], [], [*self._weights]]
        for node in free:
            kinds[bool(self._work[node])].append(node)
        groups = self._blame(kinds, tolerance)
        groups.sort(key=lambda group: -(group.error**2) / self._cost(group.units))
        ranked = [unit for group in groups for unit in group.units]
        # A product's error is partly its weight's, so it may pay to promote both of fewer.
        # Where all err alike, neighbours are best promoted together, which saves their casts.
        orders = ranked, self._with_weights(ranked), self._with_weights([*free, *self._weights])
        for target in max(MARGIN * tolerance, floor), tolerance:
            starts = [self._shortest_prefix(order, target) for order in orders]
            trial = self._try(self._prune(min(starts, key=self._cost), groups, target))
            if self._is_useful(trial.plan):
                return trial
        best = min(t.error for t in self._trials.values() if self._is_useful(t.plan))
        fix = "Only the float32 original meets it. Use float16 if you have not, or raise"
        raise self._failure(tolerance, best, groups, fix)

    def _try(self, promoted: Sequence[Unit]) -> Trial:
        if (key := frozenset(promoted)) not in self._trials:
            plan = self._planner.plan(promoted)
            self._trials[key] = Trial(plan, self._measure(plan))
        return self._trials[key]

    def _blame(self, kinds: list[list[Unit]], tolerance: float) -> list[_Group]:
        def alone(units: list[Unit]) -> _Group:
            return _Group(units, self._measure(self._first.plan.only(units)))

        groups = [alone(units) for units in kinds if units]
        for _ in range(self._budget // 4):
            worth = [g for g in groups if len(g.units) > 1 and g.error > tolerance / 8]
            if not worth:
                break
            # Among overflows, finish one before starting on the next.
            worst = max(worth, key=lambda group: (group.error, -len(group.units)))
            place, middle = groups.index(worst), len(worst.units) // 2
            groups[place : place + 1] = alone(worst.units[:middle]), alone(worst.units[middle:])
        return groups

    def _shortest_prefix(self, ranked: list[Unit], target: float) -> list[Unit]:
        def passes(count: int) -> bool:
            return self._try(ranked[:count]).error <= target

        return ranked[: least_passing(0, len(ranked), passes)]

    def _prune(self, promoted: list[Unit], groups: list[_Group], target: float) -> list[Unit]:
        kept = set(promoted)
        parts = [part for group in groups if (part := [u for u in group.units if u in kept])]
        for _ in range(self._budget // 3):
            if not parts:
                break
            parts.remove(part := max(parts, key=self._cost))
            dropped = set(part)
            rest = [unit for unit in promoted if unit not in dropped]
            if self._try(rest).error <= target:
                promoted = rest
            elif len(part) > 1:
                parts += part[: len(part) // 2], part[len(part) // 2 :]
        return promoted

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

    def _failure(self, tolerance: float, best: float, groups: list[_Group], fix: str) -> Exception:
        def name(unit: Unit) -> str:
            return str(unit) if isinstance(unit, Node) else f"the weight {unit.name}"

        def blamed(group: _Group) -> tuple[str, float]:
            more = f" with the next {len(group.units) - 1}" if len(group.units) > 1 else ""
            return f"{name(group.units[0])}{more}", group.error

        return unmet(tolerance, best, map(blamed, groups), fix)
