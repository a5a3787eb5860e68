"""LSTM on the CPU: half products, and a cell that stays in float32.

The stock half kernel rounds its cell on every step, and the float32 one is slower than this.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from halfwise import kernels
from halfwise._compat import torch_dispatch, torch_tensors
from halfwise.kernels.lstm import (
    Steps,
    are_packed,
    lstm_backward,
    lstm_forward,
    reference as formula,
)
from halfwise.ops import _products
from halfwise.ops._elementwise import chance_for, dropout, is_chance
from halfwise.ops._op import implements
from halfwise.ops._recurrent import Layers, layers_of
from halfwise.ops._rerun import counted, needs_rerun, rerun_gradients


@implements(torch.lstm)
def lstm(*args: Any, **kwargs: Any) -> Any:
    """Either overload of `torch.lstm`, or `NotImplemented`."""
    layers = layers_of(args)
    if kwargs or len(args) != 9 or layers is None or not isinstance(args[0], Tensor):
        return NotImplemented
    if isinstance(args[1], Tensor):
        rows, counts, states = args[:3]
        if not torch_tensors.is_ordinary(counts) or (counts.dim(), counts.dtype) != (
            1,
            torch.int64,
        ):
            return NotImplemented
        sizes = counts.tolist()
        is_served = rows.dim() == 2 and _is_served(rows, sizes, states, layers)
        return _run(rows, sizes, states, layers) if is_served else NotImplemented
    input, states, batch_first = args[0], args[1], args[8]
    if not torch_tensors.is_ordinary(input) or input.dim() != 3:
        return NotImplemented
    input = input.transpose(0, 1) if batch_first else input
    sizes = [input.shape[1]] * input.shape[0]
    if not _is_served(input, sizes, states, layers):
        return NotImplemented
    rows, state, cell = _run(input.flatten(0, 1), sizes, states, layers)
    output = rows.unflatten(0, input.shape[:2])
    return output.transpose(0, 1) if batch_first else output, state, cell


def _is_served(input: Tensor, sizes: list[int], states: Any, layers: Layers) -> bool:
    tensors = input, *states, *layers.weights
    if not (
        torch_tensors.is_ordinary(*tensors)
        and all(t.is_cpu and t.dtype == input.dtype and t.numel() for t in tensors)
        and _products.has_half_products(input.dtype)
        and kernels.active() != "reference"
        and are_packed(sizes, input.numel() // input.shape[-1])
        and is_chance(layers.dropout)
        and len(states) == 2
        and states[0].dim() == 3
    ):
        return False
    hidden, directions = states[0].shape[2], 1 + layers.is_bidirectional
    shapes: list[tuple[int, ...]] = [(layers.depth * directions, sizes[0], hidden)] * 2
    for depth in range(layers.depth):
        width = directions * hidden if depth else input.shape[-1]
        biases = [(4 * hidden,)] * 2 * layers.has_biases
        shapes += [(4 * hidden, width), (4 * hidden, hidden), *biases] * directions
    return shapes == [tensor.shape for tensor in tensors[1:]]  # A projection has other shapes.


def _run(rows: Tensor, sizes: list[int], states: Any, layers: Layers) -> tuple[Tensor, ...]:
    directions, each = 1 + layers.is_bidirectional, 2 + 2 * layers.has_biases
    firsts = list(zip(*states, strict=True))
    lasts = []
    for depth in range(layers.depth):
        if depth and layers.is_training and chance_for(rows, layers.dropout):
            rows = dropout(rows, layers.dropout)
        outputs = []
        for direction in range(directions):
            place = depth * directions + direction
            weights = layers.weights[place * each : (place + 1) * each]
            steps = Steps(sizes, bool(direction))
            output, *last = _Direction.apply(rows, *firsts[place], *weights, steps)
            outputs.append(output)
            lasts.append(last)
        rows = torch.cat(outputs, 1) if directions == 2 else outputs[0]
    return rows, *map(torch.stack, zip(*lasts, strict=True))


def _forward(*arguments: Any) -> Any:
    return counted(lstm_forward, formula.forward, *arguments)


def _recur(run: Any, steps: Steps, *tensors: Tensor) -> Any:
    rows, state, cell, input_weight, weight, *biases = tensors
    bias = sum(biases, weight.new_zeros(len(weight), dtype=torch.float32))
    return run(steps, _products.product(rows, input_weight.t()), bias, weight, state, cell)


class _Direction(torch.autograd.Function):
    """Takes the rows, the first state and cell, two weights, any biases, and the `Steps`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        *tensors, ctx.steps = arguments
        done = _recur(_forward, ctx.steps, *tensors)
        ctx.save_for_backward(*tensors, done.old_states, done.old_cells, done.gates)
        return done.output, done.state.to(done.output.dtype), done.cell.to(done.output.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, old_states, old_cells, gates = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if needs_rerun(*grads):
            run = functools.partial(_recur, formula.forward, ctx.steps)
            return tuple(rerun_gradients(lambda *wide: run(*wide)[:3], tensors, needs, grads))
        rows, _, _, input_weight, weight, *biases = tensors
        with torch_dispatch.without_autocast():
            given: Any = *grads, weight, gates, old_cells
            by_gate, *firsts = counted(lstm_backward, formula.backward, ctx.steps, *given)
            by_bias = by_gate.sum(0) if any(needs[5:]) else None
            return (
                _products.product(by_gate, input_weight) if needs[0] else None,
                *firsts,
                _products.product(by_gate.t(), rows) if needs[3] else None,
                _products.product(by_gate.t(), old_states) if needs[4] else None,
                *(None if by_bias is None else by_bias.clone() for _ in biases),
                None,
            )
