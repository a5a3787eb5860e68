"""Optimizer steps that clip, update and write the half copy in one pass."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise.kernels import _triton
from halfwise.kernels._dispatch import native_kernels
from halfwise.kernels._reference import update as reference
from halfwise.kernels._slot import Gate, Row, Slot, check_slot
from halfwise.kernels._tensors import address, dense, tracing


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
    for slot in _run_kernels("adam", slots, gate, options, states=2, counted=True):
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
    for slot in _run_kernels("sgd", slots, gate, options, states=int(momentum != 0), counted=False):
        reference.sgd(slot, gate, *options)


@dataclasses.dataclass
class _Work:
    """The slots that one device's kernel is to update."""

    gpu: Any
    """The Triton kernels, or None for the native ones."""
    locate: Callable[[Tensor], int]
    rows: dict[int, Row] = dataclasses.field(default_factory=dict)
    slots: list[Slot] = dataclasses.field(default_factory=list)
    written: list[Tensor] = dataclasses.field(default_factory=list)

    @classmethod
    def on(cls, device: torch.device) -> "_Work":
        gpu = _triton.kernels_on(device)
        return cls(gpu, _triton.locator(device) if gpu else address)


def _run_kernels(
    name: str,
    slots: Sequence[Slot],
    gate: Gate,
    options: tuple[Any, ...],
    *,
    states: int,
    counted: bool,
) -> Sequence[Slot]:
    """Check every slot, then update those that a kernel can. Return the others."""
    if any(tensor.ndim for tensor in gate):
        raise ValueError("a gate's tensors must have no dimensions")
    eager = not tracing()
    works: dict[torch.device, _Work] = {}
    others = []
    for slot in slots:
        storage = check_slot(slot, states, counted)
        outputs = [slot.weight, *slot.state]
        if slot.copy is not None:
            outputs.append(slot.copy)
        if eager and storage is not None:
            device = slot.weight.device
            work = works.get(device) or works.setdefault(device, _Work.on(device))
            row = _describe(slot, storage, outputs, counted, work.locate)
            # A weight listed twice would have two threads write to it at once.
            if row is not None and row[0] not in work.rows:
                work.rows[row[0]] = row
                work.slots.append(slot)
                work.written += outputs
                if counted and slot.step is not None:
                    work.written.append(slot.step)
                continue
        if any(map(_expanded, outputs)):
            raise ValueError("an expanded tensor cannot be updated in place. Clone it first.")
        others.append(slot)

    declined = []
    for device, work in works.items():
        if work.rows and not _run(name, work, device, gate, options):
            declined += work.slots
    return declined + others


def _run(
    name: str, work: _Work, device: torch.device, gate: Gate, options: tuple[Any, ...]
) -> bool:
    """Update one device's slots, or return False having changed nothing."""
    rows = list(work.rows.values())
    if work.gpu:
        types = torch.bool, torch.float32, torch.int64
        gate = Gate(*(tensor.to(device, dtype) for tensor, dtype in zip(gate, types, strict=True)))
        if not (all(map(work.locate, gate)) and getattr(work.gpu, name)(rows, gate, *options)):
            return False
    elif not (kernels := native_kernels()):
        return False
    elif gate.apply.item():
        shared = gate.clip.item(), gate.seed.item(), torch.get_num_threads()
        getattr(kernels, name)(rows, *options, *shared)
    else:
        return True
    torch.autograd.graph.increment_version(work.written)
    return True


def _describe(
    slot: Slot, storage: int, outputs: list[Tensor], counted: bool, locate: Callable[[Tensor], int]
) -> Row | None:
    """Return the slot as a kernel takes it, or None if it needs the reference."""
    weight, grad, copy, state, step, stream = slot
    starts = list(map(locate, outputs))
    grad_start = locate(grad)
    if not grad_start or 0 in starts:
        return None
    if not _same_dense_layout(weight, (grad, *outputs)):
        return None
    step_start = 0
    if counted and (
        step is None or step.dtype != torch.float32 or not (step_start := locate(step))
    ):
        return None
    return (
        starts[0],
        grad_start,
        0 if copy is None else starts[-1],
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
