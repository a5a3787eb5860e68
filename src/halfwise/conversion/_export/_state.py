"""Tensors that a program changes in place, and that export took for constants.

That happens when a model reaches a tensor through some other object, as it does a static cache.
PyTorch can then neither make the program functional nor say which tensors it changes.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind

from halfwise._compat import torch_dispatch, torch_export
from halfwise._compat.torch_export import OpOverload
from halfwise.conversion._export._describe import identity, operands
from halfwise.conversion._export._programs import arguments, aten, copied, modules


def as_buffers(program: ExportedProgram) -> ExportedProgram:
    """Return a program in which each such constant is a buffer: its own, if it is one already."""
    changed = set(_changed(program.graph))
    inputs = program.graph.find_nodes(op="placeholder")
    pairs = list(zip(program.graph_signature.input_specs, inputs, strict=True))
    if not any(s.kind is InputKind.CONSTANT_TENSOR and node in changed for s, node in pairs):
        return program
    places: dict[fx.Node, fx.Node] = {}
    module, constants = copied(program.graph_module, places), dict(program.constants)
    state, buffers, specs = {**program.state_dict, **constants}, dict[Any, fx.Node](), []
    for spec, node in pairs:
        tensor, own = state.get(spec.target or ""), places[node]
        is_state = spec.kind is InputKind.CONSTANT_TENSOR and node in changed
        if isinstance(tensor, Tensor) and (is_state or spec.kind is InputKind.BUFFER):
            first = buffers.setdefault(identity(tensor), own)
            if is_state and first is not own:
                own.replace_all_uses_with(first)
                module.graph.erase_node(own)
                del constants[str(spec.target)]
                continue
        changes: Any = {"kind": InputKind.BUFFER, "persistent": False} if is_state else {}
        specs.append((dataclasses.replace(spec, **changes), own))
    # A signature lists its buffers before its constants.
    order = InputKind.TOKEN, InputKind.PARAMETER, InputKind.BUFFER
    specs.sort(key=lambda pair: order.index(pair[0].kind) if pair[0].kind in order else len(order))
    for (_, before), (_, node) in itertools.pairwise(specs):
        before.append(node)
    for inner in modules(module):
        inner.recompile()
    outputs = list(program.graph_signature.output_specs)
    signature = ExportGraphSignature([spec for spec, _ in specs], outputs)
    parts = dict(program.state_dict), constants
    return torch_export.rebuilt(program, module, signature, parts, program.example_inputs)


def _changed(graph: fx.Graph) -> Iterator[fx.Node]:
    """Yield each value that an op writes to, and those that it may be a view of."""
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and node.target is not aten.detach_.default:
            given = arguments(node)
            for formal in torch_dispatch.schema(node.target).arguments:
                if formal.alias_info and formal.alias_info.is_write:
                    for written in operands(given.get(formal.name)):
                        yield from _bases(written)


def _bases(node: fx.Node) -> Iterator[fx.Node]:
    while True:
        yield node
        is_op = isinstance(node.target, OpOverload)
        is_view = not is_op or any(r.alias_info for r in torch_dispatch.schema(node.target).returns)
        if not (is_view and node.all_input_nodes):
            return
        node = node.all_input_nodes[0]
