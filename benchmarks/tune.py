"""Tuning google/flan-t5-small for float16. It downloads about 310 MB.

Usage: python benchmarks/tune.py

Every error is on prompts that the tuner did not see.
"""

import copy
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from prompts import SEEN
from torch import nn
from transformers import AutoTokenizer, T5ForConditionalGeneration

import halfwise as hw
from halfwise.policy._module_patterns import ModulePatterns

NAME = "google/flan-t5-small"
UNSEEN = [
    "Translate to French: a gentle breeze carried the smell of rain across the empty fields.",
    "def add(a, b): return a + b",
    "Summarise: the striker scored twice, but her team still lost the final on penalties.",
    "Yes.",
    "Why does water boil at a lower temperature on a mountain?",
    "Answer step by step: Ann has 3 apples and buys 4 more. How many does she have?",
    "Is this review positive or negative? The soup was cold and the waiter was rude.",
    "Write a sentence about a dog, a ball and a park.",
]
MOST_ERROR = 5e-3
LEAST_HALF = 0.85

tokenizer = AutoTokenizer.from_pretrained(NAME)
original = T5ForConditionalGeneration.from_pretrained(NAME).eval()


def generate(model: Any, prompts: list[str]) -> torch.Tensor:
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    return model.generate(**inputs, max_new_tokens=16, do_sample=False)


@functools.cache
def example(*prompts: str) -> dict[str, torch.Tensor]:
    """Return the prompts, with the float32 model's own answers for the decoder to read."""
    inputs = tokenizer(list(prompts), padding=True, return_tensors="pt")
    return {**inputs, "decoder_input_ids": generate(original, list(prompts))}


def check(model: nn.Module, policy: hw.Policy) -> tuple[float, int]:
    """Return the worst error of the logits, and how many prompts give float32's text."""
    errors, same = [], 0
    for prompt in UNSEEN:
        inputs = example(prompt)
        wanted = original(**inputs).logits.double()
        with hw.autocast(policy):
            got, text = model(**inputs).logits, generate(model, [prompt])
        errors.append((got - wanted).norm() / wanted.norm())
        same += torch.equal(text, inputs["decoder_input_ids"])
    return float(torch.stack(errors).max()), same


def half_shares(policy: hw.Policy) -> tuple[float, float]:
    """Return the share of parameters fit for half, and the share outside float32 modules."""
    # This mode narrows the matrices that the policy does not keep in float32.
    narrowing = policy.replace(dtype="bfloat16", weights="stochastic")
    stored = hw.prepare(copy.deepcopy(original), policy=narrowing)
    total = sum(weight.numel() for weight in original.parameters())
    half = sum(weight.numel() for weight in stored.parameters() if weight.dtype == torch.bfloat16)
    named = sum(
        weight.numel()
        for name, weight in original.named_parameters()
        if ModulePatterns(policy.modules).rule(name.rpartition(".")[0]) == "float32"
    )
    return half / total, 1 - named / total


def uses(source: nn.Module, policy: hw.Policy) -> Iterator[tuple[str, nn.Module]]:
    yield "autocast", source
    for weights in "float32", "master":
        model = hw.prepare(copy.deepcopy(source), policy=policy.replace(weights=weights))
        yield f"prepare, {weights} weights", model


@torch.no_grad()
def main() -> int:
    print("| policy | used through | logit error | same text | fit for half | not named float32 "
          "| seconds to tune |\n|---|---|---|---|---|---|---|")  # fmt: skip
    examples, has_missed, found = [example(*SEEN), example(SEEN[1])], False, {}
    for name, is_half, options in (
        ("untuned", False, None),
        ("tolerance 5e-3", False, {"tolerance": 5e-3}),
        ("default tolerance", False, {}),
        ("tolerance 5e-3, after `.half()`", True, {"tolerance": 5e-3}),
    ):
        source = copy.deepcopy(original).half() if is_half else original
        start = time.perf_counter()
        policy = hw.Policy("float16") if options is None else hw.tune(source, examples, **options)
        seconds = "" if options is None else f"{time.perf_counter() - start:.0f}"
        found[name], shares = policy, half_shares(policy)
        for use, model in uses(source, policy):
            error, same = check(model, policy)
            is_met = error <= MOST_ERROR and same == len(UNSEEN) and min(shares) >= LEAST_HALF
            is_missed = options is not None and not is_met
            has_missed |= is_missed
            cells = [name, use, f"{error:.1e}" + " MISSED" * is_missed, f"{same} of {len(UNSEEN)}"]
            cells += [*(f"{share:.1%}" for share in shares), seconds]
            print(f"| {' | '.join(cells)} |", flush=True)
    print("", *(f"- {name}: `{policy}`" for name, policy in found.items()), sep="\n")
    return int(has_missed)


if __name__ == "__main__":
    raise SystemExit(main())
