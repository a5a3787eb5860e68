"""The private or version-dependent parts of `torch.export`."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram, ExportGraphSignature

from halfwise._compat._lookup import private

OpOverload = private("torch._ops.OpOverload", needed_by="converting a module")
HigherOrderOperator = private("torch._ops.HigherOrderOperator", needed_by="converting a module")
CAST = private("torch.ops.aten._to_copy.default", needed_by="converting a module")
ASSERT_METADATA = private("torch.ops.aten._assert_tensor_metadata.default")

flatten = private("torch.utils._pytree.tree_flatten")
unflatten = private("torch.utils._pytree.tree_unflatten")
map_only = private("torch.utils._pytree.tree_map_only")

_LOCK = threading.RLock()


@contextlib.contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    """Let export find a recurrent layer's shapes without unrolling it, which fixes its length.

    Export keeps the layer as one node, but runs its decomposition on fake tensors for the shapes.
    """
    aten = torch.ops.aten
    ops = aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input
    with _LOCK:
        saved = {op: dict(op.py_kernels) for op in ops}
        try:
            for op, kernels in saved.items():
                op.py_kernels.update({key: _shapes_only(real) for key, real in kernels.items()})
                op._dispatch_cache.clear()
            yield
        finally:
            for op, kernels in saved.items():
                op.py_kernels.update(kernels)
                op._dispatch_cache.clear()


def _shapes_only(real: Any) -> Any:
    def kernel(input: Tensor, hx: Any, *rest: Any) -> Any:
        if not torch._subclasses.fake_tensor.is_fake(input):
            return real(input, hx, *rest)
        *_, bidirectional, batch_first = rest
        states = [hx] if isinstance(hx, Tensor) else hx
        steps = input.transpose(0, 1) if batch_first else input
        out = input.new_empty(*steps.shape[:2], states[0].shape[-1] * (1 + bidirectional))
        return out.transpose(0, 1) if batch_first else out, *(s.new_empty(s.shape) for s in states)

    return kernel


def rebuilt(
    program: ExportedProgram,
    module: fx.GraphModule,
    signature: ExportGraphSignature,
    state: tuple[dict[str, Any], dict[str, Any]],
    example_inputs: Any,
) -> ExportedProgram:
    """Return `program` with another graph, state dict and constants. Nothing is traced again."""
    calls = [copy.copy(entry) for entry in program.module_call_graph]
    for entry in calls[1:]:  # Casts now cross the modules' bounds, so these no longer hold.
        entry.signature = None
    result = ExportedProgram(
        module,
        module.graph,
        signature,
        state[0],
        program.range_constraints,
        calls,
        example_inputs,
        state[1],
        verifiers=program.verifiers,
    )
    result._guards_code = program._guards_code
    return result


def leaf_paths(tree: Any) -> list[str]:
    from torch.utils import _pytree

    return [_pytree.keystr(path) for path, _ in _pytree.tree_leaves_with_path(tree)]


def spec_paths(spec: Any) -> list[str]:
    """Return the path of each leaf of a nesting, or only its place if the nesting has no keys."""
    places = range(spec.num_leaves)
    with contextlib.suppress(Exception):  # A class of the user's may insist on tensors.
        if len(paths := leaf_paths(unflatten(places, spec))) == len(places):
            return paths
    return [f"[{place}]" for place in places]


def refuse_size_one(program: ExportedProgram, places: Sequence[tuple[str, int]]) -> None:
    """Add a guard that fails if every one of these inputs' dimensions is 1."""
    program._guards_code.append(" or ".join(f"L{path}.size()[{dim}] != 1" for path, dim in places))


def argument_names(program: ExportedProgram) -> Sequence[str]:
    signature = program.module_call_graph[0].signature
    return (signature and signature.forward_arg_names) or ()
