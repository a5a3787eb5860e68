"""Prints the README's table of accuracy: six cases in float64, stock PyTorch and halfwise.

It runs on the CPU, in a few seconds.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

import halfwise as hw


class Float64:
    """One way to run a case. Each way starts from the same half values."""

    title = "float64"

    def __init__(self, half):
        self.half = half

    def held(self, tensor):
        return tensor.to(self.half).double()

    def wide(self, tensor):
        """For what a half-precision program would keep in float32."""
        return tensor.double()

    def autocast(self):
        return contextlib.nullcontext()

    def trainer(self, model, make_optimizer):
        """Store the model's weights this way, and return its optimizer and its backward."""
        return make_optimizer(model.double().parameters()), torch.Tensor.backward


class Stock(Float64):
    title = "stock PyTorch"

    def held(self, tensor):
        return tensor.to(self.half)

    def wide(self, tensor):
        return tensor.float()

    def autocast(self):
        return torch.autocast("cpu", self.half)

    def trainer(self, model, make_optimizer):
        return make_optimizer(model.to(self.half).parameters()), torch.Tensor.backward


class Halfwise(Stock):
    title = "halfwise"

    def autocast(self):
        return hw.autocast(self.half)

    def trainer(self, model, make_optimizer):
        _, optimizer = hw.prepare(model, make_optimizer(model.parameters()), policy=self.half)
        return optimizer, optimizer.backward


def unit_weight():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def frequent_row(way):
    table = way.held(torch.ones(4, 8)).requires_grad_()
    with way.autocast():
        rows = F.embedding(torch.zeros(10_000, dtype=torch.int64), table)
    rows.backward(torch.ones_like(rows))
    return table.grad[0, 0]


def small_updates(way):
    model = unit_weight()
    optimizer, backward = way.trainer(model, lambda p: torch.optim.AdamW(p, 1e-4, weight_decay=0))
    for _ in range(200):
        optimizer.zero_grad()
        backward(model(way.held(torch.ones(1))).sum())
        optimizer.step()
    return model.weight


def micro_batches(way):
    model = unit_weight()
    _, backward = way.trainer(model, torch.optim.SGD)
    for _ in range(512):
        backward(model(way.held(torch.full((1,), 0.75))).sum())
    return model.weight.grad


def rotary_angles(way):
    positions, frequencies = way.wide(torch.arange(4096)), way.wide(torch.tensor([1.0, 0.01]))
    with way.autocast():
        angles = positions[:, None] @ frequencies[None]
    return len(angles[:, 0].unique())


def gradient_penalty(way):
    generator = torch.Generator().manual_seed(0)
    x, direction = way.held(torch.randn(2, 8, 4, 128, 128, generator=generator))
    x.requires_grad_()
    with way.autocast():
        y = F.batch_norm(x, None, None, training=True)
    (gradient,) = torch.autograd.grad(y, x, direction, create_graph=True)
    way.wide(gradient).square().sum().backward()
    return x.grad.double().norm()


def zero_row(way):
    with way.autocast():
        return F.normalize(way.held(torch.zeros(1, 8)))[0, 0]


CASES = [
    ("gradient of an embedding row that is read 10,000 times", torch.bfloat16, frequent_row),
    ("a half weight of 1 after 200 AdamW steps of 1e-4", torch.bfloat16, small_updates),
    ("a half weight's gradient after 512 micro-batches of 0.75", torch.bfloat16, micro_batches),
    ("distinct rotary angles among 4,096 positions", torch.bfloat16, rotary_angles),
    ("norm of a gradient penalty's gradient through batch norm", torch.float16, gradient_penalty),
    ("`F.normalize` of a zero row", torch.float16, zero_row),
]


def measure(case, way):
    return torch.as_tensor(case(way)).item()


def shown(value):
    if value != value:
        return "NaN"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def main():
    ways = Float64, Stock, Halfwise
    print(f"| case | type | {' | '.join(way.title for way in ways)} |\n|---|---|--:|--:|--:|")
    for title, half, case in CASES:
        values = " | ".join(shown(measure(case, way(half))) for way in ways)
        print(f"| {title} | {str(half).removeprefix('torch.')} | {values} |")


if __name__ == "__main__":
    main()
