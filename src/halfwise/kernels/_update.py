"""Optimizer steps that clip, update and write the half copy in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise.kernels._dispatch import native_kernels
from halfwise.kernels._reference import update as reference
from halfwise.kernels._slot import Gate, Slot, check_slot
from halfwise.kernels._tensors import address, dense, tracing

_Row = tuple[int, ...]


def adam_step(
    slots: Sequence[Slot],
    gate: Gate,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
) -> None:
    """Take a step of Adam, or of AdamW if `decoupled`, in place."""
    if not (0.0 <= beta1 < 1.0 and 0.0 <= beta2 < 1.0):
        raise ValueError(f"betas must be at least 0 and below 1, not {beta1} and {beta2}")
    options = (lr, beta1, beta2, eps, weight_decay, bool(decoupled), bool(maximize))
    for slot in _run_native("adam", slots, gate, options, states=2, counted=True):
        reference.adam(slot, gate, *options)


def sgd_step(
    slots: Sequence[Slot],
    gate: Gate,
    *,
    lr: float,
    momentum: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> None:
    """Take a step of SGD in place. Momentum buffers start as zeros."""
    if momentum == 0:
        # As in torch.optim, a buffer is left alone while a schedule holds momentum at zero.
        slots = [slot._replace(state=()) if slot.state else slot for slot in slots]
    options = (lr, momentum, weight_decay, bool(nesterov), bool(maximize))
    for slot in _run_native("sgd", slots, gate, options, states=int(momentum != 0), counted=False):
        reference.sgd(slot, gate, *options)


def _run_native(
    name: str,
    slots: Sequence[Slot],
    gate: Gate,
    options: tuple[Any, ...],
    *,
    states: int,
    counted: bool,
) -> Sequence[Slot]:
    """Check every slot, then update those that native code can. Return the others."""
    if any(tensor.ndim for tensor in gate):
        raise ValueError("a gate's tensors must have no dimensions")
    eager = not tracing()
    rows: dict[int, _Row] = {}
    written: list[Tensor] = []
    others = []
    for slot in slots:
        storage = check_slot(slot, states, counted)
        outputs = [slot.weight, *slot.state]
        if slot.master is not None:
            outputs.append(slot.master)
        row = _describe(slot, storage, outputs, counted) if eager else None
        # A weight listed twice would have two threads write to it at once.
        if row is not None and row[0] not in rows:
            rows[row[0]] = row
            written += outputs
            if counted and slot.step is not None:
                written.append(slot.step)
        elif any(map(_expanded, outputs)):
            raise ValueError("an expanded tensor cannot be updated in place. Clone it first.")
        else:
            others.append(slot)

    if not rows or not (kernels := native_kernels()):
        return slots
    if gate.apply.item():
        shared = gate.clip.item(), gate.seed.item(), torch.get_num_threads()
        getattr(kernels, name)(list(rows.values()), *options, *shared)
        torch.autograd.graph.increment_version(written)
    return others


def _describe(slot: Slot, storage: int | None, outputs: list[Tensor], counted: bool) -> _Row | None:
    """Return the slot as `SlotRow` in csrc/module.cpp, or None if it needs the reference."""
    weight, grad, master, state, step, stream = slot
    starts = list(map(address, outputs))
    grad_start = address(grad)
    if storage is None or not grad_start or 0 in starts:
        return None
    if not _same_dense_layout(weight, (grad, *outputs)):
        return None
    step_start = 0
    if counted and (
        step is None or step.dtype != torch.float32 or not (step_start := address(step))
    ):
        return None
    return (
        starts[0],
        grad_start,
        0 if master is None else starts[-1],
        starts[1] if state else 0,
        starts[2] if len(state) == 2 else 0,
        step_start,
        weight.numel(),
        storage,
        grad.dtype == torch.float32,
        stream % 2**64,
    )


def _same_dense_layout(weight: Tensor, tensors: Sequence[Tensor]) -> bool:
    if all(map(Tensor.is_contiguous, tensors)):
        return True
    # The stride of a dimension of size one means nothing, and differs between tensors.
    dims = [dim for dim, size in enumerate(weight.shape) if size > 1]
    strides = {tuple(tensor.stride(dim) for dim in dims) for tensor in tensors}
    return len(strides) == 1 and dense(weight)


def _expanded(tensor: Tensor) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and stride == 0 for size, stride in pairs)
