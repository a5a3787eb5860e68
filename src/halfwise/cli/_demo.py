"""`halfwise demo`."""

import re
import time
from collections.abc import Callable, Iterator

import torch
from rich import box
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from halfwise import Policy, kernels
from halfwise._core import type_name
from halfwise.cli._corpus import CONTEXT, Corpus
from halfwise.cli._hardware import device_name, has_arithmetic
from halfwise.cli._model import LAYERS
from halfwise.cli._race import UNTIMED_STEPS, Result, race
from halfwise.cli._terminal import InputError, console, print_rows, print_wrapped
from halfwise.cli._training import HalfwiseRun, Recipe, Run, StockRun
from halfwise.ops import cpu_multiplies
from halfwise.policy import choose

# Each run's time, since stock half products can be dozens of times slower than float32.
SECONDS = 25.0
FEWEST_STEPS = UNTIMED_STEPS + 1


def choose_device(name: str | None) -> torch.device:
    """Return the device that `name` spells, or the best one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", name.strip().lower())
    if match is None:
        raise ValueError(f"Unknown device {name!r}. Choose from cpu, cuda or cuda:N.")
    if match[0] == "cpu":
        return torch.device("cpu")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise ValueError(
            f"There is no {match[0]}: PyTorch's GPU count is {count}. Use --device cpu."
        )
    return torch.device("cuda", index)


def choose_policy(dtype: str | None, weights: str, device: torch.device) -> Policy:
    """Return halfwise's policy. The default type is bfloat16, unless a GPU lacks it."""
    if dtype is None:
        is_old = device.type == "cuda" and not has_arithmetic(device, torch.bfloat16)
        dtype = "float16" if is_old else "bfloat16"
    return Policy(choose("dtype", dtype, ("bfloat16", "float16")), weights=weights)


def run(corpus: Corpus, recipe: Recipe, policy: Policy, seconds: float | None) -> None:
    """Train three ways, with progress on standard error, and print the comparison."""
    print_rows([*_heading(corpus, recipe, policy), ("", "")])
    starters: dict[str, Callable[[], Run]] = {
        "float32": lambda: StockRun(corpus, recipe),
        "torch.autocast": lambda: StockRun(corpus, recipe, policy.dtype),
        "halfwise": lambda: HalfwiseRun(corpus, recipe, policy),
    }
    try:
        results = _race_with_bars(starters, recipe, seconds)
    except torch.OutOfMemoryError:
        raise InputError(
            "The GPU is out of memory. Lower --width or --batch-size, or use --device cpu."
        ) from None
    console().print("", _table(results), "")
    for note in _notes(results, recipe, policy):
        print_wrapped(note)


def _heading(corpus: Corpus, recipe: Recipe, policy: Policy) -> Iterator[tuple[str, str]]:
    tokens = len(corpus.training) + len(corpus.held_out)
    yield "Text", f"{corpus.name}: {tokens:,} tokens, vocabulary of {corpus.vocabulary:,}"
    yield (
        "Model",
        f"{LAYERS}-layer transformer of width {recipe.width}; "
        f"{recipe.steps:,} steps of {recipe.batch_size} x {CONTEXT} tokens",
    )
    device = device_name(recipe.device)
    if recipe.device.type == "cpu":
        threads = torch.get_num_threads()
        device += f", {threads} thread{'s' * (threads > 1)}, {kernels.active()} kernels"
    yield "Device", device
    yield "Precision", f"{type_name(policy.dtype)}; halfwise has weights={policy.weights!r}"


def _race_with_bars(
    starters: dict[str, Callable[[], Run]], recipe: Recipe, seconds: float | None
) -> list[Result]:
    bars = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn(f"{{task.fields[steps]}}/{recipe.steps} steps", justify="right"),
        TimeRemainingColumn(compact=True),
        console=console(stderr=True),
        auto_refresh=False,  # Its thread would take time from the steps being measured.
    )
    tasks = {name: bars.add_task(name, total=1, steps=0) for name in starters}
    drawn = 0.0

    def on_step(name: str, steps: int, share: float) -> None:
        nonlocal drawn
        bars.update(tasks[name], completed=min(share, 1), steps=steps)
        if time.monotonic() - drawn > 0.2:
            bars.refresh()
            drawn = time.monotonic()

    with bars:
        return race(starters, recipe, seconds, on_step)


def _table(results: list[Result]) -> Table:
    columns = {"steps": [f"{r.steps:,}" for r in results]}
    columns["held-out loss"] = [f"{r.loss:.3f}" for r in results]
    if len(steps := {r.steps for r in results}) > 1:
        columns[f"at step {min(steps)}"] = [f"{r.common_loss:.3f}" for r in results]
    columns["tokens/s"] = [f"{r.tokens_per_second:,.0f}" for r in results]
    columns["peak memory"] = [f"{r.peak_bytes / 2**20:,.1f} MiB" for r in results]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(overflow="fold")
    for title in columns:
        table.add_column(title, justify="right", overflow="fold")
    for result, *cells in zip(results, *columns.values(), strict=True):
        table.add_row(result.name, *cells)
    return table


def _notes(results: list[Result], recipe: Recipe, policy: Policy) -> Iterator[str]:
    float32, autocast, ours = results
    yield from (
        f"Against {other.name}, halfwise ran at "
        f"{ours.tokens_per_second / other.tokens_per_second:.2f}x the speed in "
        f"{ours.peak_bytes / other.peak_bytes:.2f}x the memory."
        for other in (autocast, float32)
    )
    if late := [r.name for r in results if r.steps < recipe.steps]:
        fewest = min(r.steps for r in results)
        yield (
            f"Time ran out for {', '.join(late)}, so compare losses at step {fewest}. "
            f"Pass --steps {recipe.steps} to wait for every step."
        )
    if skips := [f"{r.name} {r.skipped_steps}" for r in results if r.skipped_steps]:
        yield f"Steps skipped after an overflow: {', '.join(skips)}."
    name = type_name(policy.dtype)
    if recipe.device.type == "cpu" and not has_arithmetic(recipe.device, policy.dtype):
        how = ", and halfwise converts to float32 and back for each product"
        yield (
            f"This CPU has no {name} arithmetic, so expect float32 to be fastest: "
            f"torch.autocast emulates {name}{'' if cpu_multiplies(policy.dtype) else how}."
        )
    elif recipe.device.type == "cuda" and recipe.width < 1024:
        yield (
            "A model this small leaves a GPU waiting for Python, which hides what half precision "
            "gains. Try --width 1024 --batch-size 256, with a long --text."
        )
    elif recipe.width < 512 and ours.tokens_per_second < float32.tokens_per_second:
        yield "In a model this small, casts can cost more than half products save. Try --width 512."
