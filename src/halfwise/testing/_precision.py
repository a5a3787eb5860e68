"""The second half of a check: is the run as written within rounding of the float64 run?

Whole tensors are compared, so no direction can miss an error. A few roundings are always allowed.
More is allowed only where simulated rounding moves the float64 result as far.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise._core import type_name
from halfwise.ops import HALVES
from halfwise.testing._findings import Finding, describe
from halfwise.testing._rounding import Follow, Record, Round, rounded
from halfwise.testing._runs import Result, Runner, as_float64
from halfwise.testing._subject import BackwardError
from halfwise.testing._tensors import finite, is_dense_float, norm, peak, rms, unit

# Roundings of relative error that are always allowed: 1.6% in bfloat16 and 0.4% in float16. The
# wide types sum in their own precision, so their error grows with the length of a sum.
_ROUNDINGS = {torch.bfloat16: 4, torch.float16: 8, torch.float32: 2**11, torch.float64: 2**23}
# How many times the simulated error is allowed: over a whole tensor, in any one element, and
# where the result should be zero.
_MARGIN, _ELEMENT_MARGIN, _ZERO_MARGIN = 4, 10, 16
# Loss scales, which keep gradients inside float16's range.
_SCALES = [2.0**power for power in (14, 7, 0, -7, -14)]

Key = tuple[int, int]


class Comparison:
    """Compares the run at `values`, as written, with the float64 run."""

    def __init__(
        self,
        runner: Runner,
        values: Sequence[Tensor],
        exact: Result | None = None,
        roundings: float | None = None,
        device: torch.device | None = None,
    ) -> None:
        self._runner, self._values, self._device = runner, values, device
        # The float64 runs stay where the function's own tensors are.
        self._wide = as_float64(
            [v.to(own.device) for v, own in zip(values, runner.subject.values, strict=True)]
        )
        self._record = Record(runner.phase)
        self._actual = functools.cache(self._as_written)
        outputs = self._actual(1.0).outputs
        self._as_written(1.0, self._record)
        self._exact = exact or runner.in_float64(self._wide)
        given = [t.dtype for t in (*values, *outputs.values()) if is_dense_float(t)]
        self._dtypes = {*self._record.dtypes, *given} or {torch.float64}
        self.dtype = max(self._dtypes, key=unit)
        self._share = (roundings or _ROUNDINGS[self.dtype]) * unit(self.dtype)
        self._simulated = functools.cache(self._simulate)

    def _as_written(self, scale: float, *steps: Record) -> Result:
        with self._device or contextlib.nullcontext():
            return self._runner.as_written(self._values, *steps, scale=scale)

    def outputs(self) -> list[Finding]:
        """Judge the outputs."""
        texts = {name: self._judge_output(name) for name in self._exact.outputs}
        return [Finding(f"The {name} {text}") for name, text in texts.items() if text]

    def _judge_output(self, name: str) -> str | None:
        actual, exact = self._actual(1.0).outputs[name], self._exact.outputs[name]
        row = exact.reshape(1, -1)

        def changes(runs: list[Result]) -> list[Tensor]:
            found = [run.outputs[name] for run in runs]
            return [finite(t.reshape(1, -1) - row) for t in found if t.shape == exact.shape]

        def errors() -> list[Tensor]:
            simulated = changes(self._rounded_outputs)
            if peak(exact) <= 1e-12 * max(map(peak, filter(is_dense_float, self._wide)), default=0):
                return simulated  # It cancels exactly, whatever the inputs are.
            # A formula that loses far more than rounding its inputs would is the thing to find.
            lost = sum(map(rms, simulated))
            share = min(1.0, _MARGIN * sum(map(rms, changes(self._jittered))) / (lost or 1.0))
            return [sample * share for sample in simulated]

        return self._judge(actual.reshape(1, -1).to(row), [lambda: row], errors)

    def gradients(self) -> list[Finding]:
        """Judge the gradients, and report each tensor's first failure."""
        findings: dict[int, Finding] = {}
        for key in self._exact.gradients:
            if key[1] not in findings and (text := self._judge_gradient(key)):
                findings[key[1]] = Finding(f"{describe(self._runner, *key)} {text}")
        return list(findings.values())

    def _judge_gradient(self, key: Key) -> str | None:
        exact = self._exact.gradients[key]
        scale = self._scale(key)
        actual = self._actual(scale).gradients[key]
        # A gradient that cancels exactly has no size of its own to be judged by.
        largest = self._largest_gradient
        size = largest if rms(finite(exact)) <= 1e-12 * largest else 0.0

        def followed() -> Tensor:
            return self._followed.gradients[key]

        def errors() -> list[Tensor]:
            samples = [run.gradients[key] - followed() for run in self._simulated(scale)]
            wide = [run.gradients[key] for run in self._in_float32]
            gaps = [a - b for a, b in itertools.pairwise(wide)] or [torch.zeros_like(exact)]
            return [sample + gap for sample, gap in zip(samples, itertools.cycle(gaps))]

        return self._judge(actual, [lambda: exact, followed], errors, scale, size)

    def _judge(
        self,
        actual: Tensor,
        references: Sequence[Callable[[], Tensor]],
        errors: Callable[[], list[Tensor]],
        scale: float = 1.0,
        size: float = 0.0,
    ) -> str | None:
        """Say how `actual` is wrong. Rounding is simulated only if the plain bound fails."""
        exact = references[0]()
        if not exact.numel():
            return None
        is_lost = (exact.isfinite() & ~actual.isfinite()) | (exact.isinf() & (actual != exact))
        if is_lost.any():
            return (
                f"is NaN or inf in {int(is_lost.any(0).sum())} of {exact.shape[1]} elements, where "
                f"float64 gives at most {peak(exact):.4g}."
            )
        smallest = max(torch.finfo(d).tiny * torch.finfo(d).eps for d in self._dtypes) / scale
        slack = smallest + self._share * size
        verdict: tuple[float, str] = torch.inf, ""
        for simulated in (list, functools.cache(errors)):
            for reference in references:
                excess, text = self._excess(actual, reference(), simulated(), slack)
                if excess <= 1:
                    return None
                verdict = min(verdict, (excess, text)) if verdict[1] else (excess, text)
        return verdict[1]

    def _excess(
        self, actual: Tensor, reference: Tensor, errors: list[Tensor], slack: float
    ) -> tuple[float, str]:
        """Return the error over what is allowed, and the figures. Each row is one direction."""
        error, reference = finite(actual - reference), finite(reference)
        errors = [finite(sample) for sample in errors]
        rows, count = reference.shape
        length = float(norm(reference))

        def whole(sample: Tensor) -> float:
            return float(norm(sample))

        def along(sample: Tensor) -> float:
            # Rounding errors point every way, so a wrong factor stands out in this direction.
            return abs(float((sample * reference).sum())) / length

        floor = self._share * length + slack * (rows * count) ** 0.5
        noise = rms(torch.tensor([whole(sample) for sample in errors], dtype=torch.float64))
        if length <= 1e-9 * max(noise, floor):
            # Terms that cancel exactly leave nothing, or now and then a whole rounding.
            excess = whole(error) / (floor + _ZERO_MARGIN * noise or 1e-300)
            return excess, f"reaches {peak(actual):.4g}, and should be zero."
        for measure, wording in ((whole, "off"), (along, "too large or too small")):
            noise = (sum(measure(sample) ** 2 for sample in errors) / max(len(errors), 1)) ** 0.5
            allowed, found = (floor**2 + (_MARGIN * noise) ** 2) ** 0.5, measure(error)
            if found > allowed:
                one = length * unit(self.dtype)
                return found / allowed, (
                    f"is {found / length:.2%} {wording}: {found / one:.1f} roundings of "
                    f"{type_name(self.dtype)}, where {allowed / one:.1f} are allowed."
                )

        # A few wrong elements, such as a vector loop's tail, vanish in the norm of a large tensor.
        limit = 2 * self._share * norm(reference, 0).clamp(min=length / count**0.5)
        limit += 2 * slack * rows**0.5
        if errors:
            spread = (sum(norm(sample, 0) ** 2 for sample in errors) / len(errors)) ** 0.5
            limit = limit.hypot(_ELEMENT_MARGIN * spread.clamp(min=rms(spread)))
        ratios = norm(error, 0) / limit
        index = int(ratios.argmax())
        row = int(error[:, index].abs().argmax())
        return float(ratios[index]), (
            f"is wrong in {int((ratios > 1).sum())} of {count} elements: at flat index {index} "
            f"it is {actual[row, index]:.6g}, and {reference[row, index]:.6g} in float64."
        )

    @functools.cached_property
    def _largest_gradient(self) -> float:
        return max(rms(finite(gradient)) for gradient in self._exact.gradients.values())

    def _scale(self, key: Key) -> float:
        """Return the loss scale nearest 1 at which this gradient fits, as training would."""
        if torch.float16 not in self._dtypes:
            return 1.0
        exact = self._exact.gradients[key]
        wanted = scale_for(exact)
        # A scale that suits this gradient may overflow a larger one on the way to it.
        for scale in _SCALES[_SCALES.index(wanted) :]:
            fits = (self._actual(scale).gradients[key].isfinite() | ~exact.isfinite()).all()
            if fits or scale <= self._lowest_scale:
                break
        return scale

    @functools.cached_property
    def _lowest_scale(self) -> float:
        return min(1.0, *map(scale_for, self._exact.gradients.values()))

    @functools.cached_property
    def _followed(self) -> Result:
        follow = Follow(self._record, self.dtype, self._runner.phase)
        return self._runner.in_float64(self._wide, follow)

    def _samples(self, run: Callable[[float], Result]) -> list[Result]:
        """Call `run` with several stretches of the rounding grid. Small results need more."""
        size = sum(value.numel() for value in self._values)
        count = 16 if size < 2**12 else 8 if size < 2**19 else 4
        results = []
        for index, offset in enumerate(self._runner.directions.uniform(count).tolist()):
            try:
                results.append(run(2 ** ((index + offset) / count - 0.5)))
            except (RuntimeError, ValueError, IndexError, BackwardError):
                continue  # Rounding took it out of its domain.
        return results

    def _simulate(self, scale: float) -> list[Result]:
        runner, dtype = self._runner, self.dtype

        def run(stretch: float) -> Result:
            follow = Follow(self._record, dtype, runner.phase)
            rounding = Round(dtype, stretch, runner.phase, self._wide_calls)
            return runner.in_float64(self._wide, follow, rounding, scale=scale)

        return self._samples(run)

    @functools.cached_property
    def _wide_calls(self) -> dict[tuple[Any, ...], list[bool]]:
        record = Record(self._runner.phase, keeps_values=False)
        self._runner.in_float64(self._wide, record)
        return self._record.wide_calls(record)

    @functools.cached_property
    def _in_float32(self) -> list[Result]:
        """Run in float32 at several loss scales. The results differ only by its rounding.

        That shows cancellation inside one fused op, which simulated rounding cannot see.
        """
        runner, record = self._runner, Record(self._runner.phase, keeps_values=False)
        values = [v.float() if v.dtype in HALVES else v for v in self._values]
        try:
            with self._device or contextlib.nullcontext():
                runs = [runner.as_written(values, record, scale=s) for s in (1, 0.7, 1.3, 0.9, 1.1)]
        except Exception:  # It has no float32 path.
            return []
        return runs if record.dtypes.isdisjoint(HALVES) else []

    @functools.cached_property
    def _jittered(self) -> list[Result]:
        def run(stretch: float) -> Result:
            values = [
                rounded(v, self.dtype, stretch) if is_dense_float(v) else v for v in self._wide
            ]
            return self._runner.in_float64(values, scale=None)

        return self._samples(run)

    @functools.cached_property
    def _rounded_outputs(self) -> list[Result]:
        runner = self._runner
        return self._samples(
            lambda stretch: runner.in_float64(
                self._wide, Round(self.dtype, stretch, runner.phase), scale=None
            )
        )


def scale_for(tensor: Tensor) -> float:
    """Return the loss scale nearest 1 that puts a tensor well inside float16's range."""
    largest, typical = peak(tensor), rms(finite(tensor))
    fitting = [scale for scale in _SCALES if largest * scale <= 2**13] or _SCALES[-1:]
    if fitting[0] <= 1 or not typical:
        return min(fitting[0], 1.0)
    return min((s for s in fitting if s >= 1 and typical * s >= 2**-6), default=fitting[0])
