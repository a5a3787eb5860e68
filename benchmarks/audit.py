"""Auditing real models: what it finds, what it costs, and whether its memory grows.

It downloads distilgpt2, bert-base-uncased, microsoft/resnet-18 and google/flan-t5-small. It prints
the findings, or with the argument `cost` the costs.
"""

import contextlib
import functools
import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from timing import Row, compare, show
from torch import nn

import halfwise as hw

AUTOCAST = functools.partial(torch.autocast, "cpu", torch.bfloat16)
TEXTS = [
    "Water boils at a lower temperature on a mountain, because the air presses on it less.",
    "Translate to German: the house is small.",
    "Why is the sky blue?",
]


def tokens(name: str) -> dict[str, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def loaded(name: str) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    kinds: dict[str, Any] = {
        "distilgpt2": transformers.AutoModelForCausalLM,
        "bert-base-uncased": transformers.AutoModelForMaskedLM,
        "microsoft/resnet-18": transformers.AutoModelForImageClassification,
        "google/flan-t5-small": transformers.AutoModelForSeq2SeqLM,
    }
    images = {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.arange(4)}
    return kinds[name].from_pretrained(name), images if "resnet" in name else tokens(name)


def trainer(
    model: nn.Module, batch: dict[str, Any], block: Callable[[], Any]
) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)

    def step() -> None:
        optimizer.zero_grad()
        with block():
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()

    return step


def runs() -> Iterator[tuple[str, Callable[[], object], str | None]]:
    """Yield each run, with the start of the module that its first finding should name, if any."""
    for name in "distilgpt2", "bert-base-uncased", "microsoft/resnet-18":
        yield f"{name}, bfloat16 autocast step", trainer(*loaded(name), AUTOCAST), None
    for name in "bert-base-uncased", "microsoft/resnet-18", "google/flan-t5-small":
        culprit = "encoder." if "t5" in name else None
        model, batch = loaded(name)

        @torch.no_grad()
        def infer(model: nn.Module = model, batch: dict[str, Any] = batch) -> None:
            dtype = next(model.parameters()).dtype
            with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float32):
                model(**{k: v.to(dtype) if v.is_floating_point() else v for k, v in batch.items()})

        yield f"{name}, float16 autocast", infer, culprit
        model.half()
        yield f"{name}, `.half()`", infer, culprit


def findings() -> bool:
    print("| run | findings | the first |\n|---|---|---|")
    passed = True
    for name, run, culprit in runs():
        with hw.audit() as report:
            run()
        found = report.findings
        first = found and f"{found[0].kind} in `{found[0].module}`: {found[0].value or 0:,.0f}"
        is_met = bool(found) and found[0].module.startswith(culprit) if culprit else not found
        passed &= is_met
        print(f"| {name} | {len(found)} | {first or ''}{'' if is_met else ' MISSED'} |", flush=True)
    return passed


def resident() -> int:
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1])


def rows() -> Iterator[Row]:
    model, ids = loaded("distilgpt2")[0], torch.randint(50_257, (4, 128))
    batch = {"input_ids": ids, "labels": ids}
    plain, half = trainer(model, batch, contextlib.nullcontext), trainer(model, batch, hw.autocast)

    def audited() -> None:
        with hw.audit(model):
            half()

    yield "audited distilgpt2 step", "a float32 step", compare(audited, plain, rounds=3), 1 / 8
    sizes = []
    with hw.audit(model):
        for _ in range(10):
            half()
            sizes.append(resident())
    yield "memory after 10 audited steps", "after 3", sizes[2] / sizes[-1], 0.99


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    if sys.argv[1:] == ["cost"]:
        show(rows())
    sys.exit(not findings())
