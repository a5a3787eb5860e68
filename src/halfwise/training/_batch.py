"""Judging a batch: whether the gradients that wait for a step are fit to apply."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from halfwise import _torch, kernels
from halfwise._torch_distributed import local
from halfwise.training._scale import Scaler
from halfwise.training._tracker import Tracker


@dataclasses.dataclass(frozen=True)
class Norms:
    """The gradient norm of each weight that has a gradient; if sharded, of this rank's part."""

    weights: list[Tensor]
    values: Tensor

    @classmethod
    def of(cls, weights: Iterable[Tensor]) -> "Norms | None":
        pairs = [(weight, local(weight.grad)) for weight in weights if weight.grad is not None]
        grads = [g if g.layout == torch.strided else _torch.sparse_values(g) for _, g in pairs]
        return cls([weight for weight, _ in pairs], kernels.grad_norms(grads)) if pairs else None

    def are_finite(self) -> Tensor:
        return self.values.isfinite().all()


@dataclasses.dataclass(frozen=True)
class Verdict:
    """One optimizer's view of a batch. The figures are zero-dimensional, on the device."""

    is_good: Tensor
    loss_is_finite: Tensor
    scale: Tensor
    grad_norm: Tensor
    evidence: list[Norms]

    def culprits(self) -> list[Tensor]:
        """Return the weights whose gradients went wrong first. This waits for the device."""
        for norms in self.evidence:
            finite = norms.values.isfinite().tolist()
            if not all(finite):
                return [weight for weight, ok in zip(norms.weights, finite, strict=True) if not ok]
        return []


class Batch:
    """The backward passes since the last step. Optimizers that share it step or skip together."""

    def __init__(self) -> None:
        self.is_closed = False
        self.trackers: list[Tracker] = []
        self._scalers: list[Scaler] = []
        self._moves_scale = True
        self._scale: Tensor | None = None
        self._loss_is_finite: Tensor | None = None
        self._evidence: list[Norms] = []

    def add(self, scaler: Scaler, loss_is_finite: Tensor, norms: Norms | None) -> None:
        """Take note of a backward pass.

        Its norms are kept because `clip_grad_value_` would turn an overflow into a finite lie.
        """
        if scaler not in self._scalers:
            self._scalers.append(scaler)
        self._scale = scaler.value
        before = self._loss_is_finite
        self._loss_is_finite = loss_is_finite if before is None else loss_is_finite & before
        if norms is None:
            return
        last = self._evidence[-1] if self._evidence else None
        if last and [*map(id, last.weights)] == [*map(id, norms.weights)]:
            self._evidence[-1] = Norms(last.weights, last.values + norms.values)
        else:
            self._evidence.append(norms)

    def judge(self, norms: Norms, scaler: Scaler) -> Verdict:
        """Return the verdict for an optimizer whose gradients now have these norms."""
        device = norms.values.device
        is_good = norms.are_finite()
        for earlier in self._evidence:
            is_good = is_good & earlier.are_finite().to(device)
        known: Any = self._loss_is_finite
        loss_is_finite = torch.ones_like(is_good) if known is None else known.to(device)
        return Verdict(
            is_good & loss_is_finite,
            loss_is_finite,
            scaler.on(device) if self._scale is None else self._scale,
            torch.linalg.vector_norm(norms.values),
            [*self._evidence, norms],
        )

    def scalers(self, own: Scaler) -> list[Scaler]:
        """Return the scalers that this batch ran under, or else the optimizer's own."""
        return self._scalers or [own]

    def restart(self) -> None:
        """Forget a try that will be repeated, and what it did to running statistics."""
        self._evidence = []
        for tracker in self.trackers:
            tracker.undo()

    def spare_scale(self) -> None:
        """Keep this batch from changing the loss scale."""
        self._moves_scale = False

    def close(self, verdict: Verdict, scaler: Scaler) -> None:
        """Adjust the loss scales, once, and let the first verdict bind the other optimizers."""
        if not self.is_closed:
            self.is_closed = True
            self._evidence = verdict.evidence
            for each in self.scalers(scaler) if self._moves_scale else ():
                each.update(verdict.is_good, verdict.loss_is_finite & ~verdict.is_good)
