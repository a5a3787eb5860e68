"""The editing steps for an exported graph."""

import itertools
import operator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from halfwise._compat import torch_export
from halfwise.conversion._export._describe import Use
from halfwise.conversion._export._programs import aten, copied, modules, set_argument
from halfwise.conversion._graph import TIED_ROLES, Node, Port, Value


class ExportEditor:
    """Edits a copy of `original`, which is `module`. `places` leads from each node to its copy.

    A draft can only be run. It records no shapes, which would take most of the time.
    """

    def __init__(self, original: fx.GraphModule, dtype: torch.dtype, is_draft: bool = True) -> None:
        self.dtype, self.casts, self._like = dtype, 0, _type_alone if is_draft else _like
        self.places: dict[fx.Node, fx.Node] = {}
        self.module = copied(original, self.places)
        self._own_casts: list[fx.Node] = []

    def store(self, value: Value) -> None:
        for node in value.key:
            self._retype(self.places[node])

    def lower(self, node: Node) -> None:
        tied = [value for value in node.outputs if value.tied]
        for value in tied:
            self._retype(self.places[value.key[0]])
        if node.key is not None:
            source = self.places[node.key]
            if tied and (node.op == "to" or not any(p.role in TIED_ROLES for p in node.ports)):
                set_argument(source, "dtype", self.dtype)
            if source.target is torch_export.CAST and list(source.kwargs) == ["dtype"]:
                self._own_casts.append(source)

    def handle(self, port: Port) -> fx.Node:
        return self.places[port.value.key[0]]

    def cast(self, handle: fx.Node, half: bool, port: Port) -> fx.Node:
        self.casts += 1
        dtype = self.dtype if half else torch.float32
        return self._add(port, dtype, torch_export.CAST, handle, dtype=dtype)

    def scale(self, handle: fx.Node, factor: float, port: Port) -> fx.Node:
        return self._add(port, torch.float32, aten.mul.Tensor, handle, factor)

    def saturate(self, handle: fx.Node, limit: float, port: Port) -> fx.Node:
        clamped = self._add(port, torch.float32, aten.clamp.default, handle, -limit, limit)
        is_infinite = self._add(port, torch.bool, aten.isinf.default, handle)
        return self._add(port, torch.float32, aten.where.self, is_infinite, handle, clamped)

    def connect(self, port: Port, handle: fx.Node) -> None:
        use: Use = port.key
        reader, count = self.places[use.node], itertools.count()
        reader.args, reader.kwargs = fx.map_arg(
            (reader.args, reader.kwargs), lambda n: handle if next(count) == use.position else n
        )

    def finish(self) -> fx.GraphModule:
        """Remove the model's own casts that now do nothing, and return the module."""
        for node in self._own_casts:
            given: Any = node.args[0]
            is_idle = given.meta["val"].dtype == node.kwargs["dtype"]
            if is_idle and all(user.op != "output" for user in node.users):
                node.replace_all_uses_with(given)
                node.graph.erase_node(node)
        for module in modules(self.module):
            for node in module.graph.nodes:
                self._settle_tuple(node)
            module.recompile()
        return self.module

    def _retype(self, node: fx.Node) -> None:
        node.meta["val"] = self._like(node.meta["val"], self.dtype)
        node.meta.pop("tensor_meta", None)

    def _settle_tuple(self, node: fx.Node) -> None:
        """A call with several outputs records their types too."""
        if node.op == "call_function" and isinstance(values := node.meta.get("val"), tuple | list):
            items = {
                u.args[1]: u.meta.get("val") for u in node.users if u.target is operator.getitem
            }
            node.meta["val"] = type(values)(items.get(i, value) for i, value in enumerate(values))

    def _add(self, port: Port, kind: torch.dtype, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        reader = self.places[port.key.node]
        with reader.graph.inserting_before(reader):
            node = reader.graph.call_function(op, args, kwargs)
        model = reader if reader.op == "call_function" else args[0]
        node.meta["nn_module_stack"] = model.meta.get("nn_module_stack", {})
        node.meta["val"] = self._like(args[0].meta["val"], kind)
        return node


def _type_alone(fake: Tensor, dtype: torch.dtype) -> Any:
    return SimpleNamespace(dtype=dtype, is_cpu=fake.is_cpu)


def _like(fake: Tensor, dtype: torch.dtype) -> Tensor:
    return fake.new_empty_strided(fake.shape, fake.stride(), dtype=dtype)
