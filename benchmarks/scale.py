"""Each CPU kernel at ten times its benchmark's size, and on a tensor of over 2^31 elements.

It needs Linux, and 19 GB of free memory.
"""

import argparse
import multiprocessing
import os
import re
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timing import race, speed_up
from torch import Tensor

import halfwise as hw
from halfwise import kernels
from halfwise.kernels.norms import grad_norms
from halfwise.kernels.update import adam_step, sgd_step
from halfwise.kernels.update.state import Gate, Slot

HALF = torch.bfloat16
SMALL, HUGE = 6 << 20, (1 << 31) + (1 << 22)
MOST_GROWTH, MOST_ROUNDINGS = 15, 2.5


class Case(NamedTuple):
    """An op whose input is a repeated block, so that its results repeat too."""

    block: tuple[int, ...]
    op: Callable[[Tensor], Tensor]
    elements: int = HUGE  # Fewer, if the op's largest tensor is not its input.


def fixed(like: Tensor, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))
    return values.to(HALF).to(like.dtype)


def neighbours(x: Tensor) -> Tensor:
    """Indices that read every second row twice."""
    return torch.arange(len(x)) // 2 * 2


def attention(query: Tensor) -> Tensor:
    keys = fixed(query, 1, 2, 24, 64).expand(len(query), -1, -1, -1)
    return F.scaled_dot_product_attention(query, keys, keys)


def lstm(x: Tensor) -> Tensor:
    weights = [fixed(x, 128, 8) / 4, fixed(x, 128, 32) / 8]
    states = [x.new_zeros(1, len(x), 32)] * 2
    return torch.lstm(x, states, weights, False, 1, 0.0, True, False, True)[0]


def cross_entropy(x: Tensor) -> Tensor:
    return F.cross_entropy(x, torch.arange(len(x)) % 8, reduction="none")


CASES = {
    "embedding": Case((256, 256), lambda x: F.embedding(neighbours(x), x)),
    "embedding_bag": Case((256, 256), lambda x: F.embedding_bag(neighbours(x).view(-1, 4), x)),
    "cross-entropy": Case((8, 50_257), cross_entropy),
    "softmax": Case((64, 1024), lambda x: x.softmax(1, x.dtype)),
    "log_softmax, dim 1": Case((1, 64, 56, 56), lambda x: x.log_softmax(1, x.dtype)),
    "layer_norm": Case((64, 768), lambda x: F.layer_norm(x, (768,))),
    "rms_norm": Case((64, 768), lambda x: F.rms_norm(x, (768,), eps=1e-6)),
    "group_norm": Case((1, 64, 56, 56), lambda x: F.group_norm(x, 8)),
    "batch_norm": Case((1, 64, 56, 56), lambda x: F.batch_norm(x, None, None, training=True)),
    "gelu": Case((64, 1024), F.gelu),
    "max_pool2d, transposing": Case((1, 64, 56, 56), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "linear": Case((256, 128), lambda x: F.linear(x, fixed(x, 128, 128), fixed(x, 128))),
    "attention": Case((1, 2, 1024, 64), attention),
    "LSTM": Case((64, 16, 8), lstm, HUGE // 16),
}


def both_ways(op: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the result and a gradient, for an `x` from `repeated`.

    The seed is `x` moved along, which is exact in half and takes no new memory. Along `x` itself a
    norm's gradient is zero, so that would only measure cancellation.
    """
    with hw.autocast(HALF if x.dtype == HALF else torch.float32):
        y = op(x.requires_grad_())
    moved = x.detach().as_strided(x.shape, x.stride(), storage_offset=32)
    seed = moved if y.shape == x.shape else y.new_ones(()).expand_as(y)
    return y.detach(), torch.autograd.grad(y, x, seed)[0]


def repeated(block: Tensor, elements: int) -> Tensor:
    """Return enough copies of `block`, with one more behind them in the storage."""
    copies = -(-elements // block.numel())
    return block.repeat(copies + 1, *[1] * (block.dim() - 1))[: -len(block)]


def roundings(actual: Tensor, exact: Tensor) -> float:
    """Return the error at the worse end of `actual`, over that of rounding `exact`."""
    ends = actual[: len(exact)], actual[-len(exact) :]
    # The second is for results that half holds exactly.
    floor = max((exact.to(HALF) - exact).norm(), 1e-6 * exact.norm())
    return max(float((end - exact).norm() / floor) for end in ends)


def work(name: str, elements: int) -> Callable[[], object]:
    if name in CASES:
        block, op, most = CASES[name]
        x = repeated(torch.randn(block).to(HALF), elements * most // HUGE)
        return lambda: both_ways(op, x)
    x = repeated(torch.randn(1 << 16).to(HALF), elements)
    return (lambda: both_ways(F.dropout, x)) if name == "dropout" else update(name, x)


def update(name: str, weight: Tensor) -> Callable[[], Tensor]:
    """Clip and step. The types are those that take the least memory."""
    grad = torch.ones_like(weight)
    if name == "AdamW":
        state = torch.zeros_like(weight), torch.zeros_like(weight)
        slot = Slot(weight, grad, None, state, torch.zeros(()), 0)
        step = adam_step
        options = {"beta1": 0.9, "beta2": 0.99, "eps": 0.0, "decoupled": True}
    else:
        slot = Slot(weight, grad, None, (), None, 0)
        step, options = sgd_step, {"momentum": 0.0, "nesterov": False}

    def run() -> Tensor:
        clip = (grad_norms([grad])[0] / grad.numel() ** 0.5).float()
        gate = Gate(torch.tensor(True), clip, torch.tensor(0))
        step([slot], gate, lr=0.3, weight_decay=0.0, maximize=False, **options)
        return weight

    return run


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def extra_bytes(run: Callable[[], object]) -> int:
    """Return the peak beyond the inputs. The resident size counts the kernel's scratch too."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    run()
    return max(resident("VmHWM") - before, 4 << 20)


def growth(name: str) -> tuple[float, float]:
    # The update's benchmark is larger, and so is out of the cache at both sizes.
    size = SMALL if name not in ("AdamW", "SGD") else 16 << 20
    runs = {"small": work(name, size), "large": work(name, 10 * size)}
    seconds = race(runs, rounds=9)
    small, large = (statistics.median(extra_bytes(run) for _ in range(3)) for run in runs.values())
    return speed_up(seconds["small"], seconds["large"]), large / small


def huge_error(name: str) -> float:
    calls = kernels.native_calls()
    block = torch.randn(CASES[name].block if name in CASES else 1 << 16).to(HALF)
    x = repeated(block, CASES[name].elements if name in CASES else HUGE)
    if name in CASES:
        actual, exact = (both_ways(CASES[name].op, t) for t in (x, repeated(block.double(), 1)))
    elif name == "dropout":
        torch.manual_seed(0)
        actual = [t[-len(block) :].clone() for t in both_ways(lambda x: F.dropout(x, 0.1), x)]
        torch.manual_seed(0)
        keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(0.9)[-len(block) :]
        exact = [t.double() * keep / 0.9 for t in (block, block.roll(-32))]
    else:
        actual, exact = [update(name, x)()], [block.double() - 0.3]
    assert kernels.native_calls() > calls
    return max(map(roundings, actual, exact))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*CASES, "dropout", "SGD", "AdamW"])
    # Both sizes then get fresh memory, and the product's kernel runs on any processor.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", HALFWISE_CPU_PRODUCTS="widened")
    print("| kernel | time at 10x | memory at 10x | roundings past 2^31 elements |")
    print("|---|--:|--:|--:|")
    has_missed, context = False, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool:
        for name in parser.parse_args().names:
            time, memory = pool.submit(growth, name).result()
            error = pool.submit(huge_error, name).result()
            is_good = max(time, memory) <= MOST_GROWTH and error <= MOST_ROUNDINGS
            verdict = "" if is_good else " MISSED"
            print(f"| {name} | {time:.1f}x | {memory:.1f}x | {error:.2f}{verdict} |", flush=True)
            has_missed |= not is_good
    raise SystemExit(int(has_missed))
