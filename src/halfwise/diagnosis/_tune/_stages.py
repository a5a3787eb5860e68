"""The stages of tuning: ranges, then which modules to blame, then the cheapest rules for them."""

import math
from collections.abc import Collection, Sequence

import torch

from halfwise._errors import PrecisionError, type_name
from halfwise.conversion._tolerance import MARGIN, figure, too_noisy, unmet
from halfwise.diagnosis._tune._layout import Layout, Unit
from halfwise.diagnosis._tune._runs import WAYS, Runs
from halfwise.diagnosis._tune._search import Group, blame, pruned, shortest_prefix
from halfwise.diagnosis._tune._trace import LOSS, Site, Trace
from halfwise.policy import Policy

_MOST_WAVES = 8


class Tuner:
    def __init__(self, runs: Runs, layout: Layout, given: Policy, tolerance: float) -> None:
        self._runs, self._layout, self._given, self._tolerance = runs, layout, given, tolerance
        self._errors: dict[tuple[Policy, str, frozenset[str]], float] = {}
        self._fixed: list[Unit] = []  # what the ranges call for

    def run(self, headroom: float) -> tuple[Policy, bool]:
        """Return the policy, and whether it keeps a product in half. Raise if there is none."""
        if self._runs.noise > self._tolerance:
            raise too_noisy(self._tolerance, self._runs.noise)
        self._runs.step = "checking ranges"
        self._make_room(torch.finfo(self._given.dtype).max / headroom)
        units = self._fixed
        # The ways nearly always agree, so search on one, and on both only if they do not.
        for ways in WAYS[:1], WAYS:
            if self._error(self._finished(units), ways) > self._tolerance:
                units = self._search(ways)
        return self._finished(units), not units or self._layout.keeps_a_product(units)

    def _make_room(self, limit: float) -> None:
        """Promote the ops that hold half values which, in float32, pass the limit."""
        for way in WAYS:
            sizes = self._runs.traces[way].calls
            for _ in range(_MOST_WAVES):
                trace, policy = Trace(sizes=False), self._lenient(self._fixed)
                self._errors[policy, way, frozenset()] = self._runs.error(policy, [way], (), trace)
                sources: dict[Site, bool] = {}
                for key, calls in trace.calls.items():
                    for call, exact in zip(calls, sizes.get(key, ()), strict=False):
                        if call.is_half and exact.peak > limit:
                            sources[key[1]] = sources.get(key[1]) or not exact.is_echo
                choices = {site: self._layout.units(site) for site in sources}
                left = [
                    s for s, units in choices.items() if units and not {*units} & {*self._fixed}
                ]
                if not left:
                    break
                # An echo mostly follows its source into float32, with no rule of its own.
                sites = [site for site in left if sources[site]] or left
                self._fixed += self._cheapest([choices[site] for site in sites])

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
        layout, base, tolerance = self._layout, self._lenient(self._fixed), self._tolerance

        def error_with(paths: Collection[str]) -> float:
            return self._error(base, ways, paths)

        self._runs.step = "finding the modules to blame"
        floor = error_with(layout.free)
        if floor > tolerance:
            raise self._out_of_reach(floor, ways)
        target = max(MARGIN * tolerance, floor)
        groups = blame(layout, error_with, target)
        groups.sort(key=lambda group: -(group.error**2) / layout.own_cost(group.paths))
        ranked = [path for group in groups for path in group.paths]

        def passes(paths: list[str]) -> bool:
            return error_with(paths) <= target

        self._runs.step = "choosing the modules to promote"
        start = set(shortest_prefix(ranked, passes))
        parts = [[path for path in group.paths if path in start] for group in groups]
        paths = pruned(parts, layout.own_cost, passes)

        self._runs.step = "choosing the rules"
        units, extra = self._rules_for(paths, ways, target), 1
        # Rules promote more than the search did, which can move the error either way.
        while (error := self._error(self._finished(units), ways)) > tolerance:
            if not (more := [path for path in ranked if path not in paths][:extra]):
                raise self._failure(error, groups, "No rule reaches the cause. Raise")
            paths, extra = [*paths, *more], 4 * extra
            units = [*self._fixed, *layout.all_units(paths)]
        if not layout.keeps_a_product(units) and tolerance < torch.finfo(base.dtype).eps / 2:
            raise self._too_fine(groups, ways)
        return units

    def _rules_for(self, paths: list[str], ways: Sequence[str], target: float) -> list[Unit]:
        """Return rules for these modules, with rules for their ops where those cost less."""
        layout = self._layout
        sure: list[Unit] = [*self._fixed]
        rivals: dict[object, list[Unit]] = {}
        for path in paths:
            units = layout.all_units([path])
            if not any(unit.is_op for unit in units):
                sure += units
                continue
            for unit in units:
                group = rivals.setdefault(unit if unit.is_op else layout.role(path), [])
                if unit not in group:
                    group.append(unit)

        def passes(units: list[Unit]) -> bool:
            return self._error(self._lenient([*sure, *units]), ways) <= target

        return [*sure, *pruned(list(rivals.values()), layout.cost, passes)]

    def _lenient(self, units: Collection[Unit]) -> Policy:
        return self._layout.policy(units).replace(strict=False)

    def _finished(self, units: Collection[Unit]) -> Policy:
        """Return the policy. A strict one must allow the ops where float32 now meets half."""
        policy = self._layout.policy(units)
        for way in WAYS if policy.strict else ():
            while (key := (policy, way, frozenset[str]())) not in self._errors:
                trace = Trace(sizes=False)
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

    def _out_of_reach(self, floor: float, ways: Sequence[str]) -> Exception:
        """Explain an error that remains with all that is free promoted."""
        layout, base = self._layout, self._lenient(self._fixed)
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
        return self._failure(floor, groups, fix)

    def _too_fine(self, groups: list[Group], ways: Sequence[str]) -> Exception:
        """Explain a tolerance that is below one rounding of the type."""
        layout = self._layout
        useful = [
            group.error
            for group in groups
            if layout.keeps_a_product([Unit(p) for p in {*layout.free} - {*group.paths, LOSS}])
        ]
        best = min(useful, default=self._error(self._lenient(self._fixed), ways))
        name = type_name(self._given.dtype)
        advice = "Use float16, or raise" if name == "bfloat16" else "Raise"
        return self._failure(best, groups, f"It leaves no product in {name}. {advice}")

    def _failure(self, best: float, groups: list[Group], fix: str) -> Exception:
        def blamed(group: Group) -> tuple[str, float]:
            name = {"": "the model's own forward", LOSS: "the loss"}.get(group.paths[0])
            more = f" with {len(group.paths) - 1} more" if len(group.paths) > 1 else ""
            return f"{name or group.paths[0]}{more}", group.error

        return unmet(self._tolerance, best, map(blamed, groups), fix)
