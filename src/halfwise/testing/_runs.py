"""Running a subject forward and backward, as written or in float64."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfwise._core import seeded
from halfwise.testing._intercept import (
    Intercept,
    Step,
    Survey,
    float64_calls,
    plain_kernels,
    same_draws,
    widen,
)
from halfwise.testing._rounding import Phase
from halfwise.testing._subject import Subject, gradients
from halfwise.testing._tensors import Directions, copy_like, leaves_of

# Outputs are differentiated apart, so that a large one cannot hide a small one's error.
_MOST_GROUPS = 6
# The gradients that one run may keep, in elements. A large tensor needs few directions.
_BUDGET = 2**22


class Group(NamedTuple):
    """Outputs that are differentiated together, and the gradients fed to each, stacked."""

    name: str
    incoming: dict[str, Tensor]


class Result(NamedTuple):
    outputs: dict[str, Tensor]
    differentiable: list[str]
    # By (group, position of the value): float64, one row for each incoming gradient.
    gradients: dict[tuple[int, int], Tensor]


class Runner:
    """Runs one subject. `groups` says what its backward passes are fed."""

    def __init__(self, subject: Subject, seed: int, create_graph: bool = False) -> None:
        self.subject, self.seed = subject, seed
        self.directions = Directions(seed)
        self.groups: list[Group] = []
        self.phase = Phase()
        self.is_random = False
        # The positions of the values that autograd does not connect to any output.
        self.unreached: set[int] = set()
        self._create_graph = create_graph

    def survey(self) -> Result:
        """Make the first run, which learns what every later one must repeat or undo."""
        survey = Survey(self.subject.surroundings)
        try:
            return self._run(as_float64(self.subject.values), True, [], None, survey)
        finally:
            self.is_random = survey.is_random

    def choose_groups(self, outputs: dict[str, Tensor], positive: bool = False) -> None:
        """Draw gradients for float64 `outputs`. Positive ones add up, and show a stalled sum."""
        names = [name for name, output in outputs.items() if output.numel()]
        size = sum(self.subject.values[i].numel() for i in self.subject.checked)
        size += sum(output.numel() for output in outputs.values())
        rows = 8 if size < 2**12 else 4 if size < 2**17 else 2
        count = min(len(names), _MOST_GROUPS, max(2, _BUDGET // (rows * size + 1)))
        incoming = {name: self.directions.incoming(outputs[name], rows) for name in names}
        self.groups = [
            Group(" and ".join(part), {name: incoming[name] for name in part})
            for part in (names[start::count] for start in range(count))
        ]
        if positive and names:
            one_sign = {name: values[:2].abs() for name, values in incoming.items()}
            self.groups.append(Group("positive incoming gradients", one_sign))

    def as_written(
        self, values: Sequence[Tensor], *steps: Step, scale: float | None = 1.0
    ) -> Result:
        """Run with the incoming gradients times `scale`; for `None`, run forward only."""
        return self._run(values, False, list(steps), scale)

    def in_float64(
        self, values: Sequence[Tensor], *steps: Step, scale: float | None = 1.0
    ) -> Result:
        """The same, with every op in float64, whatever the code casts to."""
        return self._run(as_float64(values), True, list(steps), scale)

    def _run(
        self,
        values: Sequence[Tensor],
        is_wide: bool,
        steps: list[Step],
        scale: float | None,
        survey: Survey | None = None,
    ) -> Result:
        subject = self.subject
        leaves = [self._leaf(position, value) for position, value in enumerate(values)]
        steps = [
            *([survey] if survey else []),
            *([widen] if is_wide else []),
            *steps,
            *([same_draws] if self.is_random or survey else []),
        ]
        mode = Intercept(steps) if steps else contextlib.nullcontext()
        self.phase.backward_passes = 0
        with contextlib.ExitStack() as stack:
            # The offset keeps the draws unlike inputs that the user made from the same seed.
            stack.enter_context(seeded((self.seed + 0x7F4A7C15) % 2**32))
            stack.enter_context(subject.surroundings)
            stack.callback(subject.unbind)
            if is_wide or self.is_random:
                stack.enter_context(plain_kernels())
            call, copies = subject.bind(leaves)
            if survey:
                survey.own([leaves, copies])
            calls = float64_calls(subject.surroundings if survey else None)
            with mode, calls if is_wide else contextlib.nullcontext():
                outputs = call()
            differentiable = [name for name, output in outputs.items() if output.requires_grad]
            kept = {name: output.detach().clone() for name, output in outputs.items()}
            if survey:
                reached = set(map(id, leaves_of(outputs.values())))
                self.unreached = {i for i, leaf in enumerate(leaves) if id(leaf) not in reached}
            found = self._backward(outputs, leaves, mode, scale) if scale else {}
        return Result(kept, differentiable, found)

    def _backward(
        self,
        outputs: dict[str, Tensor],
        leaves: list[Tensor],
        mode: AbstractContextManager[Any],
        scale: float,
    ) -> dict[tuple[int, int], Tensor]:
        subject = self.subject
        checked = [leaves[position] for position in subject.checked]
        found: dict[tuple[int, int], list[Tensor]] = {}
        for index, group in enumerate(self.groups):
            used = [outputs[name] for name in group.incoming]
            for row in zip(*group.incoming.values(), strict=True):
                incoming = [(v * scale).to(like) for v, like in zip(row, used, strict=True)]
                self.phase.backward_passes += 1
                with mode:
                    grads = gradients(used, checked, incoming, self._create_graph)
                for position, grad in zip(subject.checked, grads, strict=True):
                    flat = grad.detach().flatten().to(subject.values[position].device)
                    found.setdefault((index, position), []).append(flat.double() / scale)
        return {key: torch.stack(rows) for key, rows in found.items()}

    def _leaf(self, position: int, value: Tensor) -> Tensor:
        original = self.subject.values[position]
        leaf, is_checked = copy_like(value.detach(), original), position in self.subject.checked
        if isinstance(original, nn.Parameter):
            return nn.Parameter(leaf, is_checked)
        return leaf.requires_grad_(is_checked)


def as_float64(values: Sequence[Tensor]) -> list[Tensor]:
    return [t.detach().double() if t.is_floating_point() else t for t in values]
