"""Telling whether an op made a large error out of the ordinary rounding in its inputs."""

import math

from torch import Tensor

from halfwise.diagnosis import _measure
from halfwise.diagnosis._causes import Outcome
from halfwise.diagnosis._findings import CANCELLATION, SATURATION
from halfwise.diagnosis._records import Records, Suspect
from halfwise.diagnosis._sites import Site
from halfwise.diagnosis._unrounded import Run, Unrounded, subtracts
from halfwise.policy import Trait

# Relative errors.
_CANCELLED, _SATURATED = 0.1, 0.05
_LEAST_GAIN = 3  # of the result's error over its inputs'
_LEAST_NATS = 0.05  # A loss of 0 for one of 0.001 is all wrong, and harms nothing.
# With fewer elements than this, any two values may be close by chance.
_MANY = 16


def magnified(
    outcome: Outcome, true: Tensor, run: Run, unrounded: Unrounded, records: Records
) -> Suspect | None:
    """Return the damage, if any. `true` is the result from unrounded inputs."""
    call, name = outcome.call, outcome.call.op.name
    if not run.given:
        return None
    if name in Trait.LOGARITHMS:
        if suspect := _saturation(outcome, true, run, records):
            return suspect
    elif subtracts(call) or (name in Trait.CANCELS and outcome.site.op in Trait.CANCELS):
        return _cancellation(outcome, true, run, unrounded, outcome.site)
    if name in Trait.LOGARITHMS or name in ("sqrt", "rsqrt", "reciprocal", "div", "pow"):
        # A few small variances are lost among the large ones, until something divides by them.
        for _, chain in run.given:
            if chain.difference:
                return _cancellation(outcome, true, run, unrounded, chain.difference)
    return None


def _cancellation(
    outcome: Outcome, true: Tensor, run: Run, unrounded: Unrounded, site: Site
) -> Suspect | None:
    low, chains = outcome.low, [chain for _, chain in run.given]
    if site.kernel in ("add", "sub") and site is outcome.site:
        # An output less its target is a residual, which is meant to be small.
        is_residual = len(chains) == 1 and chains[0].is_output and len(outcome.call.inputs) > 1
        is_chance = low.numel() < _MANY and not run.chain.difference
        # What is left of a probability matters only to a logarithm, which has its own test.
        if is_residual or is_chance or any(chain.is_probability for chain in chains):
            return None
    error = _measure.error(low, true)
    if error <= _CANCELLED or (error == math.inf and site is outcome.site):
        return None
    drift = unrounded.drift(run.given) if run.drift is None else run.drift
    if drift > min(_CANCELLED, error / _LEAST_GAIN):
        return None
    subject = "it" if site is outcome.site else f"{outcome.site.op} then"
    detail = f"{subject} gives {_measure.worst(low, true)}"
    return Suspect(CANCELLATION, site, run.chain.dtype, "", error, detail, roots=run.chain.roots)


def _saturation(outcome: Outcome, true: Tensor, run: Run, records: Records) -> Suspect | None:
    error = _measure.error(outcome.low, true)
    if not _SATURATED < error < math.inf:
        return None
    if _measure.finite_peak(true - outcome.low) < _LEAST_NATS:
        return None
    detail = f"{outcome.site.op} gives {_measure.worst(outcome.low, true)}"
    for record in filter(None, (records.find(tensor) for tensor, _ in run.given)):
        if site := record.saturated[0] if record.saturated else record.flushed:
            variant = "to 1" if record.saturated else "to 0"
            return Suspect(SATURATION, site, run.chain.dtype, variant, error, detail)
    if not any(chain.is_probability or chain.difference for _, chain in run.given):
        return None
    roots = run.chain.roots
    return Suspect(SATURATION, outcome.site, run.chain.dtype, "", error, detail, roots=roots)
