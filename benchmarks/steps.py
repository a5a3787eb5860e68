"""Whole training steps, against `torch.autocast` with clipping and fused AdamW."""

import copy
import multiprocessing
import resource
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from models import Loss, gpt2
from timing import Part, Row, chosen, compare, show
from torch import nn

import halfwise as hw
from halfwise._core import peak_bytes


def stock_step(
    model: nn.Module,
    loss_of: Loss,
    dtype: torch.dtype,
    scales: bool = False,
    is_captured: bool = False,
) -> Callable[[], None]:
    device = next(model.parameters()).device.type
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=is_captured)
    scaler = torch.amp.GradScaler(device, 1024.0, enabled=scales or dtype == torch.float16)

    def step() -> None:
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def our_step(
    model: nn.Module, loss_of: Loss, policy: hw.Policy, scales: bool = False
) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    scale = hw.training.LossScale(initial=1024) if scales or policy.dtype == torch.float16 else None
    model, optimizer = hw.prepare(
        model, optimizer, policy=policy, max_grad_norm=1.0, loss_scale=scale
    )

    def step() -> None:
        with hw.autocast(policy):
            loss = loss_of(model)
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        assert not loss.is_cpu or optimizer.last_step.applied, "A skipped step would look fast."

    return step


def distilgpt2(contender: str, is_copied: bool = False) -> Callable[[], None]:
    model, loss_of = gpt2()
    model = copy.deepcopy(model) if is_copied else model
    if contender == "autocast":
        return stock_step(model, loss_of, torch.bfloat16)
    return our_step(model, loss_of, hw.Policy("bfloat16", weights=contender))


def train(contender: str, is_copied: bool = False) -> None:
    step = distilgpt2(contender, is_copied)
    for _ in range(3):
        step()


def peak_resident(contender: str) -> int:
    train(contender)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_tensors(contender: str) -> int:
    # Loaded weights are a mapped file, which the allocator would not count.
    return peak_bytes(lambda: train(contender, is_copied=True), torch.device("cpu"))


def memory() -> Iterator[Row]:
    # The processes come from a small server, because a child inherits its parent's peak.
    context = multiprocessing.get_context("forkserver")
    for measure, what, target in [
        (peak_tensors, "peak tensor memory", 1 / 0.8),
        (peak_resident, "peak resident size, with libraries", None),
    ]:
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            ours, theirs = pool.map(measure, ["stochastic", "autocast"])
        yield f"distilgpt2, stochastic weights: {what}", "autocast", theirs / ours, target


def mlp() -> Iterator[Row]:
    model = nn.Sequential(
        nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )
    x, y = torch.randn(256, 784), torch.randint(10, (256,))

    def loss_of(model: nn.Module) -> torch.Tensor:
        return F.cross_entropy(model(x), y)

    theirs = stock_step(copy.deepcopy(model), loss_of, torch.float16)
    ratio = compare(our_step(model, loss_of, hw.Policy("float16")), theirs, rounds=5)
    has_arithmetic = torch.ops.mkldnn._is_mkldnn_fp16_supported()
    yield "float16 MLP step", "float16 autocast", ratio, None if has_arithmetic else 8.0


def rows(parts: Iterable[Part] = (memory, mlp)) -> Iterator[Row]:
    torch.manual_seed(0)
    for benchmark in parts:
        yield from benchmark()


if __name__ == "__main__":
    show(rows(chosen(memory, mlp)))
