"""How far three pretrained models are from float32 in bfloat16, beside `torch.autocast`."""

import contextlib
import copy
import pydoc_data.topics
import statistics
from collections.abc import Iterator

import torch
import torch.nn.functional as F
import transformers as tf
from torch import Tensor, nn

import halfwise as hw

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", tf.AutoModelForCausalLM),
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", tf.AutoModelForCausalLM),
    "DistilBERT": ("distilbert/distilbert-base-uncased", tf.AutoModelForMaskedLM),
}
POLICIES = {"default": hw.Policy(), '`outputs="float32"`': hw.Policy(outputs="float32")}
BATCHES = 8


def predictions_and_gradient(model: nn.Module, tokens: Tensor, block) -> tuple[Tensor, Tensor]:
    with block:
        output = model(tokens, labels=tokens)
    grads = torch.autograd.grad(output.loss, [*model.parameters()])
    return output.logits.detach().double().log_softmax(-1), torch.cat([g.flatten() for g in grads])


def errors(name: str, kind, policies=POLICIES) -> Iterator[tuple[str, list[float]]]:
    """Yield each side's KL divergence and gradient error, as geometric means over the batches."""
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    text = pydoc_data.topics.topics["objects"] + pydoc_data.topics.topics["assignment"]
    tokens = tf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    sides = {"autocast": (model, torch.autocast("cpu", torch.bfloat16))}
    for label, policy in policies.items():
        sides[label] = hw.prepare(copy.deepcopy(model), policy=policy), hw.autocast(policy)
    found = {label: [] for label in sides}
    for batch in tokens[0, : BATCHES * 128].view(BATCHES, 2, 64):
        wanted, true = predictions_and_gradient(model, batch, contextlib.nullcontext())
        for label, (each, block) in sides.items():
            got, grad = predictions_and_gradient(each, batch, block)
            divergence = F.kl_div(got, wanted, reduction="sum", log_target=True) / batch.numel()
            lost = (grad - true).square().sum() / true.square().sum()
            found[label].append((divergence.item(), lost.sqrt().item()))
    for label, rows in found.items():
        yield label, [*map(statistics.geometric_mean, zip(*rows, strict=True))]


def main() -> None:
    tf.logging.disable_progress_bar()
    tf.logging.set_verbosity_error()
    print("| model | autocast |", " | ".join(POLICIES), "|\n|---|--:|--:|--:|")
    for title, source in MODELS.items():
        (_, theirs), *ours = errors(*source)
        gains = [
            ", ".join(f"{a / b:.2f}x" for a, b in zip(theirs, row, strict=True)) for _, row in ours
        ]
        print(f"| {title} | {theirs[0]:.1e}, {theirs[1]:.1e} |", " | ".join(gains), "|", flush=True)


if __name__ == "__main__":
    main()
