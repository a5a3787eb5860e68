"""What a training step costs the host: models of full depth, with almost no arithmetic.

A GPU that waits for Python runs at about these ratios. Name some models to time only those.
"""

import copy
import math
import statistics
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers as tf
from models import Task, lstm
from steps import our_step, stock_step
from timing import compare
from torch import Tensor, nn

import halfwise as hw

MEAN_TARGET, WORST_TARGET = 0.8, 0.7
# The weights, and whether the loss is scaled. Not every CPU has float16 products.
COLUMNS = {"default": ("float32", False), "master": ("master", False), "scaled": ("float32", True)}
THIN = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def on_text(model: nn.Module) -> Task:
    tokens = torch.randint(64, (1, 4))
    return model, lambda model: model(tokens, labels=tokens).loss


def on_images(model: nn.Module) -> Task:
    images, classes = torch.randn(2, 3, 16, 16), torch.arange(2)
    return model, lambda model: model(images, labels=classes).loss


class Decoder(nn.Module):
    """Two recurrent cells and attention, called once for each token."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(64, width), nn.Linear(2 * width, 64)
        self.first, self.second = nn.LSTMCell(width, width), nn.GRUCell(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        memory, low, high, logits = self.words(tokens), None, None, []
        for word in memory.unbind(1):
            low = self.first(word, low)
            high = self.second(low[0], high)
            weights = (memory @ high[..., None]).softmax(1)
            logits.append(self.head(torch.cat([high, (weights * memory).sum(1)], 1)))
        return torch.stack(logits, 2)


def decoder() -> Task:
    tokens = torch.randint(64, (2, 24))
    return Decoder(), lambda model: F.cross_entropy(model(tokens), tokens)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(2, size), nn.SiLU(), nn.Conv2d(size, width, 3, padding=1))
            for size in (inputs, width)
        )
        self.time, self.skip = nn.Linear(width, width), nn.Conv2d(inputs, width, 1)
        self.norm, self.qkv = nn.GroupNorm(2, width), nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        x = self.skip(x) + self.second(self.first(x) + self.time(F.silu(time))[..., None, None])
        q, k, v = self.qkv(self.norm(x).flatten(2).mT)[:, None].chunk(3, -1)
        return x + F.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape)


class UNet(nn.Module):
    """A denoiser with three levels, and four blocks in each."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.enter, self.leave = nn.Conv2d(3, width, 1), nn.Conv2d(width, 3, 1)
        self.time = nn.Sequential(nn.Linear(8, width), nn.SiLU(), nn.Linear(width, width))
        self.down = nn.ModuleList(Block(width, width) for _ in range(6))
        self.up = nn.ModuleList(Block(2 * width, width) for _ in range(6))

    def forward(self, x: Tensor, step: Tensor) -> Tensor:
        angles = step[:, None] * torch.exp(-math.log(1e4) * torch.arange(4) / 4)
        x, time, skips = self.enter(x), self.time(torch.cat([angles.sin(), angles.cos()], 1)), []
        for number, block in enumerate(self.down):
            skips.append(x := block(F.avg_pool2d(x, 2) if number in (2, 4) else x, time))
        for number, block in enumerate(self.up):
            x = F.interpolate(x, scale_factor=2) if number in (2, 4) else x
            x = block(torch.cat([x, skips.pop()], 1), time)
        return self.leave(x)


def unet() -> Task:
    images, noise, steps = *torch.randn(2, 2, 3, 8, 8), torch.tensor([10, 900])
    return UNet(), lambda model: F.mse_loss(model(images + noise, steps), noise)


def t5() -> Task:
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "decoder_start_token_id": 0}
    return on_text(tf.T5ForConditionalGeneration(tf.T5Config(vocab_size=64, **sizes)))


def resnet() -> Task:
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4)
    return on_images(tf.ResNetForImageClassification(config))


MODELS: dict[str, Callable[[], Task]] = {
    "Llama": lambda: on_text(
        tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=64, num_hidden_layers=12, **THIN))
    ),
    "BERT": lambda: on_text(tf.BertForMaskedLM(tf.BertConfig(vocab_size=64, **THIN))),
    "GPT-2": lambda: on_text(
        tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_head=2))
    ),
    "T5": t5,
    "ViT": lambda: on_images(
        tf.ViTForImageClassification(tf.ViTConfig(image_size=16, patch_size=8, **THIN))
    ),
    "ResNet-50": resnet,
    "U-Net": unet,
    "LSTM": lambda: lstm(batch=2, length=8, width=8, words=64),
    "cells": decoder,
}


def ratio(task: Task, weights: str, scales: bool) -> float:
    model, loss_of = task
    policy = hw.Policy("bfloat16", weights=weights)
    ours = our_step(copy.deepcopy(model).train(), loss_of, policy, scales)
    return compare(
        ours, stock_step(copy.deepcopy(model).train(), loss_of, policy.dtype, scales), 41
    )


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| model |", " | ".join(COLUMNS), "|\n|---|--:|--:|--:|")
    found = []
    for name in sys.argv[1:] or MODELS:
        task = MODELS[name]()
        found += (row := [ratio(task, *column) for column in COLUMNS.values()])
        print(f"| {name} |", *(f"{value:.2f}x |" for value in row), flush=True)
    mean, worst = statistics.geometric_mean(found), min(found)
    means = (statistics.geometric_mean(found[i :: len(COLUMNS)]) for i in range(len(COLUMNS)))
    print("| geometric mean |", *(f"{value:.2f}x |" for value in means))
    print(f"\nmean of all {mean:.2f}x, target {MEAN_TARGET}x")
    print(f"worst {worst:.2f}x, target {WORST_TARGET}x")
    raise SystemExit(int(mean < MEAN_TARGET or worst < WORST_TARGET))


if __name__ == "__main__":
    main()
