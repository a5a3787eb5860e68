"""The planner: a type for every node, and a storage for every constant."""

from collections.abc import Collection
from dataclasses import dataclass, field

from halfwise._core import Metric, as_metric
from halfwise.conversion import _caches, _choices, _min_cut, _ranges, _sensitive_nodes, _unmeasured
from halfwise.conversion._graph import (
    INPUT,
    OUTPUT,
    TIED_ROLES,
    Graph,
    Node,
    Port,
    Role,
    Value,
    readers,
    static_values,
    upstream,
)
from halfwise.conversion._rules import Force, Rule, rules_of
from halfwise.policy import Policy

Unit = Node | Value  # what can be promoted: a node's arithmetic, or a weight's storage

PROMOTED = "promoted to meet the tolerance"

# A cast costs a launch, as well as its elements.
CAST_OVERHEAD = 256
_L2 = as_metric("l2")


@dataclass(frozen=True)
class Options:
    policy: Policy
    headroom: float = 8.0
    half_weights: bool = True
    half_io: bool = False
    time_limit: float | None = None
    metric: Metric = _L2
    runtime: str = "onnxruntime"
    half_cache: bool = True


@dataclass
class Plan:
    """Whatever is not named here stays in float32."""

    half: set[Node] = field(default_factory=set)
    stored: set[Value] = field(default_factory=set)  # the constants that are stored in half
    shifts: dict[Node, _ranges.Shifts] = field(default_factory=dict)
    reasons: dict[Node, str] = field(default_factory=dict)
    cache: _caches.Cache | None = None

    def is_half(self, value: Value) -> bool:
        """Tell whether a value is written or stored in half."""
        return (value.tied and value.writer in self.half) or value in self.stored

    def reads_half(self, port: Port) -> bool:
        return port.node in self.half and (port.role in TIED_ROLES or port.role is Role.MASK)

    def only(self, units: Collection[Unit]) -> "Plan":
        """Return a plan in which nothing but these units rounds."""
        kept = set(units)
        return Plan(
            self.half & kept,
            self.stored & kept,
            {node: shifts for node, shifts in self.shifts.items() if node in kept},
        )


class Planner:
    """Settles what it can once, then makes a plan for any set of promoted units."""

    def __init__(self, graph: Graph, options: Options, ranges: _ranges.Ranges | None) -> None:
        self.graph, self._options = graph, options
        dtype, headroom = options.policy.dtype, options.headroom
        self.rules = rules_of(graph, options.policy, options.half_io)
        self._shifts: dict[Node, _ranges.Shifts] = {}
        self._static = static_values(graph)
        measured = ranges is not None
        self.notes: list[str] = []
        for node, pin in [
            *_choices.pins(graph, self.rules, self._static, self.notes),
            *_sensitive_nodes.pins(graph, self.rules, dtype, headroom, measured),
        ]:
            self._pin(node, pin)
        for node, pin in list(_unmeasured.pins(graph, self.rules, ranges, self.notes)):
            self._pin(node, pin)
        for node in graph.nodes:
            if node.unserved and node.tied_values():
                self._pin(node, Rule("float32", Force.NAMED, node.unserved))
        room = _ranges.headrooms(graph, ranges, headroom) if ranges else {}
        for node in graph.nodes if ranges else ():
            is_open = self.rules[node].rule != "float32" and node.op not in (INPUT, OUTPUT)
            if ranges and is_open and (why := _ranges.trouble(node, ranges, dtype, room)):
                if shifts := node.is_product and _ranges.rescaling(node, ranges, dtype, room):
                    self._shifts[node] = shifts
                else:
                    self._pin(node, Rule("float32", Force.WILDCARD, why))
        exact = [node for node, rule in self.rules.items() if rule.exact]
        for node in self._preparers(exact):
            self._pin(node, Rule("float32", Force.WILDCARD, "prepares an exact weight", exact=True))
        self._typed = [node for node in graph.nodes if node.tied_values()]
        self._stored = {v for v in graph.values if options.half_weights and self._may_round(v)}
        self._leaders = self._groups()
        self.cache = _caches.find(graph, self._static)

    def is_binding(self, unit: Unit) -> bool:
        """Tell whether the user asked for this unit in half, so that it may not be promoted."""
        return isinstance(unit, Node) and self.rules[unit][:2] == ("half", Force.NAMED)

    def plan(self, promoted: Collection[Unit] = ()) -> Plan:
        raised = set(promoted)
        for weight in [unit for unit in promoted if isinstance(unit, Value)]:
            raised.update(node for node in readers(weight) if not self.is_binding(node))
        plan = Plan(stored=self._stored - raised, cache=self.cache)
        sides = self._sides(raised, plan.reasons)
        plan.shifts = {n: shifts for n, shifts in self._shifts.items() if sides[n] == _min_cut.HALF}
        count = max(sides.values(), default=0) + _min_cut.FIRST_FREE
        half = _min_cut.half_side(count, *self._nets(plan, sides))
        for node in self._typed:
            if sides[node] in half:
                plan.half.add(node)
            else:
                plan.reasons.setdefault(node, "follows its neighbours, to save casts")
        for value in self.graph.values if self._options.half_weights else ():
            # Any other constant takes the type that all its readers want.
            if value.contents is not None and value.kind == "float32" and not value.is_weight:
                ports = [port for port in value.ports if port.role is not Role.SHAPE]
                if ports and all(_is_direct(plan, p) and p.node in plan.half for p in ports):
                    plan.stored.add(value)
        return plan

    def _pin(self, node: Node, pin: Rule) -> None:
        rule = self.rules[node]
        if rule.rule == "float32":
            if pin.exact and not rule.exact:
                self.rules[node] = pin
        elif pin.force >= rule.force:
            self.rules[node] = pin

    def _preparers(self, nodes: list[Node]) -> list[Node]:
        """Return the nodes that reshape or combine weights for these."""
        sources = (value for node in nodes for value in node.sources())
        return upstream(sources, lambda node: not self._static.isdisjoint(node.outputs))

    def _may_round(self, value: Value) -> bool:
        """Tell whether a value is a weight that may be stored in half."""
        if not value.is_weight or value.contents is None or not value.contents.fits:
            return False
        return not any(
            port.role not in TIED_ROLES
            or port.node.op == OUTPUT
            or self.rules[port.node].exact
            or (value.contents.has_tiny and port.node.op in _DIVIDES)
            for port in value.ports
            if port.role is not Role.SHAPE
        )

    def _groups(self) -> dict[Node, Node]:
        """Give one leader to nodes that share a value which cannot be cast, such as a sequence."""
        leaders: dict[Node, Node] = {}
        for first in self._typed:
            stack = [] if first in leaders else [first]
            while stack:
                node = stack.pop()
                leaders[node] = first
                for value in node.tied_values():
                    sharing = [] if value.castable else [value.writer, *readers(value)]
                    stack += [other for other in sharing if other and other not in leaders]
        return leaders

    def _half_cache(self, raised: set[Unit]) -> set[Node]:
        """Return all of the cache's nodes, or none: runtimes allocate it in one type."""
        nodes = set(self.cache.nodes if self.cache else ())
        inner = (node for node in nodes if node.op not in (INPUT, OUTPUT))
        is_held = any(self.rules[node].rule == "float32" for node in inner)
        return nodes if self._options.half_cache and not is_held and not nodes & raised else set()

    def _sides(self, raised: set[Unit], reasons: dict[Node, str]) -> dict[Node, int]:
        """Return each node's place in the cut, and note why some are settled in float32."""
        settled: dict[Node, int] = {}
        cache = self._half_cache(raised)
        for node, leader in self._leaders.items():
            rule = self.rules[node]
            if node in cache:
                settled[leader] = _min_cut.HALF
            elif rule.rule == "float32" or node in raised or _has_fixed_container(node):
                reasons[node] = PROMOTED if node in raised else rule.reason or _IN_A_SEQUENCE
                settled[leader] = _min_cut.WIDE
            elif rule.rule == "half" or node in self._shifts:
                settled.setdefault(leader, _min_cut.HALF)
        free = _min_cut.FIRST_FREE
        for node, leader in self._leaders.items():
            if leader not in settled:
                settled[leader], free = free, free + 1
            elif settled[leader] == _min_cut.WIDE:
                reasons.setdefault(node, _IN_A_SEQUENCE)
        return {node: settled[leader] for node, leader in self._leaders.items()}

    def _nets(
        self, plan: Plan, sides: dict[Node, int]
    ) -> tuple[list[tuple[int, set[int]]], set[int]]:
        """Return what each value's cast would cost, and the nodes that read only half values."""

        def written(value: Value) -> int:
            if value.writer and value.tied and value.writer not in plan.shifts:
                return sides[value.writer]
            return _min_cut.HALF if value in plan.stored else _min_cut.WIDE

        def is_flexible(value: Value) -> bool:
            return value.contents is not None and not value.is_weight

        nets = []
        for value in self.graph.values:
            if value.kind == "float32" and not is_flexible(value):
                ports = (port for port in value.ports if port.role is not Role.SHAPE)
                read = {sides[p.node] if _is_direct(plan, p) else _min_cut.WIDE for p in ports}
                nets.append((CAST_OVERHEAD + value.size, {written(value), *read}))
        preferred = {_min_cut.HALF}
        for node in self._typed:
            values = [p.value for p in node.ports if p.role in TIED_ROLES]
            given = {written(value) for value in values if not is_flexible(value)}
            if sides[node] != _min_cut.WIDE and given and given <= preferred:
                preferred.add(sides[node])
        return nets, preferred


_DIVIDES = {"div", "reciprocal", "rsqrt", "sqrt", "log", "pow"}
_IN_A_SEQUENCE = "shares a sequence or an optional with a float32 node"


def _is_direct(plan: Plan, port: Port) -> bool:
    """Tell whether a port takes its node's type with no float32 step before it."""
    return port.role in TIED_ROLES and port not in plan.shifts.get(port.node, ())


def _has_fixed_container(node: Node) -> bool:
    return any(
        not value.castable and (not value.tied or any(p.role is Role.FIXED for p in value.ports))
        for value in node.tied_values()
    )
