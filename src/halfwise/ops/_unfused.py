"""Attention and recurrent layers without dropout, in ops that have every derivative.

The stock functions choose such ops only by process-wide switches, which other threads would see.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwise._compat import torch_kernels
from halfwise.ops._op import provides
from halfwise.ops._recurrent import layers_of

_State = list[Tensor]  # the hidden state, and an LSTM's cell
# Takes the input's and the hidden state's shares of the gates, and the old state.
_Cell = Callable[[Tensor, Tensor, _State], _State]


@provides("unfused", "scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`."""
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:  # The math op would add it, as zeros and ones.
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
        if is_causal:  # Some fused kernels take both, but the math op refuses.
            visible = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
            attn_mask, is_causal = torch.where(visible, attn_mask, -math.inf), False
    return torch_kernels.math_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _recurrent(cell: _Cell, *args: Any, batch_first: bool = False) -> list[Tensor]:
    """Either overload of `torch.lstm` and its kin."""
    layers = layers_of(args)
    assert layers is not None
    is_packed = args[3] is layers.weights
    if is_packed:
        rows, sizes, firsts = args[0], args[1].tolist(), args[2]
    else:
        batch_first = args[8] if len(args) > 8 else batch_first
        padded, firsts = args[0].transpose(0, 1) if batch_first else args[0], args[1]
        rows, sizes = padded.flatten(0, 1), [padded.shape[1]] * padded.shape[0]
    firsts = [firsts] if isinstance(firsts, Tensor) else firsts
    directions = 1 + layers.is_bidirectional
    each = len(layers.weights) // (layers.depth * directions)
    lasts = []
    for depth in range(layers.depth):
        outputs = []
        for direction in range(directions):
            place = depth * directions + direction
            weights = layers.weights[place * each : (place + 1) * each]
            state = [first[place] for first in firsts]
            output, state = _direction(cell, rows, sizes, state, weights, bool(direction))
            outputs.append(output)
            lasts.append(state)
        rows = torch.cat(outputs, 1)
    if not is_packed:
        rows = rows.unflatten(0, padded.shape[:2])
        rows = rows.transpose(0, 1) if batch_first else rows
    return [rows, *map(torch.stack, zip(*lasts, strict=True))]


def _direction(
    cell: _Cell,
    rows: Tensor,
    sizes: list[int],
    state: _State,
    weights: Sequence[Tensor],
    is_reversed: bool,
) -> tuple[Tensor, _State]:
    """Run one layer one way. The weights are two matrices, any two biases, and any projection."""
    input_bias, bias = weights[2:4] if len(weights) >= 4 else (None, None)
    order = -1 if is_reversed else 1
    outputs = []
    for by_input in F.linear(rows, weights[0], input_bias).split(sizes)[::order]:
        size = len(by_input)
        old = [tensor[:size] for tensor in state]
        new = cell(by_input, F.linear(old[0], weights[1], bias), old)
        if len(weights) % 2:
            new[0] = F.linear(new[0], weights[-1])
        outputs.append(new[0])
        if size < len(state[0]):  # A sequence that has ended, or not yet begun, keeps its state.
            new = [torch.cat([head, whole[size:]]) for head, whole in zip(new, state, strict=True)]
        state = new
    return torch.cat(outputs[::order]), state


def _lstm(by_input: Tensor, by_state: Tensor, old: _State) -> _State:
    admit, forget, candidate, emit = (by_input + by_state).chunk(4, 1)
    cell = forget.sigmoid() * old[1] + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _gru(by_input: Tensor, by_state: Tensor, old: _State) -> _State:
    inputs, states = by_input.chunk(3, 1), by_state.chunk(3, 1)
    reset, update = (inputs[0] + states[0]).sigmoid(), (inputs[1] + states[1]).sigmoid()
    candidate = (inputs[2] + reset * states[2]).tanh()
    return [candidate + update * (old[0] - candidate)]


_CELLS: dict[str, _Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda by_input, by_state, _: [(by_input + by_state).tanh()],
    "rnn_relu": lambda by_input, by_state, _: [(by_input + by_state).relu()],
}
for _name, _cell in _CELLS.items():
    provides("unfused", _name)(functools.partial(_recurrent, _cell))
