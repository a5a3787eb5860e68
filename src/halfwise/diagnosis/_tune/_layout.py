"""The parts of a model that can be promoted, what each costs, and the policy that promotes them."""

import collections
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import nn

from halfwise._core import lost_gain
from halfwise.diagnosis._tune._op_recorder import LOSS, OpRecorder, Site
from halfwise.diagnosis._tune._patterns import ancestors, role, shortened
from halfwise.ops import HALVES
from halfwise.policy import Policy, op_rules
from halfwise.runtime import Rules


class Unit(NamedTuple):
    """One rule: for a module's path, or for an op's name."""

    name: str
    is_op: bool = False
    is_wide: bool = False  # and not float32


class Layout:
    """What the float32 runs showed of a model.

    A plain layer is a module that only multiplies, such as `nn.Linear`. The rule `"half"` changes
    nothing for it, so it can be exempted from a float32 rule for its op or a module around it.
    """

    def __init__(
        self,
        model: nn.Module,
        policy: Policy,
        traces: Iterable[OpRecorder],
        prepared: Iterable[nn.Module],
    ) -> None:
        self._policy = policy
        self._modules = dict(model.named_modules())
        self._aliases = [path for path, _ in model.named_modules(remove_duplicate=False)]
        self._weights = {
            path: {id(weight): weight.numel() for weight in module.parameters(recurse=False)}
            for path, module in self._modules.items()
        }
        self._work: dict[Site, float] = collections.defaultdict(float)
        self._size: dict[Site, float] = collections.defaultdict(float)
        self._sites: dict[str, set[Site]] = collections.defaultdict(set)
        self._operand_peaks: dict[str, float] = collections.defaultdict(float)
        mixed = {"", LOSS}
        for trace in traces:
            for (_, site), calls in trace.calls.items():
                self._work[site] += sum(call.work for call in calls)
                self._size[site] += sum(call.size for call in calls)
                self._sites[site.path].add(site)
                peaks = (call.operand_peak for call in calls)
                self._operand_peaks[site.path] = max(self._operand_peaks[site.path], *peaks)
                is_plain = all(call.is_product for call in calls) or self._is_half_table(site)
                if not is_plain or op_rules(policy.ops, site.op):
                    mixed.add(site.path)
        used = [p for p in (*self._modules, LOSS) if p in self._sites or self._weights.get(p)]
        self._inside: dict[str, list[str]] = collections.defaultdict(list)
        for path in self._modules:
            for outer in ancestors(path):
                self._inside[outer].append(path)
        rules, own = Rules(policy), {part for module in prepared for part in module.modules()}
        # `bound` has the modules that the user made half, which stay so. `free` may be promoted.
        self.bound = [
            path
            for path in used
            if path != LOSS and (rules.for_module(path) == "half" or self._modules[path] in own)
        ]
        ruled = {*self.bound, *(p for p in used if p != LOSS and rules.for_module(p))}
        self.free = [path for path in used if path not in ruled]
        self._free = set(self.free)
        self._plain = {p for p in self.free if p in self._sites and not self._inside[p]} - mixed
        self._totals = [total or 1 for total in self._amounts(self._work, self._modules)]

    def _is_half_table(self, site: Site) -> bool:
        weight = getattr(self._modules.get(site.path), "weight", None)
        is_half = self._policy.weights == "stochastic" or getattr(weight, "dtype", None) in HALVES
        return site.op == "embedding" and is_half

    def role(self, path: str) -> tuple[str, str]:
        """Return what a module has in common with those that do its job in other layers."""
        return role(path), type(self._modules.get(path)).__name__

    def units(self, site: Site) -> list[Unit]:
        """Return the rules that would each promote a site."""
        if site.path not in self._free:
            return []
        by_module = [] if site.path == LOSS else [Unit(site.path)]
        if site.path in self._plain or site.op in self._policy.ops:
            return by_module
        return [Unit(site.op, True), *by_module]

    def may_be_wide(self, unit: Unit, limit: float) -> bool:
        """Tell whether a rule is for a module that only multiplies operands within the limit."""
        sites = self._sites.get(unit.name, ())
        is_layer = not unit.is_op and unit.name in self._plain and all(map(self._work.get, sites))
        return is_layer and self._operand_peaks[unit.name] <= limit

    def all_units(self, paths: Iterable[str]) -> list[Unit]:
        """Return every rule that promotes something in these modules."""
        found = []
        for path in paths:
            found += [] if path == LOSS else [Unit(path)]
            found += [u for site in sorted(self._sites.get(path, ())) for u in self.units(site)]
        return list(dict.fromkeys(found))

    def own_cost(self, paths: Collection[str]) -> float:
        """Return the share of half's gain that these modules' own code and weights stand for."""
        sites = {site for path in paths for site in self._sites.get(path, ())}
        return self._cost(sites, paths) + 1e-9 * len(paths)

    def cost(self, units: Collection[Unit]) -> float:
        """Return the share of half's gain, in speed and in size, that these rules lose."""
        # A rule for the root is the last resort. On a tie, a rule for a module beats one for an op.
        extra = sum(2e-9 if unit.is_op else 1e-9 if unit.name else 1.0 for unit in units)
        return self._cost(*self._covered(units)) + extra

    def keeps_a_product(self, units: Collection[Unit]) -> bool:
        """Tell whether some product that the given policy leaves in half stays so, if any does."""
        half = self._free.union(self.bound)
        products = {site for site, work in self._work.items() if work and site.path in half}
        return not products or bool(products - self._covered(units)[0])

    def policy(self, units: Collection[Unit]) -> Policy:
        """Return the given policy with these rules added."""
        ops = sorted(unit.name for unit in units if unit.is_op)
        wide = {unit.name for unit in units if unit.is_wide}
        named = {unit.name for unit in units if not unit.is_op} - wide
        exempt = [
            path
            for path in self._plain - named - wide
            if not named.isdisjoint(ancestors(path)) or any(s.op in ops for s in self._sites[path])
        ]
        modules = dict.fromkeys(shortened(self._outermost(named), self._aliases), "float32")
        modules |= dict.fromkeys(shortened(exempt, self._aliases), "half")
        modules |= dict.fromkeys(shortened(wide, self._aliases), "wide")
        return self._policy.replace(
            ops={**self._policy.ops, **dict.fromkeys(ops, "float32")},
            modules={**self._policy.modules, **modules},
        )

    def _outermost(self, named: set[str]) -> set[str]:
        """Name a module in place of its contents, where they are all named."""
        whole = set(named)
        for path in self._modules:
            inside = self._inside[path]
            leaves = [p for p in inside if not self._inside[p] or p in self._free]
            is_container = path and path not in self._sites and not self._weights[path]
            if is_container and len(leaves) > 1 and named.issuperset(leaves):
                whole.add(path)
        return {path for path in whole if whole.isdisjoint(ancestors(path))}

    def _covered(self, units: Collection[Unit]) -> tuple[set[Site], set[str]]:
        paths = {unit.name for unit in units if not (unit.is_op or unit.is_wide)}
        inside = {inner for path in paths for inner in self._inside[path]}
        paths |= (inside & self._free) - self._plain
        sites = {site for path in paths for site in self._sites.get(path, ())}
        if ops := {unit.name for unit in units if unit.is_op}:
            reached = self._free - self._plain
            sites |= {site for site in self._work if site.op in ops and site.path in reached}
        return sites, paths

    def _cost(self, sites: Collection[Site], paths: Iterable[str]) -> float:
        amounts = zip(self._amounts(sites, paths), self._totals, strict=True)
        return lost_gain(*(amount / total for amount, total in amounts))

    def _amounts(self, sites: Collection[Site], paths: Iterable[str]) -> list[float]:
        weights = {key: n for path in paths for key, n in self._weights.get(path, {}).items()}
        work, traffic = (sum(table[site] for site in sites) for table in (self._work, self._size))
        return [work, sum(weights.values()), traffic]
