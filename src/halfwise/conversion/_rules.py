"""The rule that a policy gives each node."""

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from halfwise._core import warn
from halfwise.conversion._graph import INPUT, OUTPUT, Graph, Node
from halfwise.policy import (
    ModulePatterns,
    Policy,
    Trait,
    default_entry,
    enclosing,
    op_patterns,
    unmatched_modules,
)


class Force(enum.IntEnum):
    """How firmly something is asked for. Of two that disagree, float32 wins a tie."""

    DEFAULT = enum.auto()
    WILDCARD = enum.auto()  # `ops={"*": ...}`
    NAMED = enum.auto()


class Rule(NamedTuple):
    rule: str
    force: Force
    reason: str = ""
    exact: bool = False  # the weights that it reads are not rounded either


Pins = Iterator[tuple[Node, Rule]]  # requests that nodes stay in float32


def pinned(nodes: Iterable[Node], reason: str, force: Force, exact: bool = False) -> Pins:
    """Ask for float32 for some nodes."""
    rule = Rule("float32", force, reason, exact)
    return ((node, rule) for node in nodes if node.op not in (INPUT, OUTPUT))


def rules_of(graph: Graph, policy: Policy, half_io: bool) -> dict[Node, Rule]:
    """Return each node's rule, before its numbers are considered."""
    if policy.modules:
        paths = {p for node in graph.nodes for path in node.paths for p in enclosing(path)}
        for message in unmatched_modules(policy.modules, paths):
            warn(message)
    modules = ModulePatterns(policy.modules)
    patterns: dict[tuple[str, ...], list[str]] = {}
    rules = {}
    for node in graph.nodes:
        if node.blocked:
            rules[node] = Rule("float32", Force.NAMED, node.blocked, exact=True)
        elif node.op in (INPUT, OUTPUT):
            rules[node] = Rule("half" if half_io and not node.is_state else "float32", Force.NAMED)
        elif not node.is_real:
            rules[node] = Rule("follow", Force.DEFAULT)
        else:
            names = node.op, *node.aliases
            if names not in patterns:
                patterns[names] = op_patterns(policy.ops, names)
            rules[node] = _asked(node, policy, modules, patterns[names]) or _default(node)
    return rules


def _asked(node: Node, policy: Policy, modules: ModulePatterns, patterns: list[str]) -> Rule | None:
    for path in node.paths if policy.modules else ():
        if (rule := modules.rule(path)) and (rule != "wide" or node.is_product):
            return _named(rule, Force.NAMED, "the policy's modules say so")
    for pattern in patterns:
        entry = policy.ops[pattern]
        rule = entry if isinstance(entry, str) else node.judge(entry) if node.judge else None
        if rule and (rule != "wide" or node.is_product):
            force = Force.WILDCARD if pattern == "*" else Force.NAMED
            return _named(rule, force, "the policy's ops say so")
    return None


def _named(rule: str, force: Force, reason: str) -> Rule:
    """No graph format has a wide product. The nearest is float32 arithmetic on half weights."""
    return Rule("float32" if rule == "wide" else rule, force, reason, rule == "float32")


def _default(node: Node) -> Rule:
    if (node.op in Trait.SCATTERS and not node.moves) or node.op in Trait.SUMS_IN_HALF:
        return Rule("float32", Force.DEFAULT, "the half kernel may sum in half")
    if node.op == "grid_sample":
        return Rule("float32", Force.DEFAULT, "reads coordinates")
    if node.op in Trait.CHOOSES:
        return Rule("float32", Force.DEFAULT, "compares values")
    if node.depth == 1:
        return Rule("float32", Force.DEFAULT, "an outer product gains nothing from half")
    return Rule(default_entry(node.op).narrow_rule, Force.DEFAULT, "the op's default rule")
