"""Optimizer steps that clip, update and write the half copy in one pass."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwise.kernels import _triton
from halfwise.kernels._dispatch import native_kernels
from halfwise.kernels._survey import survey
from halfwise.kernels._tensors import addresses, dense, tracing
from halfwise.kernels.update import reference
from halfwise.kernels.update.state import Gate, Rate, Row, Slot, check_slot

_ADDRESSES = 6  # A row starts with these, and the rest of it follows from its tensors' form.


class Columns(NamedTuple):
    """Slots, a field at a time. `state` has a list for each kind of state."""

    weights: Sequence[Tensor]
    grads: Sequence[Any]
    copies: Sequence[Tensor | None]
    state: Sequence[Sequence[Any]]
    steps: Sequence[Any]
    streams: Sequence[int]

    def slots(self) -> list[Slot]:
        state = zip(*self.state, strict=True) if self.state else [()] * len(self.weights)
        return [*map(Slot._make, zip(*self[:3], state, *self[4:], strict=True))]

    def surveyed(self) -> tuple[Any, Any]:
        tensors = itertools.chain(self.grads, self.weights, self.copies, self.steps, *self.state)
        form, starts = survey(tensors, len(self.grads))
        return form and (form, [*self.streams], len(self.state)), starts


class UpdatePlan:
    """What a step found out about its slots. It serves any of that form, and holds none."""

    def __init__(self) -> None:
        self._name, self._form, self._rest = "", None, list[Any]()

    def learn(self, name: str, slots: Sequence[Slot], rows: list[Row]) -> None:
        weights, grads, copies, state, steps, streams = zip(*slots, strict=True)
        columns = Columns(weights, grads, copies, [*zip(*state, strict=True)], steps, streams)
        self._name, self._form, self._rest = "", None, [*zip(*rows, strict=True)][_ADDRESSES:]
        self._name, self._form = name, columns.surveyed()[0]

    def step(self, name: str, columns: Columns, gate: Gate, options: tuple[Any, ...]) -> bool:
        """Take a step if the form is the one that was checked. Else return False."""
        if not name or name != self._name or tracing():
            return False
        form, starts = columns.surveyed()
        if form is None or form != self._form:
            return False
        count = len(columns.weights)
        grad, weight, copy, step, *state = (
            starts[n : n + count] for n in range(0, len(starts), count)
        )
        if len({*weight}) < count:
            return False
        first, second, *_ = *state, [0] * count, [0] * count
        rows = [*zip(weight, grad, copy, first, second, step, *self._rest, strict=True)]
        written = [*columns.weights, *[c for c in columns.copies if c is not None]]
        return _run(name, rows, columns.weights[0].device, gate, options, written)


def adam_step(
    slots: Sequence[Slot],
    gate: Gate,
    *,
    lr: Rate,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
    plan: UpdatePlan | None = None,
) -> None:
    """Take a step of Adam, or of AdamW if `decoupled`, in place."""
    if not (0.0 <= beta1 < 1.0 and 0.0 <= beta2 < 1.0):
        raise ValueError(f"betas must be at least 0 and below 1, not {beta1} and {beta2}")
    options = (lr, beta1, beta2, eps, weight_decay, bool(decoupled), bool(maximize))
    for slot in _run_kernels("adam", slots, gate, options, plan, states=2, counted=True):
        reference.adam(slot, gate, *options)


def sgd_step(
    slots: Sequence[Slot],
    gate: Gate,
    *,
    lr: Rate,
    momentum: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
    plan: UpdatePlan | None = None,
) -> None:
    """Take a step of SGD in place. Momentum buffers start as zeros."""
    if momentum == 0:
        # As in torch.optim, a buffer is left alone while a schedule holds momentum at zero.
        slots = [slot._replace(state=()) if slot.state else slot for slot in slots]
    options = (lr, momentum, weight_decay, bool(nesterov), bool(maximize))
    for slot in _run_kernels(
        "sgd", slots, gate, options, plan, states=int(momentum != 0), counted=False
    ):
        reference.sgd(slot, gate, *options)


def _run_kernels(
    name: str,
    slots: Sequence[Slot],
    gate: Gate,
    options: tuple[Any, ...],
    plan: UpdatePlan | None,
    *,
    states: int,
    counted: bool,
) -> Sequence[Slot]:
    """Check every slot, then update those that a kernel can. Return the others."""
    if any(tensor.ndim for tensor in gate):
        raise ValueError("a gate's tensors must have no dimensions")
    if isinstance(lr := options[0], Tensor) and (lr.ndim or not lr.is_floating_point()):
        raise ValueError("a learning rate must be a number, or a float tensor with no dimensions")
    is_eager = not tracing()
    served: dict[torch.device, dict[int, tuple[Slot, Row]]] = defaultdict(dict)
    others = []
    for slot in slots:
        storage, found = check_slot(slot, states, counted), served[slot.weight.device]
        row = _row(slot, storage, counted) if is_eager else None
        # A weight listed twice would have two threads write to it at once.
        if row and row[0] not in found:
            found[row[0]] = slot, row
        elif any(map(_expanded, _outputs(slot))):
            raise ValueError("an expanded tensor cannot be updated in place. Clone it first.")
        else:
            others.append(slot)
    declined: list[Slot] = []
    for found in filter(None, served.values()):
        part, rows = map(list, zip(*found.values(), strict=True))
        written = [t for slot in part for t in (*_outputs(slot), *[slot.step] * counted)]
        if not _run(name, rows, part[0].weight.device, gate, options, written):
            declined += part
        elif plan and len(part) == len(slots):
            plan.learn(name, slots, rows)
    return declined + others


def _run(
    name: str,
    rows: list[Row],
    device: torch.device,
    gate: Gate,
    options: tuple[Any, ...],
    written: list[Tensor],
) -> bool:
    """Update the slots of one device, or return False having changed nothing."""
    if gpu := _triton.kernels_on(__name__, device):
        types = torch.bool, torch.float32, torch.int64
        gate = Gate(*(tensor.to(device, dtype) for tensor, dtype in zip(gate, types, strict=True)))
        lr, *rest = options
        if isinstance(lr, Tensor) and not lr.is_cpu:
            lr = lr.to(device)
        if not (addresses(gate, device) and getattr(gpu, name)(rows, gate, lr, *rest)):
            return False
    elif device.type != "cpu" or not (kernels := native_kernels()):
        return False
    elif gate.apply.item():
        update = rows, len(rows), gate.clip.item(), gate.seed.item() % 2**64
        getattr(kernels, name)(update, (float(options[0]), *options[1:]), torch.get_num_threads())
    else:
        return True
    torch.autograd.graph.increment_version(written)
    return True


def _row(slot: Slot, storage: int | None, counted: bool) -> Row | None:
    """Return the slot as a kernel takes it, or None if it needs the reference."""
    weight, grad, copy, state, step, stream = slot
    tensors = [grad, *_outputs(slot)]
    if counted and (step is None or step.dtype != torch.float32):
        return None
    starts = addresses([*tensors, step] if counted else tensors, weight.device)  # type: ignore[list-item]
    if storage is None or starts is None or not _same_dense_layout(weight, tensors):
        return None
    return (
        starts[1],
        starts[0],
        0 if copy is None else starts[len(tensors) - 1],
        *[*starts[2 : 2 + len(state)], 0, 0][:2],
        starts[-1] if counted else 0,
        weight.numel(),
        storage,
        grad.dtype == torch.float32,
        stream % 2**64,
    )


def _outputs(slot: Slot) -> list[Tensor]:
    return [slot.weight, *slot.state, *([] if slot.copy is None else [slot.copy])]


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
