"""An LSTM's recurrence in PyTorch ops. Autograd can differentiate `forward`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Steps(NamedTuple):
    """The time steps of packed sequences, and the direction in which to take them."""

    sizes: Sequence[int]  # how many sequences reach each step
    reverse: bool


class Recurrence(NamedTuple):
    """What an LSTM's recurrence gives. The last three have a row for each of `output`'s."""

    output: Tensor
    state: Tensor  # float32, as are both kinds of cell
    cell: Tensor
    old_states: Tensor
    old_cells: Tensor
    gates: Tensor  # before their activations


def forward(
    steps: Steps, inputs: Tensor, bias: Tensor, weight: Tensor, state: Tensor, cell: Tensor
) -> Recurrence:
    dtype, weight, state, cell = inputs.dtype, weight.float(), state.float(), cell.float()
    done = []
    for rows in _in_order(inputs.split(list(steps.sizes)), steps.reverse):
        old_state, old_cell = state[: len(rows)].to(dtype), cell[: len(rows)]
        gates = old_state.float() @ weight.T + rows + bias
        admit, forget, candidate, show = _activated(gates)
        new_cell = forget * old_cell + admit * candidate
        new_state = show * new_cell.tanh()
        state, cell = _with_first_rows(state, new_state), _with_first_rows(cell, new_cell)
        done.append((new_state.to(dtype), old_state, old_cell, gates.to(dtype)))
    output, *saved = map(torch.cat, zip(*_in_order(done, steps.reverse), strict=True))
    return Recurrence(output, state, cell, *saved)


def backward(
    steps: Steps,
    grad: Tensor,
    state_grad: Tensor,
    cell_grad: Tensor,
    weight: Tensor,
    gates: Tensor,
    old_cells: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    weight, state_grad, cell_grad = weight.float(), state_grad.float(), cell_grad.float()
    parts = (tensor.split(list(steps.sizes)) for tensor in (grad, gates, old_cells))
    done = []
    for rows, step_gates, old_cell in _in_order(zip(*parts, strict=True), not steps.reverse):
        admit, forget, candidate, show = _activated(step_gates.float())
        squashed = (forget * old_cell + admit * candidate).tanh()
        by_state = state_grad[: len(rows)] + rows
        by_cell = cell_grad[: len(rows)] + by_state * show * (1 - squashed * squashed)
        by_gate = [
            by_cell * candidate * admit * (1 - admit),
            by_cell * old_cell * forget * (1 - forget),
            by_cell * admit * (1 - candidate * candidate),
            by_state * squashed * show * (1 - show),
        ]
        done.append(torch.cat(by_gate, 1).to(gates.dtype))
        state_grad = _with_first_rows(state_grad, done[-1].float() @ weight)
        cell_grad = _with_first_rows(cell_grad, by_cell * forget)
    return torch.cat(_in_order(done, not steps.reverse)), state_grad, cell_grad


def _activated(gates: Tensor) -> tuple[Tensor, ...]:
    admit, forget, candidate, show = gates.chunk(4, 1)
    return admit.sigmoid(), forget.sigmoid(), candidate.tanh(), show.sigmoid()


def _in_order(items: Iterable[Any], reverse: bool) -> list[Any]:
    return list(items)[:: -1 if reverse else 1]


def _with_first_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return rows if len(rows) == len(tensor) else torch.cat([rows, tensor[len(rows) :]])
