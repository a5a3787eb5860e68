"""What an optimizer update reads and writes."""

from typing import NamedTuple

import torch
from torch import Tensor

from halfwise._core import type_name


class Slot(NamedTuple):
    """One parameter, with all that is kept for it."""

    weight: Tensor
    """A bfloat16 one is rounded stochastically."""
    grad: Tensor
    """Float32 or the weight's type. Never written."""
    copy: Tensor | None
    """A half tensor that is given a float32 weight's new values too. Never read."""
    state: tuple[Tensor, ...]
    """Adam: `(exp_avg, exp_avg_sq)`. SGD: `(momentum_buffer,)` or `()`."""
    step: Tensor | None
    """Adam's float32 count of steps, which the kernel increments."""
    stream: int
    """Tells this tensor's random bits from the others'."""


class Gate(NamedTuple):
    """What holds for a whole step, as 0-dim tensors so that the host need not know it."""

    apply: Tensor
    """Bool. If false, nothing changes."""
    clip: Tensor
    """Float32 factor on every gradient."""
    seed: Tensor
    """Int64, different on each step, for stochastic rounding."""


# A learning rate. The host does not read one that is on a GPU.
Rate = float | Tensor

# A slot's addresses and sizes: `Slot` in csrc/kernels/update.h.
Row = tuple[int, ...]

# (weight, copy, state) -> `Storage` in csrc/kernels/update.h.
STORAGE_CODES = {
    (torch.float32, None, torch.float32): 0,
    (torch.float32, torch.float16, torch.float32): 1,
    (torch.float32, torch.bfloat16, torch.float32): 2,
    (torch.bfloat16, None, torch.float32): 3,
    (torch.bfloat16, None, torch.bfloat16): 4,
}
_FLOAT64_STORAGE = (torch.float64, None, torch.float64)


def check_slot(slot: Slot, states: int, counted: bool) -> int | None:
    """Raise if the slot is malformed. Return its storage code, or None for float64."""
    weight, grad, copy, state, step, _ = slot
    if len(state) != states:
        raise ValueError(f"this update needs {states} state tensors, not {len(state)}")
    if counted and (step is None or step.ndim != 0 or not step.is_floating_point()):
        raise ValueError("this update needs a step count that is a 0-dim float tensor")
    shape, dtype = weight.shape, weight.dtype
    for tensor in (grad, copy, *state):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"a weight of shape {tuple(shape)} has a gradient, copy or state "
                f"of shape {tuple(tensor.shape)}"
            )
    if grad.dtype not in (dtype, torch.float32):
        raise TypeError(f"a {type_name(dtype)} weight has a {type_name(grad.dtype)} gradient")

    state_type = state[0].dtype if state else torch.promote_types(dtype, torch.float32)
    storage = (dtype, None if copy is None else copy.dtype, state_type)
    code = STORAGE_CODES.get(storage)
    if (code is None and storage != _FLOAT64_STORAGE) or (state and state[-1].dtype != state_type):
        raise TypeError(
            f"no update keeps a {type_name(dtype)} weight with copy "
            f"{None if copy is None else type_name(copy.dtype)} and state "
            f"{[type_name(tensor.dtype) for tensor in state]}"
        )
    return code
