"""Measuring every setting: first its error, then its memory, then its time in turns."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from halfwise._compat import torch_precision
from halfwise._core import (
    Metric,
    arrays,
    first_line,
    has_arithmetic,
    least_passing,
    peak_bytes,
    tensors_within,
)
from halfwise.diagnosis._compare._advice import Conditions, Score, advise
from halfwise.diagnosis._compare._allowance import Allowance, TooSlow
from halfwise.diagnosis._compare._comparison import Comparison, Row
from halfwise.diagnosis._compare._errors import Errors, Reference
from halfwise.diagnosis._compare._settings import FLOAT32, Setting
from halfwise.diagnosis._compare._steps import Outcome, Step, Workload, are_finite
from halfwise.diagnosis._trial import check_reference
from halfwise.training import LossScale

# There are more than the fewest rounds only if they fit in this many seconds.
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 7, 10.0
# A turn has one step, or several if they are this quick together.
_MOST_STEPS, _TURN_SECONDS = 8, 0.2
# A step of over a second that is this many times float32's is timed only once.
_HOPELESS = 5
# Where a CPU emulates the type, autocast's products can be hundreds of times slower. For its errors
# it gets this many seconds, plus `_HOPELESS` times what float32 took.
_PATIENCE = 15.0


@dataclasses.dataclass(eq=False)
class _Contender:
    setting: Setting
    allowance: Allowance | None
    scale: float = LossScale().initial
    errors: list[Errors] = dataclasses.field(default_factory=list)  # for each example
    peak_bytes: int | None = None
    seconds: list[float] = dataclasses.field(default_factory=list)
    failure: str | None = None


class Contest:
    """Runs the settings against each other. The first is float32."""

    def __init__(
        self,
        work: Workload,
        settings: list[Setting],
        metric: Metric,
        show: Callable[[str, float], None],
    ) -> None:
        self._work, self._metric, self._show = work, metric, show
        self._contenders = [_Contender(s, _allowance(s, work.device)) for s in settings]
        sizes = [sum(t.numel() for t in tensors_within(example)) for example in work.examples]
        self._largest = sizes.index(max(sizes))
        # Progress is counted in steps of the model.
        self._done = 0.0
        self._planned = len(settings) * (len(sizes) + 2 + 2 * _FEWEST_ROUNDS)

    def run(self, metric_name: str | None, is_default: bool) -> Comparison:
        work = self._work
        for number in range(len(work.examples)):
            self._measure_errors(number)
        if is_default:
            self._drop_needless()
        for contender in self._each("measuring memory", 2):
            with _noting_failure(contender):
                turn = functools.partial(self._turn, contender, 1)
                contender.peak_bytes = peak_bytes(turn, work.device)
        self._time()
        scores = [self._score(contender) for contender in self._contenders]
        conditions = Conditions(
            work.device,
            len(work.examples),
            work.trains,
            work.is_sparse,
            work.is_frozen,
            metric_name,
        )
        return advise(scores, conditions)

    def _each(self, task: str, steps: float, first: int = 0) -> Iterator[_Contender]:
        """Yield the contenders that have not failed, from the `first` on, and show the progress."""
        first %= len(self._contenders)
        for contender in self._contenders[first:] + self._contenders[:first]:
            self._show(f"{task}: {contender.setting.name}", self._done / self._planned)
            self._done += steps
            if contender.failure is None:
                yield contender

    def _measure_errors(self, number: int) -> None:
        """Only one example's reference is held at a time, since it is as large as the model."""
        started = time.perf_counter()
        wanted = self._reference(number)
        seconds, reference = time.perf_counter() - started, Reference(wanted, self._metric)
        for contender in self._each("measuring error", 1):
            got = None
            if contender.allowance:
                contender.allowance.seconds += _HOPELESS * seconds
            with _noting_failure(contender), contender.allowance or contextlib.nullcontext():
                got = self._outcome(contender, number)
            contender.errors.append(Errors() if got is None else reference.errors_of(got))

    def _drop_needless(self) -> None:
        """Most output layers are wide already, and a small batch takes no 8-bit product."""
        ours = [(c, c.setting.policy) for c in self._contenders if c.setting.policy]
        plain, sums = ours[0][1], [errors.checksum for errors in ours[0][0].errors]
        for contender, policy in ours[1:]:
            is_variant = policy == ours[1][1] or policy.replace(products="half") == plain
            if is_variant and [errors.checksum for errors in contender.errors] == sums:
                self._contenders.remove(contender)
                self._planned -= 2 + 2 * _FEWEST_ROUNDS

    def _reference(self, number: int) -> Outcome:
        try:
            with torch_precision.true_float32():
                wanted = self._work.outcome(FLOAT32, number)
        except Exception as error:
            error.add_note(f"halfwise.compare was running example {number} in float32.")
            raise
        check_reference(
            number, arrays(wanted.result), wanted.gradients, are_finite(wanted.gradients)
        )
        return wanted

    def _outcome(self, contender: _Contender, number: int) -> Outcome:
        """In float16, find the first loss scale that does not overflow, where training settles."""
        run = functools.partial(self._work.outcome, contender.setting, number)
        best, first = run(contender.scale), contender.scale
        if best.has_overflowed:

            def fits(halvings: int) -> bool:
                nonlocal best
                if (found := run(first / 2**halvings)).has_overflowed:
                    return False
                best, contender.scale = found, first / 2**halvings
                return True

            least_passing(0, round(math.log2(first / LossScale().floor)) + 1, fits)
        return best

    def _time(self) -> None:
        """Take turns, with another first each round, so that a busy machine slows all alike."""
        steps = {c: c.seconds[0] for c in self._contenders if c.seconds}
        limit = max(1.0, _HOPELESS * steps.get(self._contenders[0], math.inf))
        hopeful = {contender: step for contender, step in steps.items() if step <= limit}
        a_round = sum(
            2 * step + min(_MOST_STEPS * step, _TURN_SECONDS) for step in hopeful.values()
        )
        rounds = min(max(int(_SECONDS / (a_round or 1)), _FEWEST_ROUNDS), _MOST_ROUNDS)
        for contender in hopeful:
            contender.seconds.clear()  # The profiler was running.
        for number in range(rounds):
            for contender in self._each("timing", 2 * _FEWEST_ROUNDS / rounds, number):
                if contender in hopeful:
                    with _noting_failure(contender):
                        self._turn(contender, _MOST_STEPS)

    def _turn(self, contender: _Contender, most_steps: int) -> None:
        """Set up afresh, so that only one setting's weights and optimizer are held at a time."""
        with self._work.set_up(contender.setting, contender.scale) as step:
            self._timed(step)  # The first step makes the optimizer's state.
            seconds: list[float] = []
            while len(seconds) < most_steps and sum(seconds) < _TURN_SECONDS:
                seconds.append(self._timed(step))
        contender.seconds.append(statistics.median(seconds))

    def _timed(self, step: Step) -> float:
        example = step.example(self._largest)
        self._work.wait()
        started = time.perf_counter()
        step.take(example, self._largest)
        self._work.wait()
        return time.perf_counter() - started

    def _score(self, contender: _Contender) -> Score:
        worst = Errors(*map(max, zip(*contender.errors, strict=True)))
        row = Row(
            contender.setting.name,
            contender.setting.policy,
            worst.by_metric,
            worst.gradient if self._work.trains else None,
            math.inf if contender.failure else statistics.median(contender.seconds),
            contender.peak_bytes,
            contender.failure,
        )
        return Score(row, contender.setting.dtype, worst.l2, contender.seconds)


@contextlib.contextmanager
def _noting_failure(contender: _Contender) -> Iterator[None]:
    try:
        yield
    except TooSlow as error:
        contender.failure = str(error)
    except Exception as error:  # A NaN can trip any check in a model that ran in float32.
        contender.failure = f"raised {type(error).__name__}: {first_line(error)}"


def _allowance(setting: Setting, device: torch.device) -> Allowance | None:
    is_autocast = setting is not FLOAT32 and not setting.policy
    is_emulated = is_autocast and device.type == "cpu" and not has_arithmetic(device, setting.dtype)
    return Allowance(_PATIENCE) if is_emulated else None
