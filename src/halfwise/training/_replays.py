"""The steps that a CUDA graph replays. No Python runs then, so they keep a log on the device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwise._core import PrecisionError
from halfwise.training._verdict import Verdict

# The log has the latest steps, and enough of them to show a hopeless run of skips.
_ROWS = 64
# A row starts with a verdict's figures. Two running totals and the captured step's number follow.
_TAKEN, _APPLIED, _NUMBER = range(4, 7)


@dataclasses.dataclass
class _CapturedStep:
    verdict: Verdict  # Each replay writes to its tensors.
    trackers: list[Any]
    read_settings: Callable[[], dict[str, Any]]
    settings: dict[str, Any]
    was_outdated: bool = False

    def changes(self) -> list[str]:
        """Return the names of the settings that are no longer as they were captured."""
        then, now = self.settings, self.read_settings()
        return [name for name in then | now if not _is_same(then.get(name), now.get(name))]


class Replayed:
    """One replay of a step. Its verdict's tensors are those of the latest replay."""

    def __init__(self, step: _CapturedStep, row: list[float]) -> None:
        self.verdict, self.trackers, self._row = step.verdict, step.trackers, row
        self.callbacks: list[Callable[[], None]] = []

    def has_arrived(self) -> bool:
        return True

    def figures(self) -> list[float]:
        return self._row[:_TAKEN]


class Replays:
    """One optimizer's captured steps. Make it eagerly: a graph's own memory does not last."""

    def __init__(self, like: Tensor) -> None:
        with torch.inference_mode(False):
            self._log = like.new_zeros((_ROWS, _NUMBER + 1))
        self.steps: list[_CapturedStep] = []
        # The captured step that ran last, unless an eager step has come since.
        self.latest: _CapturedStep | None = None
        self._taken = self._applied = 0
        self._ran: set[int] = set()

    @property
    def device(self) -> torch.device:
        return self._log.device

    def capture(
        self, verdict: Verdict, trackers: list[Any], read_settings: Callable[[], dict[str, Any]]
    ) -> None:
        """Record the ops that add a row to the log."""
        log = self._log
        totals = log[-1, _TAKEN] + 1, log[-1, _APPLIED] + verdict.is_good
        number = log.new_full((), len(self.steps))
        row = torch.cat([verdict.figures(), torch.stack([*totals, number])])
        log.copy_(torch.cat([log[1:], row[None]]))
        self.steps.append(_CapturedStep(verdict, trackers, read_settings, read_settings()))

    def read(self) -> tuple[int, int, list[Replayed]]:
        """Wait for the device, and return what has been replayed since the last call.

        The two numbers are of the applied and the skipped steps that the log no longer has.
        """
        rows = [row for row in self._log.tolist() if row[_TAKEN] > self._taken]
        if not rows:
            return 0, 0, []
        lost = int(rows[0][_TAKEN]) - 1 - self._taken
        applied = int(rows[0][_APPLIED] - rows[0][0]) - self._applied
        self._taken, self._applied = int(rows[-1][_TAKEN]), int(rows[-1][_APPLIED])
        numbers = [int(row[_NUMBER]) for row in rows]
        self._ran.update(numbers)
        steps = [self.steps[number] for number in numbers]
        self.latest = steps[-1]
        return applied, lost - applied, [*map(Replayed, steps, rows)]

    def check_settings(self) -> None:
        """Raise if a step was replayed after its settings were seen to have changed."""
        ran, self._ran = self._ran, set()
        for step in map(self.steps.__getitem__, ran):
            was_outdated, changes = step.was_outdated, step.changes()
            step.was_outdated = bool(changes)
            if was_outdated and changes:
                raise _outdated("A CUDA graph has replayed a step without the change to", changes)

    def check_schedule(self) -> None:
        """Raise if a scheduler has just changed what the graph in use cannot see."""
        if self.latest is not None and (changes := self.latest.changes()):
            raise _outdated("The next replay of this CUDA graph would miss the change to", changes)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    return bool(first == second)


def _outdated(start: str, changes: list[str]) -> PrecisionError:
    return PrecisionError(
        f"{start} {', '.join(changes[:3])}: a graph keeps the values that it was captured with. "
        "Only the learning rate can vary, as a tensor on the GPU that is written in place with "
        "fill_, as PyTorch's schedulers do. Give a cyclic one cycle_momentum=False. After any "
        "other change, capture the step again."
    )
