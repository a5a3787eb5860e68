"""What the planner asks of a front end."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from halfwise.conversion._graph import Graph
from halfwise.conversion._plan import Plan
from halfwise.conversion._ranges import Ranges

# Recorded in a converted model, with the half type's name as its value.
MARK = "halfwise.converted"


class Built(NamedTuple):
    """A converted model."""

    model: Callable[[], Any]
    save: Callable[[Path], None]
    size_before: int
    size_after: int
    casts: int
    inputs: Sequence[str]  # the name, type and shape of each


class Source(Protocol):
    """A float32 model, and its examples."""

    graph: Graph
    notes: list[str]
    converted_to: str | None  # the type, if this model is itself a conversion
    example_count: int

    def measure(self) -> tuple[list[Any], Ranges]:
        """Return the original's outputs for each example, and its ranges. Update the shapes."""

    def run(self, plan: Plan, quick: bool) -> list[Any]:
        """Return the outputs under a plan. A quick run may sum in another order."""

    def build(self, plan: Plan) -> Built: ...

    def close(self) -> None: ...
