"""The graph that the planner sees, whichever format the model came in.

A node is one choice of type. Where a value crosses into or out of a branch or loop, and at the
model's inputs and outputs, there is a node too, so the planner needs no notion of a subgraph.
"""

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from halfwise.conversion._constants import Contents
from halfwise.policy import Kind, OpRule, Trait, default_entry

INPUT, OUTPUT, BOUNDARY = "<input>", "<output>", "<boundary>"
UNKNOWN = "the op is unknown"

# What stands for a size that nothing tells us.
GUESSED_DIMENSION = 16
_GUESSED_SIZE = GUESSED_DIMENSION**3


class Role(enum.Enum):
    """How a node reads one of its inputs."""

    TIED = enum.auto()  # in the node's own type
    FACTOR = enum.auto()  # the same, and the result is linear in it
    ADDEND = enum.auto()  # the same, and it is added to a product
    MASK = enum.auto()  # the same, and its very large values only stand for infinity
    FIXED = enum.auto()  # in the type that it has in the original
    SHAPE = enum.auto()  # in any type: only its shape matters


TIED_ROLES = (Role.TIED, Role.FACTOR, Role.ADDEND)


@dataclass(eq=False, slots=True)
class Value:
    """A tensor, or a container of them. A tied one has the type chosen for its node."""

    name: str
    key: Any  # how the front end finds it again
    kind: str  # "float32", "float" for the other floats, "integer", "bool" or "other"
    shape: tuple[int, ...] | None = None
    castable: bool = True
    contents: Contents | None = None  # known for constants
    tied: bool = False  # it has its writer's type
    writer: "Node | None" = field(default=None, repr=False)
    ports: "list[Port]" = field(default_factory=list, repr=False)

    @property
    def size(self) -> int:
        return _GUESSED_SIZE if self.shape is None else math.prod(self.shape)

    @property
    def is_weight(self) -> bool:
        """Tell whether this is a constant that is large enough for its storage to matter."""
        if self.contents is None or self.kind != "float32" or self.shape is None:
            return False
        return self.size >= (256 if sum(size > 1 for size in self.shape) > 1 else 1 << 16)


@dataclass(eq=False, slots=True)
class Port:
    """One input of a node: the value that it reads, and in what role."""

    node: "Node" = field(repr=False)
    value: Value
    role: Role
    key: Any


@dataclass(eq=False, slots=True)
class Node:
    name: str
    label: str  # the op, as the user knows it
    op: str  # the canonical name of the PyTorch op that it acts like
    key: Any = None
    aliases: Sequence[str] = ()  # more names that `Policy.ops` may use
    paths: Sequence[str] = ()  # what `Policy.modules` may match
    blocked: str | None = None  # why it cannot run in half
    unserved: str | None = None  # the same, if it is the runtime that lacks a kernel
    literals: Sequence[float] = ()  # numbers that it holds as arguments
    is_reversed: bool = False  # its literal is the first operand, as in `1 - x`
    is_state: bool = False  # it is an end of a tensor that the model changes in place
    snaps: bool = False  # it rounds its second input to whole places
    depth: int | None = None  # how many terms a product sums, if that is fixed
    judge: Callable[[OpRule], str | None] | None = None  # the rule that a condition gives it
    inner: Value | None = None  # stands for what a fused node computes on the way
    ports: list[Port] = field(default_factory=list, repr=False)
    outputs: list[Value] = field(default_factory=list, repr=False)

    @property
    def is_real(self) -> bool:
        return self.op not in (INPUT, OUTPUT, BOUNDARY)

    @property
    def is_product(self) -> bool:
        return default_entry(self.op).kind is Kind.PRODUCT

    @property
    def moves(self) -> bool:
        """Tell whether it only passes on numbers that it is given, as dropout does in inference."""
        return self.op in Trait.MOVES or self.op in (BOUNDARY, "dropout")

    def sources(self) -> list[Value]:
        """Return the values whose numbers it reads."""
        return [port.value for port in self.ports if port.role is not Role.SHAPE]

    def tied_values(self) -> list[Value]:
        """Return the values that it reads or writes in its own type."""
        read = [port.value for port in self.ports if port.role in TIED_ROLES]
        return read + [value for value in self.outputs if value.tied]

    def __str__(self) -> str:
        return f"{self.name} ({self.label})"


@dataclass(eq=False)
class Graph:
    """Nodes and ports are in the order in which they run."""

    nodes: list[Node] = field(default_factory=list)
    ports: list[Port] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    updates: dict[Node, Node] = field(default_factory=dict)  # each state's input -> its output

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def read(self, node: Node, value: Value, role: Role, key: Any) -> None:
        if value.kind != "float32" and role is not Role.SHAPE:
            role = Role.FIXED
        port = Port(node, value, role, key)
        for ports in self.ports, node.ports, value.ports:
            ports.append(port)

    def write(self, node: Node, value: Value, tied: bool = True) -> None:
        value.writer, value.tied = node, tied and value.kind == "float32"
        node.outputs.append(value)


def readers(value: Value) -> list[Node]:
    """Return the nodes that read a value's numbers."""
    return [port.node for port in value.ports if port.role is not Role.SHAPE]


def upstream(values: Iterable[Value], passes: Callable[[Node], bool]) -> list[Node]:
    """Return the nodes that compute the values, as far back as they satisfy `passes`."""
    found: dict[Node, None] = {}
    stack = list(values)
    while stack:
        node = stack.pop().writer
        if node is not None and node not in found and passes(node):
            found[node] = None
            stack += node.sources()
    return list(found)


def downstream(values: Iterable[Value], passes: Callable[[Node, set[Value]], bool]) -> list[Node]:
    """Return the readers of the values, and of the float results of those that satisfy `passes`."""
    found: dict[Node, None] = {}
    reached = set(stack := list(values))
    while stack:
        for node in readers(stack.pop()):
            found[node] = None
            floats = (value for value in node.outputs if value.kind not in ("integer", "bool"))
            if (fresh := [v for v in floats if v not in reached]) and passes(node, reached):
                reached.update(fresh)
                stack += fresh
    return list(found)


def static_values(graph: Graph) -> set[Value]:
    """Return the constants, and the values computed from constants alone."""
    static = {value for value in graph.values if value.contents is not None}
    for node in graph.nodes:
        floats = [value for value in node.sources() if value.kind in ("float32", "float")]
        picks = node.op in Trait.LOOKS_UP or node.op == "where"  # The input says what it picks.
        if floats and all(value in static for value in floats) and not picks:
            static.update(node.outputs)
    return static
