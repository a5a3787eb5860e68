"""Matching examples and calls to an exported program's inputs."""

import reprlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from halfwise._compat import torch_export
from halfwise._core import type_name
from halfwise.conversion import _examples
from halfwise.conversion._examples import Example, Feed, Input
from halfwise.conversion._export._cache_objects import needs_plain_form

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def user_inputs(program: ExportedProgram, graph: fx.Graph) -> list[fx.Node]:
    specs = zip(
        program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True
    )
    return [node for spec, node in specs if spec.kind is InputKind.USER_INPUT]


def described(node: fx.Node) -> Input | None:
    """Return what a placeholder takes, if that is a tensor."""
    if not isinstance(value := node.meta.get("val"), Tensor):
        return None
    shape = [int(text) if (text := str(size)).isdigit() else None for size in value.shape]
    return Input(node.name, type_name(value.dtype), shape)


def with_bounds(program: ExportedProgram, inputs: list[fx.Node]) -> Iterator[Input]:
    """Yield what each placeholder takes, with the bounds that export put on its dynamic sizes."""
    bounds = {}
    for symbol, sizes in program.range_constraints.items():
        least, most = float(sizes.lower), float(sizes.upper)
        words = [f"from {least:.0f}"] * (least > 2) + [f"up to {most:.0f}"] * (most < 2**31 - 1)
        bounds[str(symbol)] = " ".join(words) or None
    for node in inputs:
        if given := described(node):
            sizes = zip(given.shape or (), node.meta["val"].shape, strict=True)
            yield given._replace(shape=[bounds.get(str(size), plain) for plain, size in sizes])


def fixed(program: ExportedProgram) -> list[str]:
    """Return the arguments that are not tensors, with the values that export gave them."""
    given = [s.arg for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
    return [f"{a.name}={reprlib.repr(a.value)}" for a in given if isinstance(a, ConstantArgument)]


def tensors(example: Any) -> Any:
    """Return a copy with tensors for arrays. Export takes one tensor given twice for one input."""
    from_array = torch_export.map_only(np.ndarray, _tensor, example, needs_plain_form)
    return torch_export.map_only(Tensor, _dense_copy, from_array, needs_plain_form)


def _dense_copy(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError("An example has a sparse or nested tensor. Only dense inputs are taken.")
    return tensor.detach().clone().contiguous()


def _tensor(array: Any) -> Tensor:
    if array.dtype.kind not in "biufc":
        raise ValueError(f"An example has an array of {array.dtype}, which is not numbers.")
    return torch.from_numpy(array.copy())


class Signature:
    """The one way of passing arguments that an exported program takes.

    `cache` names the placeholders for which a caller may also give float32.
    """

    def __init__(self, program: ExportedProgram, cache: Collection[str] = ()) -> None:
        self._spec = program.call_spec.in_spec
        args, kwargs = self._spec.children()
        known = torch_export.argument_names(program)
        self.count = args.num_children
        self.names = [
            *(known[i] if i < len(known) else f"arg{i}" for i in range(self.count)),
            *kwargs.context,
        ]
        self._changed = set(program.graph_signature.user_inputs_to_mutate.values())
        self._cache = {
            index: (node.name, node.meta["val"].dtype)
            for index, node in enumerate(user_inputs(program, program.graph))
            if node.name in cache
        }

    def call(self, flat: Sequence[Any]) -> Arguments:
        return torch_export.unflatten(flat, self._spec)

    def paths(self, flat: Sequence[Any]) -> list[str]:
        """Return how a guard names each placeholder, as in `['x'][0]`."""
        args, kwargs = self.call(flat)
        return torch_export.leaf_paths(
            dict(zip(self.names, [*args, *kwargs.values()], strict=True))
        )

    def feed(self, example: Example, inputs: list[fx.Node], place: str) -> Feed:
        """Return an example's value for each placeholder, or raise."""
        leaves = [node.name for node in inputs if described(node)]
        if isinstance(example, dict) and set(example) == set(leaves):  # A file has no nesting.
            flat = [example.get(node.name, node.meta.get("val")) for node in inputs]
        else:
            flat, spec = torch_export.flatten(self._arranged(example, place))
            if spec != self._spec:
                raise ValueError(f"{place} does not nest its values as the model's inputs do.")
        for index, (value, node) in enumerate(zip(flat, inputs, strict=True)):
            if wanted := described(node):
                if not isinstance(value, Tensor):
                    raise ValueError(f"{place} gives {value!r} for {node.name}, not a tensor.")
                _examples.check(value, wanted, place)
                flat[index] = value.to(node.meta["val"].device)
        return {node.name: value for node, value in zip(inputs, flat, strict=True)}

    def __call__(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """As a hook, this lets a caller pass any argument by position or by name."""
        given = dict(zip(self.names, args, strict=False)) | kwargs
        is_whole = len(args) + len(kwargs) == len(given) and set(given) == set(self.names)
        return self.typed(given) if is_whole else (args, kwargs)

    def typed(self, given: dict[str, Any], may_copy_state: bool = False) -> Arguments:
        """Return a call with its cache in the program's type."""
        call = self._arranged(given, "The call")
        flat, spec = torch_export.flatten(call if self._cache else ())
        wide = [i for i, v in enumerate(flat) if getattr(v, "dtype", None) == torch.float32]
        if len(flat) != self._spec.num_leaves or self._cache.keys().isdisjoint(wide):
            return call
        for index in self._cache.keys() & wide:
            name, dtype = self._cache[index]
            if name in self._changed and not may_copy_state:
                raise ValueError(
                    f"The model updates its cache in place, so give {name} as {type_name(dtype)}."
                )
            flat[index] = flat[index].to(dtype)
        return torch_export.unflatten(flat, spec)

    def _arranged(self, example: Example, place: str) -> Arguments:
        values = _examples.by_name(example, self.names, place)
        named = zip(self.names[self.count :], values[self.count :], strict=True)
        return tuple(values[: self.count]), dict(named)
