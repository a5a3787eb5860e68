"""The first half of a check: is the derivative that autograd gives in float64 the true one?

In float64, finite differences are good to about eight digits. A direction can miss an error only by
being within a part in thousands of orthogonal to it, and two or more directions must all do that.
"""

import functools
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from halfwise.testing._findings import Finding, describe
from halfwise.testing._rounding import Round
from halfwise.testing._runs import Result, Runner, as_float64
from halfwise.testing._tensors import Directions, finite, norm, rms, unit

# Relative to the tensor's size, in the order tried. Small ones step over fewer kinks, and large
# ones see a slope that is tiny beside the output.
_STEPS = [2.0**-power for power in (22, 27, 32, 37, 17, 12, 7)]
_MOST_DIRECTIONS = 6
# Two directions that agree this well leave no doubt.
_SHARP = 1e-5
# How far ties are pulled apart: less than any half type's rounding.
_NUDGE = 2.0**-12


class _Slope(NamedTuple):
    """Finite differences at one step, one for each incoming gradient."""

    step: float
    central: Tensor
    # This is half the gap between the slopes on the two sides.
    bend: float


def check_formula(runner: Runner, exact: Result, tolerance: float) -> list[Finding]:
    """Compare `exact`, the float64 run at the subject's values, with finite differences."""
    values = as_float64(runner.subject.values)
    findings = _Point(runner, values, exact, tolerance).findings(stop_at_kink=True)
    if any(finding.is_kink for finding in findings):
        # Ties that rounding made are not the user's choice of point: look just beside them.
        for position in runner.subject.checked:
            values[position] = _nudged(runner.subject.values[position])
        findings = _Point(runner, values, runner.in_float64(values), tolerance).findings()
    return findings


def _nudged(tensor: Tensor) -> Tensor:
    """Shrink each value a little, unless it looks written by hand. Zeros and copies still tie."""
    values = tensor.detach().double()
    if _is_hand_written(tensor.detach()):
        return values
    directions = Directions(zlib.crc32(values.cpu().contiguous().numpy().tobytes()))
    return values * (1 - _NUDGE * directions.uniform(*values.shape).to(values))


def _is_hand_written(tensor: Tensor) -> bool:
    """Tell whether it holds one value throughout, or a few values of two digits each."""
    distinct = tensor.double().unique()
    if len(distinct) > 32:
        return False
    short = distinct.new_tensor([float(f"{value:.2g}") for value in distinct.tolist()])
    is_constant = len(distinct) == 1 and tensor.numel() > 1
    return is_constant or torch.equal(short.to(tensor.dtype), distinct.to(tensor.dtype))


class _Point:
    """Finite differences around one point."""

    def __init__(
        self, runner: Runner, values: list[Tensor], exact: Result, tolerance: float
    ) -> None:
        self._runner, self._values, self._exact = runner, values, exact
        self._tolerance = tolerance

    def findings(self, stop_at_kink: bool = False) -> list[Finding]:
        found: list[Finding] = []
        for position in self._runner.subject.checked:
            if self._values[position].numel() and (finding := self._check(position)):
                found.append(finding)
                if finding.is_kink and stop_at_kink:
                    break
        return found

    def _check(self, position: int) -> Finding | None:
        value = self._values[position]
        size = rms(finite(value)) or 1.0
        for count in range(1, _MOST_DIRECTIONS + 1):
            direction = self._runner.directions.like(value) * size
            # Every group reads the same runs.
            slopes = functools.cache(functools.partial(self._slopes, position, direction))
            worst = 0.0
            for group in range(len(self._runner.groups)):
                verdict = self._judge(position, group, direction, lambda h: slopes(h)[group])  # noqa: B023
                if isinstance(verdict, Finding):
                    return verdict
                worst = max(worst, verdict)
            if count == 1:
                first = worst
            elif count == 2 and max(first, worst) <= _SHARP:
                break
        return None

    def _slopes(self, position: int, direction: Tensor, step: float) -> list[_Slope]:
        sides = []
        for sign in (1, -1):
            values = list(self._values)
            values[position] = values[position] + direction * (sign * step)
            try:
                moved = self._runner.in_float64(values, scale=None)
                sides.append([change * (sign / step) for change in self._changes(moved)])
            except (RuntimeError, ValueError, IndexError):  # The step left the domain.
                sides.append([change * torch.nan for change in self._changes(self._exact)])
        return [
            _Slope(step, (after + before) / 2, rms(after - before) / 2)
            for after, before in zip(*sides, strict=True)
        ]

    def _changes(self, moved: Result) -> list[Tensor]:
        """Return how far the outputs moved along each group's incoming gradients."""
        changes = []
        for group in self._runner.groups:
            parts = []
            for name, incoming in group.incoming.items():
                before, after = self._exact.outputs[name], moved.outputs[name]
                change = (after - before).masked_fill_(after == before, 0)  # such as a mask's -inf
                parts.append((incoming.reshape(len(incoming), -1) @ change.flatten()).cpu())
            changes.append(torch.stack(parts).sum(0))
        return changes

    def _judge(
        self, position: int, group: int, direction: Tensor, slope_at: Callable[[float], _Slope]
    ) -> Finding | float:
        """Return what is wrong along one direction, or else the relative error."""
        gradient = self._exact.gradients[group, position]
        claimed = (gradient @ direction.flatten()).cpu()
        # What `claimed` is for a typical direction. This one's may be near zero.
        typical = rms(norm(gradient, 1)) * rms(direction)
        allowed = self._tolerance * typical
        outputs = [self._exact.outputs[name] for name in self._runner.groups[group].incoming]
        last_digit = unit(torch.float64) * sum(float(norm(finite(t))) for t in outputs)
        for step in _STEPS:
            slope = slope_at(step)
            error = rms(slope.central - claimed)
            if max(error, slope.bend / 4, last_digit / step) <= allowed < torch.inf:
                return error / typical if typical else 0.0

        output_noise, gradient_noise = self._noise[0][group], self._noise[1][group, position]
        blur = 64 * (max(output_noise, last_digit) + unit(torch.float64) * _or_zero(typical))
        slopes = [slope_at(step) for step in sorted(_STEPS)]
        # A slope is as good as its two sides, and the next step's slope, agree with it.
        doubts = [
            _or_inf(slope.bend + rms(slope.central - neighbour.central)) + blur / slope.step
            for slope, neighbour in zip(slopes, [*slopes[1:], slopes[-2]], strict=True)
        ]
        doubt, best = min(zip(doubts, slopes, strict=True), key=lambda pair: pair[0])
        error, true = rms(best.central - claimed), rms(best.central)
        is_smooth = doubt <= self._tolerance * true + 4 * blur / best.step
        subject = describe(self._runner, group, position)
        if not claimed.isfinite().all():
            if is_smooth:
                count = int((~gradient.isfinite()).any(0).sum())
                return Finding(f"{subject} is NaN or inf in {count} elements, even in float64.")
        elif error > allowed + 8 * doubt + 64 * gradient_noise * rms(direction):
            # Code that rounds out of our sight, as NumPy may, is flat at the smallest steps.
            if not true and any(rms(s.central - claimed) <= allowed for s in slopes):
                return 1.0
            return Finding(_wrong(subject, claimed, best.central, is_zero=not typical))
        elif is_smooth or doubt <= 4 * allowed:
            return 0.0 if error <= blur / best.step + _SHARP * typical else 1.0
        name = self._runner.subject.names[position]
        return Finding(_kink(name, self._values[position], slope_at(_STEPS[0])), is_kink=True)

    @functools.cached_property
    def _noise(self) -> tuple[list[float], dict[tuple[int, int], float]]:
        """Return how much of the outputs, and of each gradient, is float64's own rounding.

        Where the true value is zero, all of it is. It is found by rounding to float32 instead.
        """
        runner, ratio = self._runner, unit(torch.float64) / unit(torch.float32)
        outputs = [0.0] * len(runner.groups)
        gradients = dict.fromkeys(self._exact.gradients, 0.0)
        for stretch in (0.7853, 0.9122, 1.1731):
            try:
                run = runner.in_float64(self._values, Round(torch.float32, stretch, runner.phase))
                changes = self._changes(run)
            except (RuntimeError, ValueError, IndexError):
                continue
            for group, change in enumerate(changes):
                outputs[group] = max(outputs[group], ratio * rms(finite(change)))
            for key, exact in self._exact.gradients.items():
                noise = rms(norm(finite(run.gradients[key] - exact), 1))
                gradients[key] = max(gradients[key], ratio * noise)
        return outputs, gradients


def _wrong(subject: str, claimed: Tensor, true: Tensor, is_zero: bool) -> str:
    row = int((claimed - true).abs().argmax())
    figures = f"autograd gives {claimed[row]:.6g} and finite differences give {true[row]:.6g}"
    if is_zero:
        return (
            f"{subject} is missing: along a random direction, {figures}. Look for a detach, a "
            "None from backward, once_differentiable, or a backward that autograd cannot see into."
        )
    share = f"is {rms(claimed - true) / rms(true):.2%} off" if rms(true) else "should be zero"
    return f"{subject} {share}, even in float64: along a random direction, {figures}."


def _kink(name: str, value: Tensor, slope: _Slope) -> str:
    if slope.central.isfinite().all():
        figures = f"a slope of {rms(slope.central):.3g} changes by {2 * slope.bend:.3g} across it"
    else:
        figures = "it is not finite on one side"
    zeros = int((value == 0).sum())
    hint = f" {zeros} of its {value.numel()} elements are exactly 0." if zeros else ""
    return f"Along a random direction of {name}, {figures}.{hint}"


def _or_zero(value: float) -> float:
    return value if value < torch.inf else 0.0


def _or_inf(value: float) -> float:
    return value if value < torch.inf else torch.inf
