"""Carrying out a plan, through a front end's few editing steps."""

from typing import Any, Protocol

import torch

from halfwise.conversion._graph import Graph, Node, Port, Role, Value
from halfwise.conversion._plan import Plan


class Editor(Protocol):
    """Edits a copy of the model. A step that takes a port puts its new nodes in time for it."""

    dtype: torch.dtype

    def store(self, value: Value) -> None:
        """Store a constant in half."""

    def lower(self, node: Node) -> None:
        """Make the node's tied outputs half."""

    def handle(self, port: Port) -> Any:
        """Return the port's value, as its writer leaves it."""

    def cast(self, handle: Any, half: bool, port: Port) -> Any: ...

    def scale(self, handle: Any, factor: float, port: Port) -> Any: ...

    def saturate(self, handle: Any, limit: float, port: Port) -> Any:
        """Clamp the finite elements."""

    def connect(self, port: Port, handle: Any) -> None: ...


def rewrite(graph: Graph, plan: Plan, editor: Editor) -> None:
    """Apply the plan. Each form of a value is made once, however many read it."""
    for value in graph.values:
        if value in plan.stored:
            editor.store(value)
    for node in graph.nodes:
        if node in plan.half:
            editor.lower(node)
    forms: dict[tuple[Value, object], Any] = {}

    def form(port: Port, wanted: str | int) -> Any:
        """`wanted` is "own", "float32", "half", "mask", or a shift for a half factor."""
        if (port.value, wanted) not in forms:
            forms[port.value, wanted] = make(port, wanted)
        return forms[port.value, wanted]

    def make(port: Port, wanted: str | int) -> Any:
        is_half, writer = plan.is_half(port.value), port.value.writer
        shifts = plan.shifts.get(writer, {}) if writer else {}
        shift = sum(k for factor, k in shifts.items() if factor.role is Role.FACTOR)
        if wanted == "own":
            return editor.handle(port)
        if wanted == "float32":
            wide = editor.cast(form(port, "own"), False, port) if is_half else form(port, "own")
            return editor.scale(wide, 2.0**shift, port) if shift else wide
        if wanted in ("half", "mask") and is_half and not shift:
            return form(port, "own")
        wide = form(port, "float32")
        if wanted == "mask":
            wide = editor.saturate(wide, torch.finfo(editor.dtype).max / 2, port)
        elif isinstance(wanted, int):
            wide = editor.scale(wide, 2.0**-wanted, port)
        return editor.cast(wide, True, port)

    for port in graph.ports:
        if port.value.kind == "float32" and port.role is not Role.SHAPE and port.value.castable:
            wanted: str | int = "float32"
            if plan.reads_half(port):
                plain = "mask" if port.role is Role.MASK else "half"
                wanted = plan.shifts.get(port.node, {}).get(port) or plain
            editor.connect(port, form(port, wanted))
