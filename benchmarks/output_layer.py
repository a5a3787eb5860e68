"""The output layer and loss that hold no logits, in bfloat16."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
import transformers
from steps import our_step, stock_step
from timing import Row, chosen, race, show, speed_up

import halfwise as hw
from halfwise._core import peak_bytes

TOKENS, WORDS, WIDTH = 8192, 65_536, 768
CPU = torch.device("cpu")


def unfused(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, weight), target)


def problem(tokens: int, ignored: float = 0.0) -> Callable[[Callable], None]:
    """Return a function that runs a loss, forward and backward, on a float32 weight."""
    hidden = torch.randn(tokens, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    weight = (torch.randn(WORDS, WIDTH) * 0.02).requires_grad_()
    target = torch.randint(WORDS, (tokens,)).masked_fill(torch.rand(tokens) < ignored, -100)

    def run(loss_of: Callable) -> None:
        with hw.autocast("bfloat16"):
            loss = loss_of(hidden, weight, target)
        loss.backward()
        hidden.grad = weight.grad = None

    return run


def extra_memory() -> Iterator[Row]:
    peak = peak_bytes(functools.partial(problem(TOKENS), hw.functional.linear_cross_entropy), CPU)
    # Any way of doing it needs the two gradients and the weight's half copy.
    extra = (peak - WIDTH * (2 * TOKENS + 6 * WORDS)) / 2**20
    logits = TOKENS * WORDS * 2 / 2**20
    work = f"{TOKENS:,} x {WORDS:,}: extra memory, {extra:.0f} MB"
    yield work, f"the half logits, {logits:,.0f} MB", logits / extra, round(logits / 300, 2)


def time() -> Iterator[Row]:
    for ignored, target in (0.0, 0.9), (0.85, 3.0):
        run = problem(TOKENS // 2, ignored)
        losses = {"fused": hw.functional.linear_cross_entropy, "unfused": unfused}
        seconds = race({name: functools.partial(run, f) for name, f in losses.items()}, 5, 1)
        work = f"{TOKENS // 2:,} x {WORDS:,}, {ignored:.0%} ignored: time"
        ratio = speed_up(seconds["fused"], seconds["unfused"])
        yield work, "halfwise's linear layer and cross-entropy", ratio, target


def two_steps(make_step: Callable, setting: object) -> None:
    """The second step has the optimizer's state."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    ids = torch.randint(model.config.vocab_size, (8, 512))
    step = make_step(model, lambda model: model(ids, labels=ids, use_cache=False).loss, setting)
    step()
    step()


def step_memory() -> Iterator[Row]:
    ours = peak_bytes(lambda: two_steps(our_step, hw.Policy(outputs="loss")), CPU) / 2**20
    theirs = peak_bytes(lambda: two_steps(stock_step, torch.bfloat16), CPU) / 2**20
    work = f"a step of distilgpt2's shape, 8 x 512 tokens: peak memory, {ours:,.0f} MB"
    yield work, f"autocast, {theirs:,.0f} MB", theirs / ours, round(1 / 0.6, 2)


if __name__ == "__main__":
    torch.manual_seed(0)
    show(row for part in chosen(extra_memory, time, step_memory) for row in part())
