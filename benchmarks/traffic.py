"""A step's launches, bytes and memory on CUDA's code paths, beside autocast. It needs no GPU."""

import argparse
import collections
import functools
import gc
import math
from collections.abc import Callable, Iterator

import models
import simulated_cuda
import torch
from simulated_cuda.cost import Work
from steps import our_step, stock_step

import halfwise as hw

MOST_LAUNCHES, MOST_BYTES, MOST_MEMORY = 1.1, 1.0, 0.6
GPT2 = "distilgpt2, 16 x 1,024 tokens"  # The only one with a target for memory.

MODELS = models.MODELS | {
    "distilgpt2": functools.partial(models.gpt2, is_pretrained=False),
    GPT2: functools.partial(models.gpt2, 16, 1024, is_pretrained=False),
    "ResNet-18, contiguous": functools.partial(models.resnet, layout=torch.contiguous_format),
    "ResNet-18, 256 images": functools.partial(models.resnet, 256),
    "ResNet-18, 256 contiguous": functools.partial(models.resnet, 256, torch.contiguous_format),
    "ViT, channels-last": functools.partial(models.vit, layout=torch.channels_last),
}


def work_of(
    make: Callable[[], models.Task], is_ours: bool, dtype: str = "bfloat16"
) -> tuple[list[Work], int]:
    """Return the work of the second step, and its peak memory, weights and state included."""
    torch.manual_seed(0)
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        task = make()
    policy = hw.Policy(dtype)
    step = our_step(*task, policy) if is_ours else stock_step(*task, policy.dtype)
    step()
    torch.cuda.reset_peak_memory_stats()
    with simulated_cuda.logging() as log:
        step()
    return log, torch.cuda.max_memory_allocated() - before


def totals(log: list[Work]) -> tuple[int, int]:
    return sum(work.launches for work in log), sum(work.bytes for work in log)


def differences(ours: list[Work], theirs: list[Work]) -> Iterator[str]:
    by_name = collections.defaultdict(lambda: ([], []))
    for side, log in enumerate((ours, theirs)):
        for work in log:
            by_name[work.name][side].append(work)
    for name, sides in sorted(by_name.items()):
        if (mine := totals(sides[0])) != (stock := totals(sides[1])):
            yield row(f"- {name}", mine, stock)


def row(name: str, ours: tuple[int, int], theirs: tuple[int, int]) -> str:
    sizes = f"{ours[1] / 1e6:,.1f} | {theirs[1] / 1e6:,.1f}"
    return f"| {name} | {ours[0]:,} | {theirs[0]:,} | {sizes} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--ops", action="store_true", help="list the ops whose counts differ")
    options = parser.parse_args()
    simulated_cuda.install()
    print("| model | launches | autocast's | MB | autocast's | launches | bytes | peak memory |")
    print("|---|" + "--:|" * 7)
    has_missed = False
    for name in options.models:
        sides = (work_of(MODELS[name], is_ours, options.dtype) for is_ours in (True, False))
        logs, peaks = zip(*sides, strict=True)
        ours, theirs = map(totals, logs)
        pairs = *zip(ours, theirs, strict=True), peaks
        limits = MOST_LAUNCHES, MOST_BYTES, MOST_MEMORY if name == GPT2 else math.inf
        cells = []
        for (mine, stock), most in zip(pairs, limits, strict=True):
            cells.append(f"{mine / stock:.3f}x{' MISSED' * (mine > most * stock)} |")
            has_missed |= mine > most * stock
        print(row(name, ours, theirs), *cells, flush=True)
        if options.ops:
            print(*differences(*logs), sep="\n")
    raise SystemExit(int(has_missed))
