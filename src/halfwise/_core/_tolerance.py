"""What converting and tuning share in meeting a tolerance, and in saying why they cannot."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from halfwise._core._bisection import Group
from halfwise._core._errors import PrecisionError

# A search aims at this share of the tolerance, to leave room for inputs unlike the examples.
MARGIN = 0.85
_MOST_BLAMED = 5


def checked_number(name: str, value: Any, bound: str, is_valid: Callable[[float], bool]) -> float:
    """Return an option's value, or raise. `bound` puts `is_valid` into words."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not is_valid(float(value)):
        raise ValueError(f"{name} must be {bound}, not {value!r}.")
    return float(value)


def lost_gain(work: float, weights: float, traffic: float) -> float:
    """Weigh the shares of the products, the weights and the activations that go to float32."""
    return work + 0.5 * weights + 0.1 * traffic


def unmet(
    tolerance: float, best: float, groups: list[Group], name: Callable[[Any], str], fix: str
) -> PrecisionError:
    """Return the error for a missed tolerance. `name` describes a group's parts."""
    worst = sorted(groups, key=lambda group: -group.error)[:_MOST_BLAMED]
    blamed = "; ".join(f"{name(group.parts)}, {figure(group.error)}" for group in worst)
    return PrecisionError(
        f"The tolerance of {tolerance:g} cannot be met: the best error reached is "
        f"{figure(best)}. Most to blame, with the error from each alone: "
        f"{blamed}. {fix} the tolerance."
    )


def too_noisy(tolerance: float, noise: float) -> PrecisionError:
    """Return the error for a model that misses the tolerance against itself."""
    return PrecisionError(
        f"Two runs of the float32 model differ by {figure(noise)}, so a tolerance of "
        f"{tolerance:g} cannot be checked. Switch off its randomness, or allow more."
    )


def figure(error: float) -> str:
    return f"{error:.2e}" if math.isfinite(error) else "inf (an overflow or a changed shape)"
