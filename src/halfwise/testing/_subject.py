"""What a check calls: the user's function or module, or its gradient, on copies of its tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from halfwise._core import map_tensors, tensors_in
from halfwise.testing._isolation import Surroundings
from halfwise.testing._tensors import copy_like, is_dense_float


class BackwardError(Exception):
    """The backward pass raised. That is a finding, where an error in forward is a wrong call."""


class Subject(Protocol):
    names: list[str]
    values: list[Tensor]
    # The positions in `values` to differentiate with respect to.
    checked: list[int]
    surroundings: Surroundings

    def bind(self, leaves: list[Tensor]) -> tuple[Callable[[], dict[str, Tensor]], list[Tensor]]:
        """Return a call on `leaves` that gives the float outputs by name, and its copies."""

    def unbind(self) -> None:
        """Give the module its own tensors back."""


class Function:
    """The user's function or module. Its values are its tensor inputs, parameters and buffers."""

    def __init__(self, fn: Callable[..., Any], inputs: Any) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function or a module, not {type(fn).__name__}.")
        if isinstance(inputs, Tensor):
            inputs = (inputs,)
        if not isinstance(inputs, tuple | list):
            raise TypeError(
                f"inputs must be a tuple of fn's arguments, not {type(inputs).__name__}. "
                "Bind keyword arguments with functools.partial."
            )
        self._fn, self._inputs = fn, tuple(inputs)
        self.surroundings = Surroundings()
        named: dict[int, tuple[str, Tensor]] = {}
        for position, argument in enumerate(inputs):
            for name, tensor in _named(f"input {position}", argument):
                named.setdefault(id(tensor), (name, tensor))
        given = len(named)

        module = fn if isinstance(fn, nn.Module) else getattr(fn, "__self__", None)
        self._slots: list[tuple[nn.Module, str, Tensor]] = []
        if isinstance(module, nn.Module):
            self.surroundings.add_attributes(module.modules())
            for path, inner in module.named_modules():
                for kind, members in (
                    ("parameter", inner.named_parameters(recurse=False, remove_duplicate=False)),
                    ("buffer", inner.named_buffers(recurse=False, remove_duplicate=False)),
                ):
                    for name, tensor in members:
                        full_name = f"{path}.{name}".lstrip(".")
                        named.setdefault(id(tensor), (f"{kind} {full_name!r}", tensor))
                        self._slots.append((inner, name, tensor))

        self.names = [name for name, _ in named.values()]
        self.values = [tensor for _, tensor in named.values()]
        for name, tensor in named.values():
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"The {name} has no shape yet. Call the module once first.")
        self._positions = {key: position for position, key in enumerate(named)}
        floats = [i for i, tensor in enumerate(self.values) if is_dense_float(tensor)]
        is_marked = any(tensor.requires_grad for tensor in self.values[:given])
        # Inputs that are checked although the user did not ask for their gradients.
        self.assumed = [] if is_marked else [i for i in floats if i < given]
        self.checked = [i for i in floats if self.values[i].requires_grad or i in self.assumed]

    def bind(self, leaves: list[Tensor]) -> tuple[Callable[[], dict[str, Tensor]], list[Tensor]]:
        copies: dict[int, Tensor] = {}

        def own_copy(tensor: Tensor) -> Tensor:
            # The function gets a copy, since autograd forbids changing a leaf in place.
            if id(tensor) not in copies:
                copies[id(tensor)] = copy_like(leaves[self._positions[id(tensor)]], tensor)
            return copies[id(tensor)]

        inputs = map_tensors(own_copy, self._inputs)

        def call() -> dict[str, Tensor]:
            found = _named("output", self._fn(*inputs))
            return {
                name: torch.view_as_real(t.resolve_conj()) if t.is_complex() else _as_dense(t)
                for name, t in found
                if t.is_floating_point() or t.is_complex()
            }

        # The module keeps the leaves until `unbind`, since a checkpoint reads them in backward.
        for module, name, tensor in self._slots:
            setattr(module, name, leaves[self._positions[id(tensor)]])
        return call, list(copies.values())

    def unbind(self) -> None:
        for module, name, tensor in self._slots:
            setattr(module, name, tensor)


class Gradient:
    """A function's backward pass, as a function of its values and of the incoming gradients."""

    def __init__(self, function: Function, incoming: dict[str, Tensor]) -> None:
        self._function, self._outputs = function, list(incoming)
        self.names = [*function.names, *(f"the gradient of {name}" for name in incoming)]
        self.values = [*function.values, *incoming.values()]
        self.checked = [*function.checked, *range(len(function.values), len(self.values))]
        self.surroundings = function.surroundings

    def bind(self, leaves: list[Tensor]) -> tuple[Callable[[], dict[str, Tensor]], list[Tensor]]:
        function = self._function
        inner, copies = function.bind(leaves)
        incoming = [leaf.clone() for leaf in leaves[len(function.values) :]]

        def call() -> dict[str, Tensor]:
            outputs = inner()
            found = gradients(
                [outputs[name] for name in self._outputs],
                [leaves[i] for i in function.checked],
                incoming,
                create_graph=True,
            )
            names = (f"the gradient of {function.names[i]}" for i in function.checked)
            return dict(zip(names, found, strict=True))

        return call, [*copies, *incoming]

    def unbind(self) -> None:
        self._function.unbind()


def gradients(
    outputs: Sequence[Tensor],
    leaves: Sequence[Tensor],
    incoming: Sequence[Tensor],
    create_graph: bool,
) -> list[Tensor]:
    """Return dense gradients, with zeros where autograd has none."""
    live = [pair for pair in zip(outputs, incoming, strict=True) if pair[0].requires_grad]
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if live and leaves:
        try:
            found = torch.autograd.grad(
                [output for output, _ in live],
                leaves,
                [gradient for _, gradient in live],
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
            )
        except Exception as error:
            raise BackwardError(f"{type(error).__name__}: {error}") from error
    return [
        torch.zeros_like(leaf) if gradient is None else _as_dense(gradient)
        for leaf, gradient in zip(leaves, found, strict=True)
    ]


def _as_dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _named(name: str, value: Any) -> list[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        return [(name, value)]
    if isinstance(value, Mapping):
        return [pair for key, item in value.items() for pair in _named(f"{name}[{key!r}]", item)]
    items = value if isinstance(value, list | tuple) else tensors_in(value)
    return [pair for index, item in enumerate(items) for pair in _named(f"{name}[{index}]", item)]
