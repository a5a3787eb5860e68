"""Training runs that share their initial weights, batches, schedule and clipping."""

import abc
import dataclasses
import math
from typing import final

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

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


class Run(abc.ABC):
    """A model in training."""

    def __init__(self, corpus: Corpus, recipe: Recipe) -> None:
        self.corpus, self.recipe = corpus, recipe
        self.steps = 0
        self.model = self._new_model()
        self.optimizer: optim.Optimizer = optim.AdamW(self.model.parameters(), fused=True)
        self._order = torch.Generator().manual_seed(0)

    def step(self) -> None:
        """Train on the next batch."""
        passages = self.corpus.training.unfold(0, CONTEXT + 1, 1)
        chosen = torch.randint(len(passages), (self.recipe.batch_size,), generator=self._order)
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate(self.steps)
        self.optimizer.zero_grad()
        self._learn(passages[chosen].to(self.recipe.device))
        self.steps += 1

    def skipped_steps(self) -> int:
        """Return how many steps overflowed and changed nothing."""
        state = self.optimizer.state.get(self.model.positions, {})
        return self.steps - int(state.get("step", 0))

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """Return the loss on unseen text. Every run's weights are judged alike, in float32."""
        judge = self._new_model()
        judge.load_state_dict(float32_state_dict(self.model))
        passages = self.corpus.held_out.unfold(0, CONTEXT + 1, CONTEXT).to(self.recipe.device)
        total = sum(_loss(judge, part).item() * len(part) for part in passages.split(16))
        return total / len(passages)

    def _new_model(self) -> Transformer:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = Transformer(self.corpus.vocabulary, CONTEXT, self.recipe.width)
        return model.to(self.recipe.device)

    @abc.abstractmethod
    def _learn(self, batch: Tensor) -> None: ...


@final
class StockRun(Run):
    """PyTorch alone: float32, or `torch.autocast` with a `GradScaler` for float16."""

    def __init__(self, corpus: Corpus, recipe: Recipe, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(corpus, recipe)
        self._dtype = None if dtype == torch.float32 else dtype
        self._scaler = torch.amp.GradScaler(recipe.device.type, enabled=dtype == torch.float16)

    def _learn(self, batch: Tensor) -> None:
        with torch.autocast(batch.device.type, self._dtype, enabled=self._dtype is not None):
            loss = _loss(self.model, batch)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRAD_NORM, foreach=True)
        self._scaler.step(self.optimizer)
        self._scaler.update()


@final
class HalfwiseRun(Run):
    """The same training under a halfwise policy."""

    def __init__(self, corpus: Corpus, recipe: Recipe, policy: hw.Policy) -> None:
        super().__init__(corpus, recipe)
        self._policy = policy
        _, self._prepared = hw.prepare(
            self.model, self.optimizer, policy=policy, max_grad_norm=_MAX_GRAD_NORM
        )
        self.optimizer = self._prepared

    def _learn(self, batch: Tensor) -> None:
        with hw.autocast(self._policy):
            loss = _loss(self.model, batch)
        self._prepared.backward(loss)
        self._prepared.step()


def _loss(model: nn.Module, passages: Tensor) -> Tensor:
    return F.cross_entropy(model(passages[:, :-1]).flatten(0, 1), passages[:, 1:].flatten())
