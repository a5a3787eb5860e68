"""The demo's language model: plain PyTorch, with nothing in it about precision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_WIDTH = 32
LAYERS = 2


class Transformer(nn.Module):
    """A causal transformer whose output layer shares the word embedding."""

    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        # Stock half products are fastest on aligned rows. The spare words are never targets.
        self.words = nn.Embedding(-(-vocabulary // 64) * 64, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(width)
        for table in (self.words.weight, self.positions):
            nn.init.normal_(table, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.words(tokens) + self.positions[: tokens.shape[1]]
        return F.linear(self.norm(self.blocks(hidden)), self.words.weight)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.project(hidden).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)
