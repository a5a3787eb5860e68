"""A training step of eight models in bfloat16: time, peak memory, and the share of products."""

import argparse
import copy
import ctypes
import gc
import os
import platform
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from models import MODELS, Task
from steps import our_step, stock_step
from timing import Row, race, show, speed_up
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

import halfwise as hw
from halfwise._core import peak_bytes
from halfwise.ops import cpu_multiplies

Step = Callable[[], None]

# Without bfloat16 arithmetic, autocast is so slow that nobody would use it.
HAS_HALF = cpu_multiplies(torch.bfloat16)
STOCK, STOCK_TYPE = ("autocast", torch.bfloat16) if HAS_HALF else ("float32", torch.float32)
PEER = f"compiled {STOCK}"
# Name: the stock type or our weights, and whether the model and its loss are compiled.
CONTENDERS = {
    "float32": (torch.float32, False),
    STOCK: (STOCK_TYPE, False),
    PEER: (STOCK_TYPE, True),
    "halfwise": ("float32", False),
    "halfwise, master": ("master", False),
    "compiled halfwise": ("float32", True),
}
EAGER, MASTER, COMPILED = "halfwise", "halfwise, master", "compiled halfwise"
# Fused attention and recurrent kernels count whole, on both sides.
PRODUCTS = ("::mm", "::addmm", "::bmm", "::baddbmm", "linear", "convolution", "rnn", "attention")
OUR_PRODUCTS = ("_Attention", "_Direction", "_Product", "halfwise::product")


class Result(NamedTuple):
    seconds: dict[str, list[float]]
    megabytes: dict[str, float]
    shares: dict[str, float]
    first_seconds: dict[str, float]

    def ratio(self, ours: str, theirs: str = STOCK) -> float:
        return speed_up(self.seconds[ours], self.seconds[theirs])

    @property
    def best_peer(self) -> str:
        """Name the faster of eager and compiled stock PyTorch."""
        return PEER if PEER in self.seconds and self.ratio(PEER) > 1 else STOCK


def keep_freed_memory() -> None:
    """Give glibc its best setting for autocast, under which large tensors cost no page faults."""
    mallopt, trim_threshold, mmap_max = ctypes.CDLL("libc.so.6").mallopt, -1, -4
    mallopt(mmap_max, 0)
    mallopt(trim_threshold, -1)


def make_step(task: Task, name: str) -> Step:
    kind, is_compiled = CONTENDERS[name]
    model, loss_of = copy.deepcopy(task[0]), torch.compile(task[1]) if is_compiled else task[1]
    if isinstance(kind, torch.dtype):
        return stock_step(model, loss_of, kind)
    return our_step(model, loss_of, hw.Policy("bfloat16", weights=kind))


def held_bytes() -> int:
    gc.collect()
    kinds = torch.Tensor, torch.nn.Parameter
    tensors = [item for item in gc.get_objects() if type(item) in kinds and item.is_cpu]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def product_share(step: Step) -> float:
    with torch.autograd.profiler.profile() as profile:
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
    return sum(
        event.self_cpu_time_total / 1e6 / seconds
        for event in profile.key_averages()
        if event.key.startswith(OUR_PRODUCTS) or any(word in event.key for word in PRODUCTS)
    )


def processor_seconds(step: Step, cache: str) -> float:
    """Time a step that compiles, with the C++ compiler's share, and a cache of its own."""
    with temporary_cache_dir(cache), config.patch(compile_threads=1):
        start = sum(os.times()[:4])
        step()
        return sum(os.times()[:4]) - start


def measure(model: str, names: list[str], rounds: int, cache: str) -> Result:
    torch.manual_seed(0)
    torch.compiler.reset()
    task, steps, megabytes, first = MODELS[model](), {}, {}, {}
    for name in names:
        before = held_bytes()
        steps[name] = make_step(task, name)
        first[name] = processor_seconds(steps[name], f"{cache}/{model}/{[*CONTENDERS].index(name)}")
        held = held_bytes() - before
        megabytes[name] = (held + peak_bytes(steps[name], torch.device("cpu"))) / 1e6
    # Short steps are noisier, and cheaper to repeat.
    rounds *= 3 if race({"": steps[STOCK]}, 1, 0)[""][0] < 0.4 else 1
    seconds = race(steps, rounds, warm_up=1)
    return Result(seconds, megabytes, {name: product_share(steps[name]) for name in names}, first)


def table(title: str, names: list[str], rows: dict[str, list[str]]) -> None:
    print(f"| {title} |", *(f"{name} |" for name in names))
    print("|---|" + "--:|" * len(names))
    for model, cells in rows.items():
        print(f"| {model} |", *(f"{cell} |" for cell in cells))
    print(flush=True)


def report(threads: int, names: list[str], results: dict[str, Result]) -> None:
    ratios = {m: [r.ratio(name, r.best_peer) for name in names] for m, r in results.items()}
    ratios["geometric mean"] = [
        statistics.geometric_mean(column) for column in zip(*ratios.values(), strict=True)
    ]
    times = {
        m: f"{statistics.median(r.seconds[r.best_peer]) * 1e3:,.0f} ms" for m, r in results.items()
    }
    speeds = {m: [times.get(m, ""), *(f"{x:.2f}x" for x in row)] for m, row in ratios.items()}
    title = f"against {STOCK}, {threads} thread{'s' * (threads > 1)}"
    table(title, ["its step", *names], speeds)
    sizes = {model: [f"{r.megabytes[name]:,.0f}" for name in names] for model, r in results.items()}
    table(f"peak MB, beside {STOCK}", names, sizes)
    shares = {model: [f"{r.shares[name]:.0%}" for name in names] for model, r in results.items()}
    table("time in products", names, shares)
    if COMPILED in names:
        rows = {
            model: [
                *(f"{r.ratio(COMPILED, theirs):.2f}x" for theirs in (PEER, EAGER)),
                *(f"{r.first_seconds[name]:.0f} s" for name in (PEER, COMPILED)),
            ]
            for model, r in results.items()
        }
        columns = [f"against {PEER}", "against eager", f"{STOCK} compiles in", "halfwise in"]
        table(COMPILED, columns, rows)


def targets_with_faults(on: str, results: dict[str, Result]) -> Iterator[Row]:
    for model, ours, theirs, target in [
        ("distilgpt2", EAGER, "autocast", 1.2),
        ("distilgpt2", MASTER, "autocast", 1.55),
        ("distilgpt2", MASTER, PEER, 1.2),
        ("BERT", MASTER, "autocast", 1.25),
    ]:
        if model in results and {ours, theirs} <= results[model].seconds.keys():
            yield f"{model}, {ours}, {on}", theirs, results[model].ratio(ours, theirs), target
    if results.keys() == MODELS.keys() and all(MASTER in r.seconds for r in results.values()):
        mean = statistics.geometric_mean(result.ratio(MASTER) for result in results.values())
        yield f"geometric mean, {MASTER}, {on}", "autocast", mean, 1.25


def targets(on: str, results: dict[str, Result]) -> Iterator[Row]:
    for ours, theirs, target in [
        (EAGER, STOCK, 1.0),
        (COMPILED, PEER, 1.0),
        (COMPILED, EAGER, 0.95),
    ]:
        if ratios := [(r.ratio(ours, theirs), m) for m, r in results.items() if ours in r.seconds]:
            least, model = min(ratios)
            yield f"the slowest of {ours} ({model}), {on}", theirs, least, target
    if compiled := {model: r for model, r in results.items() if COMPILED in r.seconds}:
        if compiled.keys() == MODELS.keys():
            mean = statistics.geometric_mean(r.ratio(COMPILED, PEER) for r in compiled.values())
            yield f"geometric mean, {COMPILED}, {on}", PEER, mean, 1.2
        waits = [
            (r.first_seconds[PEER] / r.first_seconds[COMPILED], m) for m, r in compiled.items()
        ]
        least, model = min(waits)
        yield f"the slowest to compile ({model}), {on}", PEER, least, 1 / 1.3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", nargs="+", type=int, default=[2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--quick", action="store_true", help="leave out float32 and compiled code")
    parser.add_argument("--compiled", action="store_true", help="run only what compiled code races")
    parser.add_argument("--cache", help="keep compiled code in this folder, for another run")
    parser.add_argument("--page-faults", action="store_true", help="leave malloc as it comes")
    options = parser.parse_args()
    if not options.page_faults and platform.libc_ver()[0] == "glibc":
        keep_freed_memory()
    warnings.simplefilter("ignore", UserWarning)
    names = [STOCK, EAGER, MASTER] if options.quick else list(CONTENDERS)
    names = [STOCK, PEER, EAGER, COMPILED] if options.compiled else names
    if COMPILED in names:  # What the first compilation sets up is charged to neither side.
        torch.compile(torch.sin)(torch.ones(99, requires_grad=True)).sum().backward()
    rows: list[Row] = []
    for threads in options.threads:
        torch.set_num_threads(threads)
        with tempfile.TemporaryDirectory() as empty:
            cache = options.cache or empty
            results = {m: measure(m, names, options.rounds, cache) for m in options.models}
        report(threads, names, results)
        on = f"on {threads} thread{'s' * (threads > 1)}"
        rows += targets(on, results)
        if options.page_faults and HAS_HALF:
            rows += targets_with_faults(on, results)
    show(rows)
