"""Training the demo's model. All runs share their first weights, batches and schedule."""

import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import Tensor, optim

import halfwise as hw
from halfwise.cli._corpus import CONTEXT, Corpus
from halfwise.cli._model import HEAD_WIDTH, Transformer
from halfwise.training import float32_state_dict

_MAX_GRAD_NORM = 1.0


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What every run has in common, besides the text."""

    steps: int = 300
    width: int = 128
    batch_size: int = 8
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))

    def __post_init__(self) -> None:
        if self.width % HEAD_WIDTH:
            raise ValueError(f"The width must be a multiple of {HEAD_WIDTH}, not {self.width}.")

    def learning_rate(self, step: int) -> float:
        """Rise for a tenth of the run, then fall along a cosine."""
        rise = min(1.0, 10 * (step + 1) / self.steps)
        fall = (1 + math.cos(math.pi * step / self.steps)) / 2
        return 0.25 / self.width * rise * fall


class Run:
    """A model in training. Under a float32 policy it has stock PyTorch's bits."""

    def __init__(self, corpus: Corpus, recipe: Recipe, policy: hw.Policy) -> None:
        self.corpus, self.recipe, self._policy = corpus, recipe, policy
        self.steps = 0
        model = self._new_model()
        self._model, self._optimizer = hw.prepare(
            model,
            optim.AdamW(model.parameters(), fused=True),
            policy=policy,
            max_grad_norm=_MAX_GRAD_NORM,
        )
        self._order = torch.Generator().manual_seed(0)

    def next_batch(self) -> Tensor:
        """Return passages that are one word longer than the context."""
        passages = self.corpus.training.unfold(0, CONTEXT + 1, 1)
        chosen = torch.randint(len(passages), (self.recipe.batch_size,), generator=self._order)
        return passages[chosen].to(self.recipe.device)

    def step(self) -> None:
        """Train on the next batch."""
        batch = self.next_batch()
        for group in self._optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate(self.steps)
        self._optimizer.zero_grad()
        with hw.autocast(self._policy):
            loss = word_loss(self._model(batch[:, :-1]), batch[:, 1:])
        self._optimizer.backward(loss)
        self._optimizer.step()
        self.steps += 1

    def plain_model(self) -> Transformer:
        """Return a float32 copy of the model, with no policy."""
        model = self._new_model()
        model.load_state_dict(float32_state_dict(self._model))
        return model

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """Return the loss on unseen text. Every run's weights are judged alike, in float32."""
        judge = self.plain_model()
        passages = self.corpus.held_out.unfold(0, CONTEXT + 1, CONTEXT).to(self.recipe.device)
        total = sum(
            word_loss(judge(p[:, :-1]), p[:, 1:]).item() * len(p) for p in passages.split(16)
        )
        return total / len(passages)

    def _new_model(self) -> Transformer:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = Transformer(self.corpus.vocabulary, CONTEXT, self.recipe.width)
        return model.to(self.recipe.device)


def word_loss(logits: Tensor, words: Tensor) -> Tensor:
    """Return the mean cross-entropy of the words that came next."""
    return F.cross_entropy(logits.flatten(0, 1), words.flatten())
