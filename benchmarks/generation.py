"""Two pretrained language models in bfloat16: a generated token, and what training saves."""

import contextlib
import copy
import functools
import statistics
from collections.abc import Callable, Iterator

import torch
import transformers
from models import llama
from timing import Row, race, show, speed_up
from torch import nn

import halfwise as hw

MODELS = {"SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M", "distilgpt2": "distilbert/distilgpt2"}
PROMPT, TOKENS = 16, 32
Block = Callable[[], contextlib.AbstractContextManager]
autocast = functools.partial(torch.autocast, "cpu", torch.bfloat16)


def generate(model: nn.Module, block: Block, prompt: torch.Tensor) -> None:
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    with block():
        model.generate(prompt, do_sample=False, pad_token_id=0, **lengths)


def tokens() -> Iterator[Row]:
    for name, source in MODELS.items():
        # Two loads and no copy, since `from_pretrained` may leave the weights in a mapped file.
        stock, ours = (
            transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
            for _ in range(2)
        )
        run = functools.partial(generate, prompt=torch.randint(1000, (1, PROMPT)))
        contenders = {
            "autocast": functools.partial(run, stock, autocast),
            "halfwise": functools.partial(run, hw.prepare(ours), contextlib.nullcontext),
        }
        seconds = race(contenders, rounds=5, warm_up=1)
        each = statistics.median(seconds["autocast"]) / TOKENS * 1e3
        ratio = speed_up(seconds["halfwise"], seconds["autocast"])
        yield f"{name}, a token", f"autocast, {each:.1f} ms", ratio, 0.9


def saved_bytes(model: nn.Module, block: Block, loss_of: Callable) -> int:
    """Return the size of the distinct storages that a pass saves, apart from the weights'."""
    weights = {shape for w in model.parameters() for shape in (w.shape, w.shape[::-1])}
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape not in weights:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), block():
        loss_of(model)
    return sum(storages.values())


def activations() -> Iterator[Row]:
    model, loss_of = llama()
    ours, ids = hw.prepare(copy.deepcopy(model)), torch.randint(1000, (4, 128))
    for name, run in ("blocks", lambda m: m.model(ids, use_cache=False)), ("whole", loss_of):
        ratio = saved_bytes(model, autocast, run) / saved_bytes(ours, hw.autocast, run)
        yield f"Llama, {name}: saved activations", "autocast", ratio, 1 / 0.7


if __name__ == "__main__":
    torch.manual_seed(0)
    show(row for rows in (activations, tokens) for row in rows())
