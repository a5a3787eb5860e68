"""What a check found, and how it says so."""

from typing import NamedTuple

from halfwise.testing._runs import Runner
from halfwise.testing._subject import Gradient

_MOST_SHOWN = 12


class Finding(NamedTuple):
    text: str
    # The function has no derivative here, so nothing is known about its backward.
    is_kink: bool = False


def describe(runner: Runner, group: int, position: int) -> str:
    """Name one gradient."""
    name, outputs = runner.subject.names[position], runner.groups[group].name
    if isinstance(runner.subject, Gradient):
        return f"The derivative of {outputs} with respect to {name}"
    return f"The gradient of {name}" + (f" (from {outputs})" if len(runner.groups) > 1 else "")


def report(findings: list[Finding], headline: str, kink_headline: str = "") -> None:
    """Raise if there are findings. A wrong derivative is never reported as a kink."""
    wrong = [finding for finding in findings if not finding.is_kink]
    if not findings:
        return
    texts = [finding.text for finding in wrong or findings]
    lines = [f"  {text}" for text in texts[:_MOST_SHOWN]]
    if len(texts) > _MOST_SHOWN:
        lines.append(f"  ... and {len(texts) - _MOST_SHOWN} more.")
    if not wrong:
        lines.append("Move the inputs away from the kink, tie, jump or edge of the domain.")
    raise AssertionError("\n".join([headline if wrong else kink_headline, *lines]))
