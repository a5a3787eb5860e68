"""The training kernels, against the stock way to do the same work."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from timing import Row, compare, show
from torch import nn

import halfwise as hw

HALF = torch.bfloat16


def embedding() -> Iterator[Row]:
    table = torch.randn(30_000, 256, dtype=HALF, requires_grad=True)
    index = torch.multinomial(1 / torch.arange(1.0, 30_001), 32_768, replacement=True)
    grad = torch.randn(32_768, 256, dtype=HALF)
    ours, stock = hw.functional.embedding(index, table), F.embedding(index, table)
    ratio = compare(
        lambda: torch.autograd.grad(ours, table, grad, retain_graph=True),
        lambda: torch.autograd.grad(stock, table, grad, retain_graph=True),
        rounds=31,
    )
    yield "embedding gradient, 32k skewed indices, 30k x 256", "stock half kernel", ratio, 2.0


def indexing() -> Iterator[Row]:
    table = torch.randn(6_000, 256, dtype=HALF, requires_grad=True)
    source = torch.randn(24_000, 256, dtype=HALF, requires_grad=True)
    index = torch.multinomial(1 / torch.arange(1.0, 6_001), 24_000, replacement=True)
    ops = {
        "index_select": (lambda x: x.index_select(0, index), [table], source),
        "x[index]": (lambda x: x[index], [table], source),
        "index_add": (lambda x, s: x.index_add(0, index, s), [table, source], table),
    }
    for name, (op, inputs, grad) in ops.items():

        def both_ways(function, inputs=inputs, grad=grad):
            return lambda: torch.autograd.grad(function(*inputs), inputs, grad)

        ours = both_ways(hw.autocast(HALF)(op))
        widened = both_ways(lambda *xs, op=op: op(*(x.float() for x in xs)).to(HALF))
        yield f"{name}, 6M elements", "stock half kernel", compare(ours, both_ways(op)), 1.0
        yield f"{name}, 6M elements", "widen and round", compare(ours, widened), 1.5


def cross_entropy() -> Iterator[Row]:
    logits = torch.randn(512, 50_257, dtype=HALF, requires_grad=True)
    target = torch.randint(50_257, (512,))

    def under(autocast):
        return lambda: torch.autograd.grad(autocast(F.cross_entropy)(logits, target), logits)

    ratio = compare(under(hw.autocast(HALF)), under(torch.autocast("cpu", HALF)))
    yield "cross-entropy, 512 x 50,257", "autocast", ratio, 5.0


def weights() -> nn.ParameterList:
    model = nn.ParameterList(torch.randn(1024, 1024) for _ in range(16))
    for weight in model:
        weight.grad = torch.randn_like(weight)
    return model


def optimizer_step() -> Iterator[Row]:
    theirs, scaler = weights(), torch.amp.GradScaler("cpu", init_scale=1.0)
    stock = torch.optim.AdamW(theirs.parameters(), fused=True)
    scaler.scale(torch.ones(()))

    def stock_step() -> None:
        scaler.unscale_(stock)
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        scaler.step(stock)
        scaler.update()

    against = "GradScaler, clip_grad_norm_, fused AdamW"
    model = weights()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer = hw.prepare(model, optimizer, policy=HALF, max_grad_norm=1.0)
    ratio = compare(optimizer.step, stock_step, rounds=31)
    yield "unscale, clip and AdamW, 16M parameters", against, ratio, 1.5

    # With a loss scale, halfwise unscales during backward, so backward is timed on both sides.
    model = weights()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer = hw.prepare(model, optimizer, policy="float16", max_grad_norm=1.0)

    def our_whole_step() -> None:
        optimizer.zero_grad()
        optimizer.backward(sum(weight.sum() for weight in model))
        optimizer.step()

    def stock_whole_step() -> None:
        stock.zero_grad()
        scaler.scale(sum(weight.sum() for weight in theirs)).backward()
        stock_step()

    ratio = compare(our_whole_step, stock_whole_step, rounds=31)
    yield "the same in float16, with a minimal backward", against, ratio, None


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    for benchmark in embedding, cross_entropy, optimizer_step, indexing:
        yield from benchmark()


if __name__ == "__main__":
    show(rows())
