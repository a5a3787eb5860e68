"""From a tidy exported graph to the planner's graph."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export import ExportGraphSignature
from torch.export.graph_signature import InputKind, OutputKind

from halfwise._compat import torch_dispatch, torch_export
from halfwise._compat.torch_export import HigherOrderOperator, OpOverload
from halfwise.conversion._constants import CHUNK, inspect
from halfwise.conversion._export import _ops
from halfwise.conversion._export._programs import arguments, op_name
from halfwise.conversion._graph import (
    BOUNDARY,
    GUESSED_DIMENSION,
    INPUT,
    OUTPUT,
    UNKNOWN,
    Graph,
    Node,
    Role,
    Value,
)
from halfwise.policy import Kind, default_entry

_NEAREST = 1


class Use(NamedTuple):
    """One of the nodes among another's arguments, counted in `fx.map_arg`'s order."""

    node: fx.Node
    position: int


def describe(
    module: fx.GraphModule,
    signature: ExportGraphSignature,
    state: Mapping[str, Any],
    dtype: torch.dtype,
    labels: Sequence[str],
) -> Graph:
    """Return the graph. `labels` names the results. A value's key lists its nodes, if tied."""
    describer = _Describer(dtype)
    graph, weights = describer.graph, dict[Any, Value]()
    mutations = [s for s in signature.output_specs if s.kind is not OutputKind.USER_OUTPUT]
    changed, states = {spec.target for spec in mutations}, dict[Any, Node]()
    for spec, node in zip(signature.input_specs, _placeholders(module), strict=True):
        tensor = state.get(spec.target or "")
        is_state = (name := spec.target or node.name) in changed
        if spec.kind is InputKind.USER_INPUT or is_state:
            states[name] = graph.add(Node(node.name, "input", INPUT, is_state=is_state))
            graph.write(states[name], describer.value(node))
        elif isinstance(tensor, Tensor):
            if (key := identity(tensor)) in weights:
                describer.values[node] = weights[key]
                weights[key].key.append(node)
                continue
            weights[key] = value = describer.value(node)
            value.name = str(spec.target)
            is_cast = any(user.target is torch_export.CAST for user in node.users)
            is_plain = tensor.layout == torch.strided and not tensor.is_complex()
            if is_plain and (value.kind == "float32" or is_cast):
                chunks = tensor.detach().reshape(-1).split(CHUNK)
                value.contents = inspect((c.cpu().double().numpy() for c in chunks), dtype)
    describer.body(module)
    output = module.graph.output_node()
    specs: Any = zip(signature.output_specs, output.args[0], strict=True)  # type: ignore[arg-type]
    named = zip(specs, [*[""] * len(mutations), *labels], strict=True)
    for position, ((own, result), label) in enumerate(n for n in named if operands(n[0][1])):
        is_state = own.kind is not OutputKind.USER_OUTPUT
        sink = graph.add(Node(result.name, "output", OUTPUT, aliases=[label], is_state=is_state))
        graph.read(sink, describer.value(result), Role.TIED, Use(output, position))
        if is_state and own.target in states:
            graph.updates[states[own.target]] = sink
    return graph


def identity(tensor: Tensor) -> Any:
    """Return what tied tensors have in common."""
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def operands(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def _placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="placeholder")


def _results(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that stand for a call's outputs: itself, or the items of its tuple."""
    if not isinstance(node.meta.get("val"), tuple | list):
        return [node]
    return sorted(node.users, key=_item)


def _item(node: Any) -> int:
    return node.args[1] if node.target is operator.getitem else 0


class _Describer:
    def __init__(self, dtype: torch.dtype) -> None:
        self.graph, self._dtype = Graph(), dtype
        self.values: dict[fx.Node, Value] = {}

    def value(self, node: fx.Node) -> Value:
        if node not in self.values:
            self.values[node] = value = Value(node.name, [node], _kind(node.meta.get("val")))
            self.graph.values.append(value)
            if isinstance(fake := node.meta.get("val"), Tensor):
                value.shape = tuple(
                    s if isinstance(s, int) else GUESSED_DIMENSION for s in fake.shape
                )
                value.castable = fake.layout == torch.strided
        return self.values[node]

    def body(self, module: fx.GraphModule, outer: str = "", prefix: str = "") -> None:
        """Describe a graph inside the module at `outer`. Its nodes' names start with `prefix`."""
        for source in module.graph.nodes:
            if source.op != "call_function" or source.target is operator.getitem:
                continue
            stack = source.meta.get("nn_module_stack") or {"": (outer, "")}
            path = list(stack.values())[-1][0]
            path = outer if path.startswith("L[") or not path else path
            is_control = isinstance(source.target, HigherOrderOperator)
            if not (is_control and self._control(module, source, path, prefix)):
                self._call(source, path, prefix)

    def _call(self, source: fx.Node, path: str, prefix: str) -> None:
        target: Any = source.target
        is_op = isinstance(target, OpOverload)
        op = op_name(target) if is_op else getattr(target, "__name__", "").removeprefix("sym_")
        name = f"{path}:{prefix}{source.name}" if path else f"{prefix}{source.name}"
        node = self.graph.add(Node(name, op, op if op != "int" else "trunc", source, paths=[path]))
        results = _results(source)
        inputs = operands((source.args, source.kwargs))
        roles = [Role.FIXED] * len(inputs)
        if is_op:
            given = arguments(source)
            roles = [
                _ops.role(op, argument, not place)
                for place, (argument, item) in enumerate(given.items())
                for _ in operands(item)
            ]
            if op == "to" and source.meta["val"].dtype not in (self._dtype, torch.float32):
                roles = [Role.FIXED] * len(inputs)
            if op in ("index_put", "put") and given.get("accumulate"):
                node.op, node.aliases = "index_add", [op]
            if op == "div" and given.get("rounding_mode"):
                node.op, node.aliases = "floor_divide", [op]
            node.literals, node.depth = _ops.literals(source), _ops.depth(source, op)
            node.judge = _ops.judge(source, op)
            is_number_first = isinstance(next(iter(source.args), None), int | float)
            node.is_reversed = is_number_first or target.name().startswith("aten::rsub")
            node.snaps = (
                op.startswith("grid_sample") and given.get("interpolation_mode") == _NEAREST
            )
        read = [
            self.value(n) for n, role in zip(inputs, roles, strict=True) if role is not Role.SHAPE
        ]
        values = [*read, *map(self.value, results)]
        if any(value.kind == "float32" for value in values):
            node.blocked = _ops.obstacle(source, op) if is_op else UNKNOWN
            node.blocked = node.blocked or self._untyped(source, op, read, values)
        for position, (item, role) in enumerate(zip(inputs, roles, strict=True)):
            role = Role.FIXED if node.blocked and role is not Role.SHAPE else role
            self.graph.read(node, self.value(item), role, Use(source, position))
        # An explicit `dtype`, as in softmax, holds whatever the input's type.
        has_input = any(value.kind == "float32" for value in read)
        is_fixed = is_op and has_input and op != "to" and arguments(source).get("dtype") is not None
        for result in results:
            is_statistic = _item(result) and default_entry(op).kind is Kind.NORM
            self.graph.write(
                node, self.value(result), not (node.blocked or is_fixed or is_statistic)
            )

    def _untyped(
        self, source: fx.Node, op: str, read: list[Value], values: list[Value]
    ) -> str | None:
        """Say why half inputs, or a half `dtype`, would not simply give a half result."""
        if not all(value.castable for value in values):
            return "the tensor is sparse"
        fakes = [value.key[0].meta.get("val") for value in values]
        others = [f for f in fakes if isinstance(f, Tensor) and _kind(f) in ("float", "other")]
        if others and op != "to":
            return "mixes float32 with another float type"
        formals = [argument.name for argument in torch_dispatch.schema(source.target).arguments]
        if not any(value.kind == "float32" for value in read) and "dtype" not in formals:
            return "computes with integers"
        return None

    def _control(self, module: fx.GraphModule, source: fx.Node, path: str, prefix: str) -> bool:
        """Give each value that enters or leaves a body a node, which fixes one type for it."""
        target: Any = source.target
        inputs = list(enumerate(operands((source.args, source.kwargs))))
        bodies = [getattr(module, str(n.target)) for _, n in inputs if n.op == "get_attr"]
        lists: list[Any] = [
            argument for argument in source.args if isinstance(argument, list | tuple)
        ]
        passed = [item for items in lists for item in items]
        if target.name() not in ("cond", "while_loop", "scan", "map_impl") or any(
            len(_placeholders(body)) != len(passed) for body in bodies
        ):
            return False
        carried = len(lists[0]) if target.name() in ("while_loop", "scan") else 0
        places = iter(inputs[len(inputs) - len(operands(passed)) :])
        entries = [self.graph.add(Node(source.name, target.name(), BOUNDARY)) for _ in passed]
        for index, (node, item) in enumerate(zip(entries, passed, strict=True)):
            if isinstance(item, fx.Node):
                self.graph.read(node, self.value(item), Role.TIED, Use(source, next(places)[0]))
            for body in bodies:
                self.graph.write(node, self.value(_placeholders(body)[index]))
        for name, body in module.named_children():
            if isinstance(body, fx.GraphModule) and body in bodies:
                self.body(body, path, f"{prefix}{name}/")
        exits = entries[:carried]
        exits += [
            self.graph.add(Node(source.name, target.name(), BOUNDARY))
            for _ in source.meta["val"][carried:]
        ]
        for body in bodies[1:] if target.name() == "while_loop" else bodies:
            output = body.graph.output_node()
            pairs = zip(exits, torch_export.flatten(output.args[0])[0], strict=True)
            for position, (node, item) in enumerate(p for p in pairs if isinstance(p[1], fx.Node)):
                self.graph.read(node, self.value(item), Role.TIED, Use(output, position))
        for result in _results(source):
            self.graph.write(exits[_item(result)], self.value(result))
        return True


def _kind(value: Any) -> str:
    if not isinstance(value, Tensor):
        return "float" if isinstance(value, float | torch.SymFloat) else "other"
    if value.dtype.is_floating_point:
        return "float32" if value.dtype == torch.float32 else "float"
    return "bool" if value.dtype == torch.bool else "other" if value.is_complex() else "integer"
