"""Finding the op that breaks a half-precision run, and the policy that mends it."""

from halfwise.diagnosis._audit import audit
from halfwise.diagnosis._findings import Finding
from halfwise.diagnosis._report import Report
from halfwise.diagnosis._tune import tune

__all__ = ["Finding", "Report", "audit", "tune"]
