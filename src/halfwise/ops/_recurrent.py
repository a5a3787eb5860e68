"""The arguments of `torch.lstm` and its kin, which have a padded and a packed overload."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwise._compat import torch_dispatch, torch_kernels, torch_tensors
from halfwise.ops._floats import cast, float_tensors, half_type
from halfwise.ops._handlers import Context, General, Handler
from halfwise.ops._op import Op, provides
from halfwise.ops._shortcuts import plain_rule
from halfwise.policy import Args, Kwargs

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_CELLS = "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"


class Layers(NamedTuple):
    weights: list[Tensor]
    has_biases: bool
    depth: int
    dropout: float
    is_training: bool
    is_bidirectional: bool


def layers_of(args: Args) -> Layers | None:
    """Return the arguments that both overloads share, if they were passed by position."""
    start = next((place - 1 for place, arg in enumerate(args) if isinstance(arg, bool)), len(args))
    shared = args[start : start + len(Layers._fields)]
    return Layers(*shared) if len(shared) == len(Layers._fields) else None


@provides("drops", *_GATES)
def _drops(op: Op, args: Args, kwargs: Kwargs) -> bool:
    layers = layers_of(args)
    return not layers or bool(layers.depth > 1 and layers.dropout and layers.is_training)


@provides("widens", *_GATES, _CELLS)
def _widens(op: Op, tensor: Tensor) -> bool:
    """The CPU's half kernels round their state on every step, or are missing."""
    return tensor.is_cpu


@provides("handler", _CELLS)
def _cell_handler(op: Op, general: General, otherwise: Handler) -> Handler:
    """On the CPU a cell runs in float32. Narrowing its weights first would cost on every step."""

    def handler(args: Args, kwargs: Kwargs, context: Context) -> Any:
        floats = float_tensors(args)
        half = floats and not kwargs and floats[0].is_cpu and half_type(floats[0])
        if half and len(args) > 3 and torch_tensors.is_ordinary(*floats):
            are_wide = {weight.dtype for weight in float_tensors(args[2:])} == {torch.float32}
            if are_wide and {tensor.dtype for tensor in floats} <= {half, torch.float32}:
                with torch_dispatch.without_autocast():
                    return cast(op.func(*cast(args[:2], torch.float32), *args[2:]), half)
        return otherwise(args, kwargs, context)

    return handler if plain_rule(general) == "half" else otherwise


@provides("after_casts", *_GATES)
def _with_packed_weights(op: Op, originals: Args, args: Args) -> Args:
    """Put the weights in one block. Otherwise cuDNN does so itself, and warns on every call."""
    before, layers = layers_of(originals), layers_of(args)
    if not (before and layers and layers.weights[0].is_cuda):
        return args
    if not torch_tensors.is_ordinary(*layers.weights):
        return args
    if len({weight.untyped_storage().data_ptr() for weight in layers.weights}) == 1:
        return args
    # Casts are ours to move, but the user's own tensors are not.
    pairs = zip(before.weights, layers.weights, strict=True)
    weights = [new.clone() if new is old else new for old, new in pairs]
    inputs, recurrent = weights[:2]
    hidden = inputs.shape[0] // _GATES[op.name]
    sizes = inputs.shape[1], hidden, 0 if recurrent.shape[1] == hidden else recurrent.shape[1]
    torch_kernels.pack_cudnn_weights(op.name, weights, sizes, layers.depth, layers.is_bidirectional)
    return tuple(weights if arg is layers.weights else arg for arg in args)
