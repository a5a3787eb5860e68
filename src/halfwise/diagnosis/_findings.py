"""What an audit finds, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import final

from halfwise.diagnosis._paths import relative_source, without_folders
from halfwise.policy import Policy

MISMATCH, DATA, OVERFLOW, INVALID = "dtype mismatch", "non-finite data", "overflow", "invalid"
UNDERFLOW, STALL, ROUNDING, UPDATE = "underflow", "stalled sum", "rounding", "small update"
CANCELLATION, SATURATION, CHOICE = "cancellation", "saturation", "changed choice"
SCALE, CLIPPING = "ignored loss scale", "scaled clipping"
# The kinds of finding, worst first.
KINDS = (
    *(MISMATCH, DATA, OVERFLOW, INVALID, SCALE, CLIPPING, STALL, ROUNDING),
    *(CANCELLATION, SATURATION, CHOICE, UNDERFLOW, UPDATE),
)

FORWARD, BACKWARD, DOUBLE_BACKWARD, STEP = "forward", "backward", "double backward", "step"


@final
@dataclass(frozen=True)
class Finding:
    """An op at which damage began that went on to reach a result.

    Attributes:
        kind: `"dtype mismatch"`, `"non-finite data"`, `"overflow"`, `"invalid"`,
            `"ignored loss scale"`, `"scaled clipping"`, `"stalled sum"`, `"rounding"`,
            `"cancellation"`, `"saturation"`, `"changed choice"`, `"underflow"` or `"small update"`.
        op: the op, then its kernel if that has another name: `"linear (addmm)"`.
        phase: `"forward"`, `"backward"`, `"double backward"` or `"step"`.
        module: the module's path in the model; empty for the model itself, or outside it.
        source: `file:line` of the call. For a backward phase, these two are of the forward call.
            In a saved report, the file is named from its package.
        message: what happened, and how large it was.
        fix: Python code to paste.
        value: for an overflow, the largest true magnitude; for rounding, the largest value; for an
            underflow, a small update or scaled clipping, the share lost; for a changed choice, the
            share that changed; for the rest, the relative error.
        scale: for gradients that underflow, the loss scale that would save them.
        layers: for those, and for small updates: each module's path -> the share lost in it.
        policy: the policy in `fix`, if it has one.
        count: how many times it happened.
        first_step: the step in which it first did, counted from 1.
        also_in: the other modules in which the same line has the same fault. `fix` covers them.
    """

    __module__ = "halfwise.diagnosis"

    kind: str
    op: str
    phase: str
    module: str
    source: str
    message: str
    fix: str
    value: float | None = None
    scale: float | None = None
    layers: Mapping[str, float] = field(default_factory=dict)
    policy: Policy | None = None
    count: int = 1
    first_step: int = 1
    also_in: Sequence[str] = ()

    def __eq__(self, other: object) -> bool:
        # A finding equals its saved self, which has lost its folders.
        if not isinstance(other, Finding):
            return NotImplemented
        return vars(portable_finding(self)) == vars(portable_finding(other))


def portable_finding(finding: Finding) -> Finding:
    """Return a finding with each file named from its package."""
    modules = finding.policy.modules if finding.policy else ()
    return replace(
        finding,
        source=relative_source(finding.source),
        message=without_folders(finding.message),
        fix=without_folders(finding.fix, modules),
    )


@dataclass(frozen=True)
class Magnitudes:
    """The finite, non-zero absolute values that a layer's ops wrote, before any rounding to half.

    `largest` is exact. The others come from samples, to within a factor of 2.
    """

    low: float  # the 1st percentile
    median: float
    high: float  # the 99th percentile
    largest: float


@dataclass(frozen=True)
class Layer:
    module: str
    activations: Magnitudes | None
    gradients: Magnitudes | None


@dataclass(frozen=True)
class Summary:
    """All that an audit knows."""

    findings: Sequence[Finding] = ()  # worst first
    layers: Sequence[Layer] = ()  # in the order in which they first ran
    dtype: str | None = None  # the half type that was seen or forecast, if any
    is_forecast: bool = False
    steps: int = 0  # of an optimizer; with none, calls of a model
    ops: int = 0  # how many were watched
    notes: Sequence[str] = ()
    failure: str | None = None  # the exception that ended the run, as "Type: message"
    policy: Policy | None = None  # all the findings' policies in one; None if no half type
