"""The stages of tuning: ranges, then which modules to blame, then the cheapest rules for them."""

import functools
import math
from collections.abc import Collection, Sequence

import torch

from halfwise._core import (
    MARGIN,
    Group,
    PrecisionError,
    blame,
    figure,
    pruned,
    shortest_prefix,
    too_noisy,
    type_name,
    unmet,
)
from halfwise.diagnosis._tune._layout import Layout, Unit
from halfwise.diagnosis._tune._op_recorder import LOSS, OpRecorder, Site
from halfwise.diagnosis._tune._runs import WAYS, Runs
from halfwise.policy import Policy

# Promoting an op can move an overflow to the next one, so ranges are checked again.
_MOST_RANGE_CHECKS = 8
_MOST_SPLITS = 32
_pruned = functools.partial(pruned, most_runs=48, most_failures=16, last_first=True)


class Tuner:
    """Searches for the cheapest rules to add to the given policy."""

    def __init__(self, runs: Runs, layout: Layout, given: Policy, tolerance: float) -> None:
        self._runs, self._layout, self._given, self._tolerance = runs, layout, given, tolerance
        self._power = runs.metric.power
        self._errors: dict[tuple[Policy, str, frozenset[str]], float] = {}
        self._fixed: list[Unit] = []  # the rules that prevent overflow, which always stay

    def run(self, headroom: float) -> tuple[Policy, bool]:
        """Return the policy, and whether it keeps a product in half. Raise if there is none."""
        if self._runs.noise > self._tolerance:
            raise too_noisy(self._tolerance, self._runs.noise)
        self._runs.step = "checking ranges"
        limit = torch.finfo(self._given.dtype).max / headroom
        self._prevent_overflow(limit)
        units = self._fixed
        # `prepare` and `autocast` nearly always agree, so both are searched only if they do not.
        for ways in WAYS[:1], WAYS:
            if self._error(self._finished(units), ways) > self._tolerance:
                units = self._search(ways)
        units = self._with_wide_layers(units, limit)
        return self._finished(units), not units or self._layout.keeps_a_product(units)

    def _prevent_overflow(self, limit: float) -> None:
        """Promote the ops with half results whose values, in the float32 run, exceed the limit."""
        for way in WAYS:
            sizes = self._runs.traces[way].calls
            for _ in range(_MOST_RANGE_CHECKS):
                trace, policy = OpRecorder(sizes=False), self._non_strict(self._fixed)
                self._errors[policy, way, frozenset()] = self._runs.error(policy, [way], (), trace)
                sources: dict[Site, bool] = {}
                for key, calls in trace.calls.items():
                    for call, exact in zip(calls, sizes.get(key, ()), strict=False):
                        if call.is_half and exact.peak > limit:
                            sources[key[1]] = sources.get(key[1]) or not exact.had_large_input
                choices = {site: self._layout.units(site) for site in sources}
                left = [
                    s for s, units in choices.items() if units and not {*units} & {*self._fixed}
                ]
                if not left:
                    break
                # An op that only passes a large value on usually needs no rule of its own: it
                # runs in float32 once the op that made the value does.
                sites = [site for site in left if sources[site]] or left
                self._fixed += self._cheapest([choices[site] for site in sites])

    def _with_wide_layers(self, units: list[Unit], limit: float) -> list[Unit]:
        """Give layers the rule "wide", which keeps their operands half, wherever that is enough."""
        layers = [unit for unit in dict.fromkeys(units) if self._layout.may_be_wide(unit, limit)]
        if not layers:
            return units
        self._runs.step = "trying wide products"
        aim = MARGIN**self._power * self._tolerance
        target = max(aim, self._error(self._finished(units), WAYS))

        def with_float32(kept: list[Unit]) -> list[Unit]:
            wide = {*layers} - {*kept}
            return [unit._replace(is_wide=unit in wide) for unit in units]

        def passes(kept: list[Unit]) -> bool:
            policy = self._finished(with_float32(kept))
            return all(self._error(policy, [way]) <= target for way in WAYS)

        return with_float32(
            pruned(layers, [layers], self._layout.cost, passes, most_runs=16, most_failures=5)
        )

    def _cheapest(self, choices: list[list[Unit]]) -> list[Unit]:
        """Pick a rule for each site. One for an op serves all of that op's sites."""
        by_op: dict[Unit | None, list[list[Unit]]] = {}
        for units in choices:
            by_op.setdefault(units[0] if units[0].is_op else None, []).append(units)
        picked: list[Unit] = []
        for op, group in by_op.items():
            by_module = [units[-1] for units in group]
            picked += min([by_module, [op]], key=self._layout.cost) if op else by_module
        return list(dict.fromkeys(picked))

    def _search(self, ways: Sequence[str]) -> list[Unit]:
        layout, base, tolerance = self._layout, self._non_strict(self._fixed), self._tolerance

        self._runs.step = "finding the modules to blame"
        floor = self._error(base, ways, layout.free)
        if floor > tolerance:
            raise self._unmet_in_float32(floor, ways)
        target = max(MARGIN**self._power * tolerance, floor)
        groups = self._blame(ways, target)
        groups.sort(key=lambda group: -self._variance(group.error) / layout.own_cost(group.parts))
        ranked = [path for group in groups for path in group.parts]

        def passes(paths: list[str]) -> bool:
            return self._error(base, ways, paths) <= target

        self._runs.step = "choosing the modules to promote"
        start = shortest_prefix(ranked, passes, guess=1)  # A few modules are usually enough.
        paths = _pruned(start, (group.parts for group in groups), layout.own_cost, passes)

        self._runs.step = "choosing the rules"
        units, extra = self._rules_for(paths, ways, target), 1
        # Rules promote more than the search did, which can move the error either way.
        while (error := self._error(self._finished(units), ways)) > tolerance:
            if not (more := [path for path in ranked if path not in paths][:extra]):
                raise unmet(tolerance, error, groups, _name, "No rule reaches the cause. Raise")
            paths, extra = [*paths, *more], 4 * extra
            units = [*self._fixed, *layout.all_units(paths)]
        one_rounding = (torch.finfo(base.dtype).eps / 2) ** self._power
        if not layout.keeps_a_product(units) and tolerance < one_rounding:
            raise self._below_one_rounding(groups, ways)
        return units

    def _blame(self, ways: Sequence[str], target: float) -> list[Group]:
        """Split the modules by role, since what fails in one layer tends to fail in all."""
        base, role = self._non_strict(self._fixed), functools.cache(self._layout.role)
        paths = sorted(self._layout.free, key=role)

        def error_alone(rounded: list[str]) -> float:
            return self._error(base, ways, set(paths).difference(rounded))

        def worth_splitting(groups: list[Group]) -> list[Group]:
            uneven = [group for group in groups if group.even_splits < 2]
            together = sum(self._variance(group.error) for group in uneven)
            return uneven if together > 0.49 * self._variance(target) else []

        def is_even(less: float, _: float) -> bool:
            return less > target

        return blame([paths], error_alone, worth_splitting, _MOST_SPLITS, role, is_even)

    def _variance(self, error: float) -> float:
        """Return an error in the form in which those of separate roundings add up."""
        return min(error, 1e150) ** (2 / self._power)

    def _rules_for(self, paths: list[str], ways: Sequence[str], target: float) -> list[Unit]:
        """Return rules for these modules, with rules for their ops where those cost less."""
        layout = self._layout
        certain: list[Unit] = [*self._fixed]
        alternatives: dict[object, list[Unit]] = {}
        for path in paths:
            units = layout.all_units([path])
            if not any(unit.is_op for unit in units):
                certain += units
                continue
            for unit in units:
                group = alternatives.setdefault(unit if unit.is_op else layout.role(path), [])
                if unit not in group:
                    group.append(unit)

        def passes(units: list[Unit]) -> bool:
            return self._error(self._non_strict([*certain, *units]), ways) <= target

        offered = [unit for group in alternatives.values() for unit in group]
        return [*certain, *_pruned(offered, alternatives.values(), layout.cost, passes)]

    def _non_strict(self, units: Collection[Unit]) -> Policy:
        return self._layout.policy(units).replace(strict=False)

    def _finished(self, units: Collection[Unit]) -> Policy:
        """Return the policy. A strict one must allow the ops where float32 now meets half."""
        policy = self._layout.policy(units)
        for way in WAYS if policy.strict else ():
            while (key := (policy, way, frozenset[str]())) not in self._errors:
                trace = OpRecorder(sizes=False)
                error = self._runs.error(policy, [way], (), trace)
                if trace.refused and trace.refused not in policy.ops:
                    policy = policy.replace(ops={**policy.ops, trace.refused: "follow"})
                else:
                    self._errors[key] = error
        return policy

    def _error(self, policy: Policy, ways: Sequence[str], own_code: Collection[str] = ()) -> float:
        keys = [(policy, way, frozenset(own_code)) for way in ways]
        for key in keys:
            if key not in self._errors:
                self._errors[key] = self._runs.error(policy, [key[1]], key[2])
        return max(self._errors[key] for key in keys)

    def _unmet_in_float32(self, floor: float, ways: Sequence[str]) -> Exception:
        """Explain an error that remains when every module that may be promoted is."""
        layout, base = self._layout, self._non_strict(self._fixed)
        if not layout.bound:
            raised = self._runs.last_failure if floor == math.inf else None
            return PrecisionError(
                f"The tolerance of {self._tolerance:g} cannot be met: the best error reached is "
                f"{figure(floor)}, with every module in float32. "
                + (f"Under a policy the model raised {raised} " if raised else "")
                + "Look for a cast to half in the model's own code, or raise the tolerance."
            )
        everything = {*layout.free, *layout.bound}
        step = math.ceil(len(layout.bound) / 16)
        parts = [layout.bound[at : at + step] for at in range(0, len(layout.bound), step)]
        groups = [Group(part, self._error(base, ways, everything - {*part})) for part in parts]
        fix = "They are half because a policy of yours says so: change that, or raise"
        return unmet(self._tolerance, floor, groups, _name, fix)

    def _below_one_rounding(self, groups: list[Group], ways: Sequence[str]) -> Exception:
        """Explain a tolerance that is below one rounding of the type."""
        layout = self._layout
        useful = [
            group.error
            for group in groups
            if layout.keeps_a_product([Unit(p) for p in {*layout.free} - {*group.parts, LOSS}])
        ]
        best = min(useful, default=self._error(self._non_strict(self._fixed), ways))
        name = type_name(self._given.dtype)
        advice = "Use float16, or raise" if name == "bfloat16" else "Raise"
        fix = f"It leaves no product in {name}. {advice}"
        return unmet(self._tolerance, best, groups, _name, fix)


def _name(paths: list[str]) -> str:
    first = {"": "the model's own forward", LOSS: "the loss"}.get(paths[0], paths[0])
    return f"{first} with {len(paths) - 1} more" if len(paths) > 1 else first
