"""Kernels and whole steps on a CUDA device. It downloads nothing: the models start at random."""

import argparse
import copy
import functools
import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import eight_bit
import host
import models
import torch
import torch.nn.functional as F
import trainers
from steps import our_step, stock_step
from timing import Row, compare, show

import halfwise as hw
from halfwise._core import has_arithmetic, peak_bytes
from halfwise.policy import EIGHT_BITS

HALF = torch.bfloat16
ROOM = 19 << 30  # The bytes that one process needs for any of the steps.


def queued(work: Callable[[], object], times: int = 4) -> Callable[[], None]:
    """Repeat the work before waiting, so that the host runs ahead as it does in training."""

    def run() -> None:
        for _ in range(times):
            work()
        torch.cuda.synchronize()

    return run


def embedding() -> Iterator[Row]:
    table = torch.randn(50_257, 768, dtype=HALF, device="cuda", requires_grad=True)
    for count, skew in (16_384, 8), (1 << 20, 1), (1 << 20, 200):
        index = (torch.rand(count, device="cuda") ** skew * 50_256).long()
        ours, stock = hw.functional.embedding(index, table), F.embedding(index, table)

        def backward(output: torch.Tensor) -> Callable[[], None]:
            return queued(lambda: torch.autograd.grad(output, table, output, retain_graph=True))

        share = (index == 0).float().mean()
        work = f"embedding gradient, {count:,} indices, {share:.0%} to one row"
        yield work, "stock half kernel", compare(backward(ours), backward(stock)), None


def cross_entropy() -> Iterator[Row]:
    logits = torch.randn(16_384, 50_257, dtype=HALF, device="cuda", requires_grad=True)
    target = torch.randint(50_257, (16_384,), device="cuda")

    def under(autocast: Callable) -> Callable[[], None]:
        loss = autocast(F.cross_entropy)
        return queued(lambda: torch.autograd.grad(loss(logits, target), logits))

    ratio = compare(under(hw.autocast(HALF)), under(torch.autocast("cuda", HALF)))
    yield "cross-entropy, 16,384 x 50,257", "autocast", ratio, None


def norms() -> Iterator[Row]:
    for norm, shape in [
        (torch.nn.LayerNorm(768), (16_384, 768)),
        (torch.nn.RMSNorm(4096), (16_384, 4096)),
        (torch.nn.BatchNorm2d(64), (256, 64, 56, 56)),
        (torch.nn.BatchNorm2d(512), (256, 512, 7, 7)),
    ]:
        x = torch.randn(shape, dtype=HALF, device="cuda", requires_grad=True)

        def under(autocast: Callable, norm=norm, x=x) -> Callable[[], None]:
            run, inputs = autocast(norm.cuda()), (x, *norm.parameters())
            return queued(lambda: torch.autograd.grad(y := run(x), inputs, y))

        ratio = compare(under(hw.autocast(HALF)), under(torch.autocast("cuda", HALF)))
        yield f"{type(norm).__name__}, {shape}", "autocast", ratio, None


GPT2 = "6-layer GPT-2, 16 x 1,024 tokens"
SMALL_GPT2 = "6-layer GPT-2, 4 x 128 tokens"
MODELS = {
    GPT2: lambda: models.gpt2(16, 1024, is_pretrained=False),
    SMALL_GPT2: lambda: models.gpt2(is_pretrained=False),
    "Llama, 16 x 1,024 tokens": lambda: models.llama(16, 1024),
    "BERT, 128 x 128 tokens": lambda: models.bert(128),
    "ViT, 128 images": lambda: models.vit(128),
    "ResNet-18, 256 images": lambda: models.resnet(256),
    "ResNet-18, 256 contiguous images": lambda: models.resnet(256, torch.contiguous_format),
    "LSTM, 128 x 200 tokens, 512 wide": lambda: models.lstm(128, 200, 512),
    "speech, 128 x 1,600 frames": lambda: models.speech(128, 1600),
    "recommender, 65,536 clicks": lambda: models.recommender(65_536),
}


def warmed_up(make: Callable[[], Callable[[], None]]) -> tuple[Callable[[], None], int]:
    """Return a step that has run twice, and its peak memory, weights and state included."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    step = queued(make(), 2)
    step()
    held = torch.cuda.memory_allocated() - before
    return step, held + peak_bytes(step, torch.device("cuda"))


def contenders(name: str, mode: str | None) -> list[tuple[Callable[[], None], int]]:
    """Warm up our step and autocast's. `mode` is for `torch.compile`, or `None` for eager code."""
    torch.compiler.reset()
    torch.backends.cudnn.benchmark = True  # The peer at its best. Both sides get its kernels.
    with torch.device("cuda"):
        model, loss_of = MODELS[name]()
    loss_of = torch.compile(loss_of, mode=mode) if mode else loss_of
    theirs = warmed_up(lambda: stock_step(copy.deepcopy(model).cuda(), loss_of, HALF))
    ours = warmed_up(lambda: our_step(copy.deepcopy(model).cuda(), loss_of, hw.Policy(HALF)))
    return [ours, theirs]


def fill_cache(name: str, mode: str) -> None:
    contenders(name, mode)
    gc.collect()
    torch.cuda.empty_cache()


def compile_ahead(jobs: list[tuple[str, str]]) -> None:
    """Fill Inductor's cache on disk from several processes, since one compiles on one core.

    A job that fails here compiles again when it is timed, and reports its error then.
    """
    free = torch.cuda.mem_get_info()[0]
    workers = min(len(jobs), free // ROOM, (os.cpu_count() or 1) // 2)
    if workers > 1:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            for job in jobs:
                pool.submit(fill_cache, *job)


def whole_step(name: str, mode: str | None) -> Iterator[Row]:
    ours, theirs = contenders(name, mode)
    work, peer = (f"{name}, compiled ({mode})", "compiled autocast") if mode else (name, "autocast")
    target = 0.95 if name != GPT2 else 1.1 if mode else 1.3
    yield work, peer, compare(ours[0], theirs[0], rounds=9), target
    if name == GPT2:
        yield f"{work}: peak memory", peer, theirs[1] / ours[1], 1 / 0.6


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Return a function that replays the step from a CUDA graph."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda step=step: graph.replay()  # The step holds the weights and their state.


def cuda_graphs() -> Iterator[Row]:
    with torch.device("cuda"):
        model, tokens = host.Decoder(256), torch.randint(64, (32, 24))

    def loss_of(model: torch.nn.Module) -> torch.Tensor:
        return F.cross_entropy(model(tokens), tokens)

    ours = captured(our_step(copy.deepcopy(model), loss_of, hw.Policy(HALF)))
    peers = {
        "autocast": stock_step(copy.deepcopy(model), loss_of, HALF),
        "autocast in a CUDA graph": captured(stock_step(model, loss_of, HALF, is_captured=True)),
    }
    for peer, step in peers.items():
        ratio = compare(queued(ours), queued(step))
        yield "recurrent decoder, 32 x 24 tokens, in a CUDA graph", peer, ratio, 0.95


def eight_bits() -> Iterator[Row]:
    """Forward and backward. A tiny embedding and head make the block a model's body."""
    with torch.device("cuda"):
        model, loss_of = eight_bit.wide_llama(4096, 1, (8, 2048), 64)

    def passes(model: torch.nn.Module, autocast: Callable) -> Callable[[], None]:
        loss, weights = autocast(loss_of), [*model.parameters()]
        return queued(lambda: torch.autograd.grad(loss(model), weights))

    theirs = passes(model, torch.autocast("cuda", HALF))
    for name, dtype in EIGHT_BITS.items():
        if has_arithmetic(torch.device("cuda"), dtype):
            policy = hw.Policy(HALF, products=name)
            ours = passes(hw.prepare(copy.deepcopy(model), policy=policy), hw.autocast(policy))
            work = f"4,096-wide Llama block, 8 x 2,048 tokens, {name} products"
            yield work, "autocast", compare(ours, theirs, rounds=5), 1.3


def in_trainer(name: str) -> Iterator[Row]:
    model, tokens = MODELS[GPT2]()[0], torch.randint(50_257, (16, 1024), device="cuda")
    ratio = trainers.ratio(trainers.TRAINERS[name], model, tokens)
    yield f"{GPT2}, in {name}", "its own bfloat16 mode", ratio, 0.95


Job = Callable[[], Iterator[Row]]


def each(job: Callable[..., Iterator[Row]], names: Iterable[str], *args: object) -> dict[str, Job]:
    return {name: functools.partial(job, name, *args) for name in names}


MODES = {"compiled_steps": "default", "reduce_overhead": "reduce-overhead"}
# Compiling takes most of the time, so it comes last.
PARTS: dict[str, dict[str, Job]] = {
    "whole_steps": each(whole_step, MODELS, None),
    **{
        job.__name__: {job.__name__: job}
        for job in (cuda_graphs, embedding, cross_entropy, norms, eight_bits)
    },
    "trainers": each(in_trainer, trainers.TRAINERS),
    "compiled_steps": each(whole_step, MODELS, MODES["compiled_steps"]),
    "reduce_overhead": each(whole_step, [SMALL_GPT2], MODES["reduce_overhead"]),
}


def rows(jobs: list[tuple[str, str]]) -> Iterator[Row]:
    """A job that raises, as for lack of memory, counts as a miss. The others still run."""
    to_compile = [(name, MODES[part]) for part, name in jobs if part in MODES]
    start = time.perf_counter()
    for part, name in jobs:
        gc.collect()
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        try:
            if part in MODES and to_compile:
                ahead, to_compile = to_compile, []
                compile_ahead(ahead)
            yield from PARTS[part][name]()
        except Exception as error:
            traceback.print_exc()
            yield f"{part}: {name} raised {type(error).__name__}", "", 0.0, 1.0
    print(f"\nIt took {time.perf_counter() - start:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--match", default="", help="run only the jobs with this in their name")
    options = parser.parse_args()
    jobs = [(part, name) for part in options.parts for name in PARTS[part]]
    if not (jobs := [job for job in jobs if options.match.lower() in job[1].lower()]):
        parser.error(f"no job in those parts has {options.match!r} in its name")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device, and a PyTorch built for it.")
    print(f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}\n")
    show(rows(jobs))
