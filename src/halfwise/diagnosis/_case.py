"""What is known of one finding, and the two fixes that most kinds share."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from halfwise.diagnosis import _findings as kinds
from halfwise.diagnosis._fixes import Setup, float32_at, merged
from halfwise.diagnosis._paths import relative_source
from halfwise.diagnosis._records import Suspect
from halfwise.diagnosis._sites import Site
from halfwise.policy import Policy

UNCAST = "# Load the model in float32 and do not cast it, so that it keeps its values. Then:\n"
_OUT_OF_PLACE = "# An op in place keeps its target's type. Write x = x + y for x += y, and then:\n"


class Advice(NamedTuple):
    message: str
    fix: str
    policy: Policy | None = None


class Case(NamedTuple):
    """All that is known of one finding."""

    suspect: Suspect
    value: float
    carriers: Collection[tuple[str, str]]  # the modules and ops that would overflow next
    layers: Mapping[str, float]
    scale: float | None  # that would save gradients from underflow
    roots: Collection[Site]
    also_in: Collection[str]
    setup: Setup


def with_master_weights(message: str, case: Case) -> Advice:
    dtype = case.suspect.dtype
    policy = merged(dtype, [case.suspect.policy, Policy(dtype, weights="master")])
    return Advice(message, case.setup.training(policy), policy)


def in_float32(message: str, case: Case) -> Advice:
    suspect, site = case.suspect, case.suspect.site
    if site.is_written_cast and not (suspect.variant == "stored angles" and site.module):
        return Advice(message, "x = x.float()  # in place of the half type on this line")
    for root in case.roots:
        if root.is_written_cast:
            line = relative_source(root.source)
            return Advice(message, f"x = x.float()  # in place of the half type at {line}")
    # A choice needs only its scores in float32, and not the whole module that makes it.
    own = [site._replace(module=path) for path in (site.module, *case.also_in)]
    sites = [*case.roots] if suspect.kind == kinds.CHOICE else [*own, *case.roots]
    places = [(s.module, s.op) for s in sites if s.module or not s.is_loading]
    try:
        rules = float32_at(suspect.dtype, [*places, *sorted(case.carriers)], bool(case.also_in))
    except ValueError:  # No rule can name this op.
        return Advice(message, "x = x.float()  # before this line")
    policy = merged(suspect.dtype, [suspect.policy, rules])
    if site.is_backward:
        return Advice(message, case.setup.training(policy), policy)
    inside = [each.in_module for each in (site, *sites)]
    is_stored = site.is_loading or suspect.variant in ("stored angles", "weight", "variance")
    note = UNCAST if is_stored else _OUT_OF_PLACE if suspect.is_in_place else ""
    return Advice(message, note + case.setup.forward(policy, any(inside), not all(inside)), policy)
