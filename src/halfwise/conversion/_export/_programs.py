"""Copying, tidying and running the graphs of an exported program."""

import contextlib
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from halfwise._compat import torch_dispatch, torch_export
from halfwise._compat.torch_export import HigherOrderOperator, OpOverload
from halfwise._core import as_array, flattened, seeded
from halfwise.policy import canonical

aten = torch.ops.aten
_RENAMED = {"_to_copy": "to", "type_as": "to"}
_RENAMED |= dict.fromkeys(["numpy_T", "mT", "mH", "matrix_H"], "transpose")
# Nothing changes in place, so a reshape that has to copy is as good as a view.
_REPLACED = {
    aten.detach_.default: aten.detach.default,
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
_READ_MEMORY = {
    *(aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default),
    *(aten.view.dtype, aten.view_as_complex.default),
}


def modules(root: nn.Module) -> list[fx.GraphModule]:
    return [module for module in root.modules() if isinstance(module, fx.GraphModule)]


def arguments(node: fx.Node) -> dict[str, Any]:
    """Return the arguments that a call of an ATen op gives, by name."""
    names = [argument.name for argument in torch_dispatch.schema(node.target).arguments]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    names = [argument.name for argument in torch_dispatch.schema(node.target).arguments]
    if name in names[: len(node.args)]:
        node.update_arg(names.index(name), value)
    elif name in names:
        node.update_kwarg(name, value)


def op_name(target: Any) -> str:
    """Return an ATen op's canonical name, or `library::op` for one that ATen has no twin of."""
    library, _, name = torch_dispatch.schema(target).name.partition("::")
    if library != "aten":
        alias = canonical(f"{library}::{name}")
        return f"{library}::{name}" if "::" in alias else alias
    return _RENAMED.get(name) or canonical(name)


def takes_only_shape(op: str) -> bool:
    """Tell whether an op makes a new tensor, or a size, from the shape of its first argument."""
    return op.endswith("_like") or op.startswith(("new_", "sym_"))


def functional(program: ExportedProgram) -> ExportedProgram:
    """Return a program that changes no tensor in place: a cast would hide that from its views."""

    def is_plain(target: Any) -> bool:
        if isinstance(target, HigherOrderOperator):
            return not target.name().startswith("wrap_with")
        if getattr(target, "__module__", "").startswith("torch._functorch"):
            return False  # It starts or ends a `vmap`, inside which no value can be measured.
        is_mutable = isinstance(target, OpOverload) and torch_dispatch.schema(target).is_mutable
        return not is_mutable or target is aten.detach_.default

    if all(is_plain(n.target) for m in modules(program.graph_module) for n in m.graph.nodes):
        return program
    with warnings.catch_warnings(action="ignore"), torch_export.whole_recurrent_layers():
        return program.run_decompositions({})


def copied(module: fx.GraphModule, places: dict[fx.Node, fx.Node]) -> fx.GraphModule:
    """Return a copy of a graph and its bodies, and note each node's copy in `places`.

    It has no code until each of its `modules` is recompiled, which is best done once, after edits.
    """
    result = fx.GraphModule(nn.Module(), graph := fx.Graph())
    for node in module.graph.nodes:
        places[node] = copy = graph.node_copy(node, places.__getitem__)
        copy.name = node.name  # The signature knows it by this name, even if that is `input`.
        if node.op == "get_attr":
            inner = getattr(module, str(node.target))
            is_body = isinstance(inner, fx.GraphModule)
            setattr(result, str(node.target), copied(inner, places) if is_body else inner)
    result.meta.update(module.meta)
    return result


def tidied(original: fx.GraphModule, inputs: Collection[str]) -> fx.GraphModule:
    """Return a copy in which no node asserts, or borrows, another's type, and no cast is idle.

    It also takes inputs with any strides. Export keeps only the steps that its example's needed.
    """
    result = copied(original, {})
    if any(
        node.target in _READ_MEMORY for module in modules(result) for node in module.graph.nodes
    ):
        _make_contiguous([node for node in result.graph.nodes if node.name in inputs])
    for module in modules(result):
        for node in list(module.graph.nodes):
            if node.target is torch_export.ASSERT_METADATA:
                module.graph.erase_node(node)
            elif isinstance(node.target, OpOverload) and isinstance(node.meta.get("val"), Tensor):
                _tidy(node, node.meta["val"])
        module.recompile()
    return result


def _make_contiguous(inputs: list[fx.Node]) -> None:
    for node in inputs:
        if isinstance(value := node.meta.get("val"), Tensor) and value.is_contiguous():
            with node.graph.inserting_after(node.graph.find_nodes(op="placeholder")[-1]):
                dense = node.graph.call_function(aten.contiguous.default, (node,))
            dense.meta["val"] = value
            for user in [user for user in node.users if user is not dense and user.op != "output"]:
                user.replace_input_with(node, dense)


def _tidy(node: fx.Node, value: Tensor) -> None:
    op = op_name(node.target)
    if node.target in _REPLACED:
        node.target, node.args, node.kwargs = (
            _REPLACED[node.target],
            (*arguments(node).values(),),
            {},
        )
    if takes_only_shape(op):
        set_argument(node, "dtype", value.dtype)
    if op != "to":
        return
    source: Any = node.args[0]
    given = source.meta["val"]
    if given.device != value.device or arguments(node).get("memory_format") is not None:
        return
    if given.dtype != value.dtype:
        node.target, node.args, node.kwargs = torch_export.CAST, (source,), {"dtype": value.dtype}
    elif any(user.op == "output" for user in node.users):
        node.target, node.args, node.kwargs = aten.clone.default, (source,), {}
    else:
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """Run as in inference, with the same random numbers each time, and leave the user's alone."""
    with torch.no_grad(), torch_dispatch.without_autocast(), seeded(0, torch_only=True):
        yield


def leaves(outputs: Any) -> list[Any]:
    """Return the numbers in a model's outputs, as arrays."""
    return [as_array(leaf) for leaf in flattened(outputs) if isinstance(leaf, Tensor | int | float)]
