"""Choosing the setting to recommend, and putting the result into words."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from halfwise._core import device_name, has_arithmetic, printable, type_name
from halfwise.diagnosis._compare._comparison import Comparison, Row
from halfwise.diagnosis._wording import counted
from halfwise.ops import HALVES
from halfwise.policy import EIGHT_BITS

# Relative L2 errors above these are more than rounding gives a healthy model in bfloat16.
_MOST_ERROR, _MOST_GRADIENT_ERROR = 0.05, 0.25
# Times and errors that are within these factors of each other count as equal.
_SAME_TIME, _SAME_ERROR = 1.05, 1.1
# Stochastic weights must earn their place, since the error of their updates is not measured.
_HANDICAP = 1.15
_UNSTEADY = 1.25
_MEASURES = {"l2": "relative L2", "kl": "KL divergences", "cosine": "cosine distances"}


class Score(NamedTuple):
    """A row, with the relative L2 error by which it is judged whatever the metric."""

    row: Row
    dtype: torch.dtype
    l2_error: float
    turns: list[float]  # the time of a step in each

    @property
    def is_close(self) -> bool:
        gradient_error = self.row.gradient_error or 0
        return self.l2_error <= _MOST_ERROR and gradient_error <= _MOST_GRADIENT_ERROR

    @property
    def rounds_updates(self) -> bool:
        policy, trains = self.row.policy, self.row.gradient_error is not None
        return trains and policy is not None and policy.weights == "stochastic"

    @property
    def products(self) -> str:
        return self.row.policy.products if self.row.policy else "half"

    @property
    def cost(self) -> float:
        return self.row.seconds * (_HANDICAP if self.rounds_updates else 1)


class Conditions(NamedTuple):
    """What was measured, and where. A metric that is a function has no name."""

    device: torch.device
    examples: int
    trains: bool
    is_sparse: bool
    is_frozen: bool
    metric: str | None


def advise(scores: list[Score], conditions: Conditions) -> Comparison:
    """Return the comparison of these scores, of which the first is float32's."""
    best = _best(scores)
    notes = [
        " ".join(_recommendation(best, scores)),
        " ".join(_verdict(scores, conditions)),
        *_cautions(scores, conditions),
    ]
    rows = [score.row for score in scores]
    return Comparison(rows, best.row, [*filter(None, notes)], _caption(conditions))


def _best(scores: list[Score]) -> Score:
    """Return the fastest that is close to float32. Among equals, return the most accurate."""
    usable = [s for s in scores if not s.row.failure and (s.is_close or s is scores[0])]
    fastest = min((score.cost for score in usable), default=0)
    quick = [score for score in usable if score.cost <= _SAME_TIME * fastest]
    if not quick or quick[0] is scores[0]:
        return scores[0]
    least = min(abs(score.row.error) for score in quick)
    equals = [score for score in quick if abs(score.row.error) <= _SAME_ERROR * least]
    # With the same time and error, a policy still skips bad steps, which autocast does not.
    return min(equals, key=lambda score: score.row.policy is None)


def _caption(conditions: Conditions) -> str:
    step = "A forward pass without gradients"
    if conditions.trains:
        step = f"A training step (forward, backward, {'SGD' if conditions.is_sparse else 'AdamW'})"
    place = device_name(conditions.device)
    if conditions.device.type == "cpu":
        place += f", {counted(torch.get_num_threads(), 'thread')}"
    measure = _MEASURES.get(conditions.metric or "", "by your metric")
    if conditions.trains and conditions.metric != "l2":
        measure += " for the outputs, and relative L2 for the gradient"
    worst = f", on the worst of {conditions.examples} examples" * (conditions.examples > 1)
    return f"{step} on {place}. Errors against float32 are {measure}{worst}."


def _recommendation(best: Score, scores: list[Score]) -> Iterator[str]:
    row, float32 = best.row, scores[0].row
    if row is float32:
        rivals = [score.row for score in scores[1:] if score.is_close and not score.row.failure]
        yield "Recommended: float32."
        if rivals:
            which = "Half precision" if len(rivals) == len(scores) - 1 else "What stays close to it"
            yield f"{which} gains little or no speed here."
        smallest = min(rivals, key=lambda rival: rival.peak_bytes or 0, default=float32)
        if (share := _share_of_memory(smallest, float32)) < 0.9:
            yield f'If memory is short, "{smallest.name}" needs {share:.0%} as much.'
        return
    yield f"Recommended: {row.name}."
    if not float32.failure:
        yield f"It runs at {float32.seconds / row.seconds:.2f}x float32's speed,"
        yield f"in {_share_of_memory(row, float32):.0%} of its memory."
    if best.rounds_updates:
        yield "Its updates round at random, which one step's error does not show."


def _share_of_memory(row: Row, float32: Row) -> float:
    return row.peak_bytes / float32.peak_bytes if row.peak_bytes and float32.peak_bytes else 1.0


def _verdict(scores: list[Score], conditions: Conditions) -> Iterator[str]:
    """Say whether the gap from float32 is normal."""
    measured = [s for s in scores[1:] if not s.row.failure]
    limits = f"{_MOST_ERROR:.0%} in the outputs"
    if not scores[0].is_close:
        yield "Two float32 runs differ too, so switch off the model's own randomness to see errors."
        return
    broken = [s for s in measured if math.isinf(s.l2_error + (s.row.gradient_error or 0))]
    far = [s for s in measured if not s.is_close and s not in broken]
    if broken:
        yield f"{_listed(broken, scores)} gave inf or NaN."
    if far:
        limits += f" or {_MOST_GRADIENT_ERROR:.0%} in the gradient" * conditions.trains
        yield f"{_listed(far, scores)} erred by over {limits}. That is not normal."
    if broken or far:
        yield "hw.audit finds the op to blame, and hw.tune a policy that avoids it."
    elif measured:
        limits += f" and {_MOST_GRADIENT_ERROR:.0%} in the gradient" * conditions.trains
        unit = "" if conditions.metric == "l2" else ", in relative L2"
        yield f"These errors are normal for half precision: under {limits}{unit}."


def _listed(some: list[Score], scores: list[Score]) -> str:
    if len(some) > 1 and some == scores[1:]:
        return "Every half setting"
    *first, last = (f'"{score.row.name}"' for score in some)
    return f"{', '.join(first)} and {last}" if first else last


def _cautions(scores: list[Score], conditions: Conditions) -> Iterator[str]:
    failures: dict[str, list[Score]] = {}
    for score in scores:
        if score.row.failure:
            failures.setdefault(score.row.failure, []).append(score)
    for failure, group in failures.items():
        yield f"{_listed(group, scores)} {printable(failure).rstrip('.')}."
    # A slow turn or two do not move a median, so it is held against the quickest.
    timed = (score for score in scores if not score.row.failure)
    if (spread := max((s.row.seconds / min(s.turns) for s in timed), default=1)) > _UNSTEADY:
        yield f"Times varied by {spread - 1:.0%} between rounds. Is the machine busy?"
    types = dict.fromkeys(score.dtype for score in scores if score.dtype in HALVES)
    kind = "CPU" if conditions.device.type == "cpu" else "GPU"
    missing = [type_name(t) for t in types if not has_arithmetic(conditions.device, t)]
    names = dict.fromkeys(score.products for score in scores if score.products != "half")
    has_eight = [has_arithmetic(conditions.device, EIGHT_BITS[name]) for name in names]
    missing += [name for name, has in zip(names, has_eight, strict=True) if not has]
    if missing:
        hope = (
            "only 8-bit products can be much faster"
            if any(has_eight)
            else "expect to save memory, but little or no time"
        )
        yield f"This {kind} has no {' or '.join(missing)} arithmetic: {hope}."
    yield from _price_of_eight_bits(scores)
    if not conditions.trains and not conditions.is_frozen:
        yield "To compare training steps and gradients, pass loss=."


def _price_of_eight_bits(scores: list[Score]) -> Iterator[str]:
    """Set each 8-bit policy beside the one that differs only in having half products."""
    rows = {s.row.policy: s.row for s in scores if s.row.policy and not s.row.failure}
    for policy, row in rows.items():
        half = rows.get(policy.replace(products="half"), row)
        if half is not row and half.error > 0 and math.isfinite(half.error + row.error):
            price = f"{row.error / half.error:.1f}x its error"
            if row.gradient_error and half.gradient_error:
                price += f" and {row.gradient_error / half.gradient_error:.1f}x its gradient's"
            yield (
                f'Against "{half.name}", {policy.products} products give '
                f"{half.seconds / row.seconds:.2f}x its speed, for {price}."
            )
