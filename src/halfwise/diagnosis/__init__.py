"""Finding the op that breaks a half-precision run, and the policy that mends it."""

from halfwise.diagnosis._audit import audit
from halfwise.diagnosis._compare import Comparison, Row, compare
from halfwise.diagnosis._findings import Finding, Summary as Summary
from halfwise.diagnosis._report import Report
from halfwise.diagnosis._text import render as render
from halfwise.diagnosis._tune import tune
from halfwise.diagnosis._wording import counted as counted

__all__ = ["Comparison", "Finding", "Report", "Row", "audit", "compare", "tune"]
