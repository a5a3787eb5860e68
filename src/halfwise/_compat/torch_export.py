"""The private or version-dependent parts of `torch.export`."""

import contextlib
import copy
import math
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


def is_container(value: Any) -> bool:
    """Tell whether export looks inside a value."""
    return bool(flatten(value)[1].type)


def leaf_paths(tree: Any) -> list[str]:
    from torch.utils import _pytree

    return [_pytree.keystr(path) for path, _ in _pytree.tree_leaves_with_path(tree)]


def spec_paths(spec: Any) -> list[str]:
    """Return the path of each leaf of a nesting. It builds no object: a class may need tensors."""
    if spec.is_leaf():
        return [""]
    parts, keys = spec.children(), getattr(spec.context, "__match_args__", spec.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # It has more than its keys.
        keys = keys[0]
    if not isinstance(keys, list | tuple) or len(keys) != len(parts):
        keys = getattr(spec.type, "__match_args__", ())[: len(parts)]
    pairs = zip(keys if len(keys) == len(parts) else range(len(parts)), parts, strict=True)
    return [f"[{key!r}]{path}" for key, part in pairs for path in spec_paths(part)]


def refuse_size(program: ExportedProgram, places: Sequence[tuple[str, int]], size: int) -> None:
    """Add a guard that fails if every one of these inputs' dimensions has this size."""
    program._guards_code.append(" or ".join(f"L{at}.size()[{dim}] != {size}" for at, dim in places))


def allow_size(
    program: ExportedProgram, place: tuple[str, int], size: int, inputs: dict[str, Any]
) -> None:
    """Waive the inequalities that fail on these inputs, whenever this dimension has this size.

    `inputs` is by path. The guards are run, so the program must not come from a file.
    """
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    names = {**SYMPY_INTERP, "math": math, "inputs": [*inputs.values()]}
    is_small = f"L{place[0]}.size()[{place[1]}] == {size}"
    for index, guard in enumerate(program._guards_code):
        code = guard
        for number, path in enumerate(inputs):
            code = code.replace(f"L{path}", f"inputs[{number}]")
        with contextlib.suppress(ZeroDivisionError):
            if ("!=" in code or ">" in code) and "L[" not in code and not eval(code, names):
                program._guards_code[index] = f"{is_small} or ({guard})"


def unbound_sum(program: ExportedProgram, size: Any) -> None:
    """Export takes each dynamic size to be 2 or more, and so refuses a sum of two below 4."""
    if isinstance(size, torch.SymInt):
        bounds = program.range_constraints.get(size.node.expr)
        if bounds is not None and bounds.lower <= 4:
            program.range_constraints[size.node.expr] = type(bounds)(2, bounds.upper)


def argument_names(program: ExportedProgram) -> Sequence[str]:
    signature = program.module_call_graph[0].signature
    return (signature and signature.forward_arg_names) or ()
