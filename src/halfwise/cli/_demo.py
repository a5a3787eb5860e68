"""`halfwise demo`."""

import re
import time
from collections.abc import Iterator

import torch

from halfwise import Policy, compare
from halfwise._core import has_arithmetic, progress_bar, type_name
from halfwise.cli._corpus import CONTEXT, Corpus
from halfwise.cli._model import LAYERS
from halfwise.cli._terminal import InputError, print_wrapped
from halfwise.cli._training import Recipe, Run, word_loss
from halfwise.policy import choose

# Training stops after this long, unless the user has named a number of steps.
SECONDS = 15.0
_EXAMPLES = 4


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


def choose_policies(dtype: str | None, weights: str | None, device: torch.device) -> list[Policy]:
    """Return a type's plain policy, and then the one to train under, if that is another.

    The default type is bfloat16, unless a GPU lacks it.
    """
    if dtype is None:
        is_old = device.type == "cuda" and not has_arithmetic(device, torch.bfloat16)
        dtype = "float16" if is_old else "bfloat16"
    plain = Policy(choose("dtype", dtype, ("bfloat16", "float16")))
    return [
        *dict.fromkeys([plain, plain.replace(weights="master" if weights is None else weights)])
    ]


def run(
    corpus: Corpus, recipe: Recipe, policy: Policy, rivals: list[Policy] | None, is_timed: bool
) -> None:
    """Train under `policy`, so that the weights are realistic, and then compare the rivals."""
    _print_heading(corpus, recipe)
    try:
        training = Run(corpus, recipe, policy)
        before = training.held_out_loss()
        _train(training, SECONDS if is_timed else None)
        print_wrapped(
            f"{training.steps:,} steps in {type_name(policy.dtype)} took the held-out loss from "
            f"{before:.3f} to {training.held_out_loss():.3f}",
            "Training  ",
        )
        batches = [training.next_batch() for _ in range(_EXAMPLES)]
        comparison = compare(
            training.plain_model(),
            [(batch[:, :-1],) for batch in batches],
            policies=rivals,
            loss=word_loss,
            targets=[batch[:, 1:] for batch in batches],
        )
    except torch.OutOfMemoryError:
        raise InputError(
            "The GPU is out of memory. Lower --width or --batch-size, or use --device cpu."
        ) from None
    print(f"\n{comparison}\n")
    for hint in _hints(recipe, policy, comparison.recommended is comparison.rows[0]):
        print_wrapped(hint)


def _print_heading(corpus: Corpus, recipe: Recipe) -> None:
    tokens = len(corpus.training) + len(corpus.held_out)
    text = f"{corpus.name}: {tokens:,} tokens, vocabulary of {corpus.vocabulary:,}"
    model = f"{LAYERS}-layer transformer of width {recipe.width}"
    print_wrapped(text, "Text      ")
    print_wrapped(f"{model}, on batches of {recipe.batch_size} x {CONTEXT} tokens", "Model     ")


def _train(training: Run, seconds: float | None) -> None:
    started, share = time.monotonic(), 0.0
    with progress_bar(True) as show:
        while share < 1:
            show("training", share)
            training.step()
            of_time = (time.monotonic() - started) / seconds if seconds else 0.0
            share = max(training.steps / training.recipe.steps, of_time)


def _hints(recipe: Recipe, policy: Policy, float32_won: bool) -> Iterator[str]:
    if recipe.device.type == "cuda" and recipe.width < 1024:
        yield (
            "A model this small leaves a GPU waiting for Python, which hides what half precision "
            "gains. Try --width 1024 --batch-size 256, with a long --text."
        )
    elif float32_won and recipe.width < 512 and has_arithmetic(recipe.device, policy.dtype):
        yield "In a model this small, casts can cost more than half products save. Try --width 512."
    yield "For your own model: print(hw.compare(model, [(x,)], loss=loss, targets=[y]))"
