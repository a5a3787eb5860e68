"""Adam and SGD for one slot, with the operations of csrc/kernels/update.cpp in the same order."""

import math

import torch
from torch import Tensor

from halfwise.kernels._tensors import widest_float, working_type
from halfwise.kernels.update.random_bits import random_words
from halfwise.kernels.update.rounding import round_with
from halfwise.kernels.update.state import Gate, Rate, Slot


@torch.no_grad()
def adam(
    slot: Slot,
    gate: Gate,
    lr: Rate,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
) -> None:
    assert slot.step is not None
    value, grad, (mean, square) = _read(slot, gate, maximize)
    lr = _beside(lr, value)
    if weight_decay and decoupled:
        value = value * (1 - lr * weight_decay)
    elif weight_decay:
        grad = grad + value * weight_decay
    # Start from the nearer end, as torch.lerp does.
    change = grad - mean
    mean = mean + change * (1 - beta1) if beta1 > 0.5 else grad - change * beta1
    square = square * beta2 + grad * (1 - beta2) * grad

    step = slot.step.to(value.device).to(widest_float(value.device)) + 1
    step_size = (lr / _bias(beta1, step)).to(value.dtype)
    unbias = (1 / _bias(beta2, step).sqrt()).to(value.dtype)
    value = value - mean * step_size / (square.sqrt() * unbias + eps)
    _write(slot, gate, value, [mean, square])
    slot.step.add_(gate.apply.to(slot.step.device))


@torch.no_grad()
def sgd(
    slot: Slot,
    gate: Gate,
    lr: Rate,
    momentum: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> None:
    value, grad, state = _read(slot, gate, maximize)
    if weight_decay:
        grad = grad + value * weight_decay
    if state:
        velocity = state[0] * momentum + grad
        grad = grad + velocity * momentum if nesterov else velocity
        state = [velocity]
    _write(slot, gate, value - grad * _beside(lr, value), state)


def _beside(lr: Rate, value: Tensor) -> Rate:
    """Give a tensor the precision of a Python number, so that both lead to the same bits."""
    if not isinstance(lr, Tensor):
        return lr
    return lr.to(lr.device if lr.is_cpu else value.device, widest_float(value.device))


def _bias(beta: float, step: Tensor) -> Tensor:
    """Return `1 - beta ** step`, without the cancellation."""
    return -(step * (math.log(beta) if beta else -math.inf)).expm1()


def _read(slot: Slot, gate: Gate, maximize: bool) -> tuple[Tensor, Tensor, list[Tensor]]:
    dtype = working_type(slot.weight.dtype)
    value = slot.weight.to(dtype)
    clip = gate.clip.to(value.device)
    grad = slot.grad.to(dtype) * (-clip if maximize else clip)
    return value, grad, [tensor.to(dtype) for tensor in slot.state]


def _write(slot: Slot, gate: Gate, value: Tensor, state: list[Tensor]) -> None:
    weight = slot.weight
    apply = gate.apply.to(weight.device)

    def put(target: Tensor, new: Tensor) -> None:
        target.copy_(torch.where(apply, new.to(target.dtype), target))

    if slot.copy is not None:
        put(slot.copy, value)
    elif weight.dtype == torch.bfloat16:
        words = random_words(weight, gate.seed, slot.stream, 0)
        value = round_with(value, words)
        if state and slot.state[0].dtype == torch.bfloat16:
            state[0] = round_with(state[0], words >> 16)
            if len(state) == 2:
                state[1] = round_with(state[1], random_words(weight, gate.seed, slot.stream, 1))
    put(weight, value)
    for target, new in zip(slot.state, state, strict=True):
        put(target, new)
