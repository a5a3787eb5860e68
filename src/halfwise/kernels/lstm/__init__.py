"""The recurrence of one direction of one LSTM layer, on packed half sequences."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor

from halfwise.kernels._dispatch import kernels_for
from halfwise.kernels._memory import empty
from halfwise.kernels._observe import observed
from halfwise.kernels._tensors import HALF_CODES, addressable
from halfwise.kernels.lstm import reference
from halfwise.kernels.lstm.reference import Recurrence, Steps as Steps


@observed
def lstm_forward(
    steps: Steps, inputs: Tensor, bias: Tensor, weight: Tensor, state: Tensor, cell: Tensor
) -> Recurrence:
    """Run the steps. `inputs` holds each row's share of its gates, and `weight` is the state's."""
    rows, hidden = _check(steps, weight, inputs, state, cell)
    if bias.shape != (4 * hidden,):
        raise ValueError(f"bias must have shape ({4 * hidden},), not {tuple(bias.shape)}")
    kernels = kernels_for(inputs, bias, weight, state, cell)
    if not kernels or not addressable(output := empty((rows, hidden), inputs.dtype)):
        return reference.forward(steps, inputs, bias, weight, state, cell)
    inputs, bias, weight = inputs.contiguous(), _float_copy(bias), weight.contiguous()
    old_states, old_cells = empty(output.shape, output.dtype), empty(output.shape, torch.float32)
    gates, state, cell = empty(inputs.shape, inputs.dtype), _float_copy(state), _float_copy(cell)
    first = _first_rows(steps)
    problem = _problem(steps, first, weight, gates, old_cells, state, cell)
    places = (tensor.data_ptr() for tensor in (inputs, bias, output, old_states))
    kernels.lstm_forward(problem, *places, torch.get_num_threads())
    return Recurrence(output, state, cell, old_states, old_cells, gates)


@observed
def lstm_backward(
    steps: Steps,
    grad: Tensor,
    state_grad: Tensor,
    cell_grad: Tensor,
    weight: Tensor,
    gates: Tensor,
    old_cells: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the half gradient of the gates, and the float32 ones of the first state and cell."""
    shape = _check(steps, weight, gates, state_grad, cell_grad)
    if (grad.shape, grad.dtype, old_cells.shape) != (shape, gates.dtype, shape):
        raise ValueError(f"grad and old_cells must have shape {shape}, and grad the gates' type")
    tensors = grad, state_grad, cell_grad, weight, gates, old_cells
    kernels = kernels_for(*tensors)
    if not kernels or not addressable(gate_grads := empty(gates.shape, gates.dtype)):
        return reference.backward(steps, *tensors)
    grad, weight, gates = grad.contiguous(), weight.contiguous(), gates.contiguous()
    old_cells, first = old_cells.float().contiguous(), _first_rows(steps)
    state_grad, cell_grad = _float_copy(state_grad), _float_copy(cell_grad)
    problem = _problem(steps, first, weight, gates, old_cells, state_grad, cell_grad)
    kernels.lstm_backward(problem, grad.data_ptr(), gate_grads.data_ptr(), torch.get_num_threads())
    return gate_grads, state_grad, cell_grad


def are_packed(sizes: list[int], rows: int) -> bool:
    """Tell whether these are the step sizes of packed sequences with this many rows in all."""
    total = sum(sizes)  # It is an int only if every size is.
    fits = isinstance(total, int) and 0 < rows == total
    return fits and sizes[-1] > 0 and all(map(operator.ge, sizes, sizes[1:]))


def _check(steps: Steps, weight: Tensor, gates: Tensor, *states: Tensor) -> tuple[int, int]:
    """Return the number of rows, and the hidden size."""
    if weight.dtype not in HALF_CODES or gates.dtype != weight.dtype:
        raise TypeError("the gates and the weight must both be float16, or both bfloat16")
    rows, hidden = len(gates), weight.shape[-1]
    if not (
        hidden
        and (weight.shape, gates.shape) == ((4 * hidden, hidden), (rows, 4 * hidden))
        and are_packed(list(steps.sizes), rows)
        and all(state.shape == (steps.sizes[0], hidden) for state in states)
    ):
        raise ValueError("the steps, gates, weight and states have sizes that do not go together")
    return rows, hidden


def _float_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _first_rows(steps: Steps) -> Tensor:
    return torch.tensor(list(itertools.accumulate(steps.sizes, initial=0)), device="cpu")


def _problem(steps: Steps, first: Tensor, weight: Tensor, *tensors: Tensor) -> Any:
    sizes = len(steps.sizes), weight.shape[1], steps.reverse
    places = (tensor.data_ptr() for tensor in (weight, *tensors))
    return HALF_CODES[weight.dtype], first.data_ptr(), *sizes, *places
