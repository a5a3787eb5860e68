"""What the planner asks of a front end."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from halfwise._core import Outputs
from halfwise.conversion._examples import Feed, Input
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
    fixed: Sequence[str] = ()  # the arguments that can no longer vary
    runtime: str | None = None  # whose kernels it keeps to


class Source(Protocol):
    """A float32 model, and its examples."""

    graph: Graph
    notes: list[str]
    converted_to: str | None  # the type, if this model is itself a conversion
    examples: dict[str, Feed]  # by what a message calls each: "example 1"
    inputs: list[Input]

    def stored_sample(self) -> dict[str, Feed]:
        """Return the example that the model holds, if it holds one."""

    def reference(self, examples: dict[str, Feed]) -> list[Any]:
        """Return the untouched model's outputs for each example, or raise `ValueError`."""

    def measure(self, examples: dict[str, Feed]) -> tuple[list[Any], Ranges]:
        """Return the same, and the ranges. Update the shapes."""

    def run(self, plan: Plan, examples: dict[str, Feed], quick: bool) -> list[Any]:
        """Return the outputs under a plan. A quick run may sum in another order."""

    def labelled(self, outputs: Any) -> Outputs:
        """Return one example's outputs as a metric reads them."""

    def build(self, plan: Plan) -> Built: ...

    def close(self) -> None: ...
