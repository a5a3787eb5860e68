"""Runs take steps in turn, so that a busy machine slows them alike."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from halfwise.cli._corpus import CONTEXT
from halfwise.cli._memory import peak_bytes
from halfwise.cli._training import Recipe, Run

# Memory is measured over these steps, and speed after them. Two are needed, since the first
# starts without optimizer state.
UNTIMED_STEPS = 2


@dataclasses.dataclass(frozen=True)
class Result:
    """How one run did.

    `common_loss` is the held-out loss at the last step that every run reached.
    """

    name: str
    steps: int
    skipped_steps: int
    loss: float
    common_loss: float
    tokens_per_second: float
    peak_bytes: int


def race(
    starters: Mapping[str, Callable[[], Run]],
    recipe: Recipe,
    seconds: float | None,
    on_step: Callable[[str, int, float], None],
) -> list[Result]:
    """Train each run to the end, or until it has used `seconds`.

    `on_step` gets a run's name, its steps so far, and the share of its work that is done.
    """
    lanes = []
    for name, start in starters.items():
        lanes.append(lane := _MeasuredRun(name, start, recipe, seconds))
        on_step(name, lane.run.steps, lane.share_done())
    common_losses: list[float] = []
    running = lanes
    while running:
        for lane in running:
            lane.step()
            on_step(lane.name, lane.run.steps, lane.share_done())
        running = [lane for lane in running if lane.share_done() < 1]
        if len(running) < len(lanes) and not common_losses:
            common_losses = [lane.run.held_out_loss() for lane in lanes]
    fewest = min(lane.run.steps for lane in lanes)
    return [
        Result(
            lane.name,
            lane.run.steps,
            lane.run.skipped_steps(),
            common if lane.run.steps == fewest else lane.run.held_out_loss(),
            common,
            recipe.batch_size * CONTEXT / statistics.median(lane.step_seconds),
            lane.peak_bytes,
        )
        for lane, common in zip(lanes, common_losses, strict=True)
    ]


class _MeasuredRun:
    """A run and its measurements."""

    def __init__(
        self, name: str, start: Callable[[], Run], recipe: Recipe, seconds: float | None
    ) -> None:
        self.name, self._recipe, self._limit = name, recipe, seconds
        self.step_seconds: list[float] = []
        self._used = 0.0
        if recipe.device.type == "cuda":
            # cuBLAS keeps its workspaces, which would count against whichever run came first.
            start().step()
        self.peak_bytes = peak_bytes(lambda: self._start(start), recipe.device)

    def step(self) -> None:
        self.step_seconds.append(self._timed_step())

    def share_done(self) -> float:
        of_time = self._used / self._limit if self._limit else 0.0
        return max(self.run.steps / self._recipe.steps, of_time)

    def _start(self, start: Callable[[], Run]) -> None:
        self.run = start()
        for _ in range(UNTIMED_STEPS):
            self._timed_step()

    def _timed_step(self) -> float:
        started = time.perf_counter()
        self.run.step()
        if self._recipe.device.type == "cuda":
            torch.cuda.synchronize(self._recipe.device)
        seconds = time.perf_counter() - started
        self._used += seconds
        return seconds
