"""Judging a batch: whether the gradients that wait for a step are fit to apply."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwise._compat import torch_tensors
from halfwise._compat.torch_distributed import local
from halfwise._core import is_capturing
from halfwise.kernels.norms import grad_norms, known_norms
from halfwise.kernels.verdict import Summary, summarise
from halfwise.training._buffers import Change, known, undo
from halfwise.training._loss_scale import Scaler


@dataclasses.dataclass(frozen=True)
class Norms:
    """The norms of some weights' gradients; if sharded, of this rank's part."""

    weights: Sequence[Any]  # `None` stands for an intermediate tensor.
    values: Tensor

    @classmethod
    def of(cls, weights: Iterable[Tensor]) -> "Norms | None":
        """Return the norms of those that have a gradient."""
        weights = [weight for weight in weights if weight.grad is not None]
        return cls.of_gradients(weights, [w.grad for w in weights]) if weights else None  # type: ignore[misc]

    @classmethod
    def of_gradients(cls, weights: Sequence[Any], grads: Sequence[Tensor]) -> "Norms":
        if (values := known_norms(grads)) is None:
            parts = map(local, grads)
            dense = [
                g if g.layout == torch.strided else torch_tensors.sparse_values(g) for g in parts
            ]
            values = grad_norms(dense)
        return cls(weights, values)

    def are_finite(self) -> Tensor:
        return _are_finite(self.values)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """One optimizer's view of a batch. The figures are zero-dimensional, on the device."""

    is_good: Tensor
    loss_is_finite: Tensor
    scale: Tensor
    grad_norm: Tensor
    evidence: list[Norms]
    summary: Summary | None = None  # From the GPU's kernel, if that gave this verdict.

    def figures(self) -> Tensor:
        """Return the four figures, in order."""
        if self.summary is not None:
            return self.summary.figures
        parts = self.is_good, self.loss_is_finite, self.scale, self.grad_norm
        return torch.stack([part.to(self.grad_norm) for part in parts])

    def culprits(self) -> list[Any]:
        """Return the weights whose gradients went wrong first. This waits for the device."""
        for norms in self.evidence:
            finite = norms.values.isfinite().tolist()
            if not all(finite):
                return [weight for weight, ok in zip(norms.weights, finite, strict=True) if not ok]
        return []


def _are_finite(norms: Tensor) -> Tensor:
    """No norm is negative, so this does what `isfinite` does, in half the launches."""
    return (norms < torch.inf).all()


class Batch:
    """The backward passes since the last step. Optimizers that share it step or skip together."""

    def __init__(self) -> None:
        self.is_closed = False
        # Whether it began in a CUDA graph's capture. Its tensors then hold nothing until a replay.
        self.is_captured = is_capturing()
        # What its forward passes did, to which models, and on which ranks.
        self.changes: list[Change] = []
        self.trackers: dict[Any, None] = {}
        self.groups: dict[Any, None] = {}
        self.scalers: dict[Scaler, None] = {}
        self.moves_scale = True
        self.has_unscaled_float16 = False
        # Whether it trains weights that no prepared optimizer holds.
        self.has_strays = False
        # Whether DDP has averaged every gradient so far.
        self.is_averaged = False
        # How many backward passes have yet to unscale. One that Ctrl-C cut short never does.
        self.scaled_passes = 0
        self._scale: Tensor | None = None
        self._loss_is_finite: Tensor | None = None
        self._evidence: dict[tuple[int, ...], Norms] = {}

    def add(self, scaler: Scaler, loss_is_finite: Tensor) -> None:
        """Take note of a backward pass."""
        self.scalers[scaler], self._scale = None, scaler.now()
        before = self._loss_is_finite
        self._loss_is_finite = loss_is_finite if before is None else loss_is_finite & before

    def add_evidence(self, norms: Norms | None) -> None:
        """Keep these norms, because `clip_grad_value_` would turn an overflow into a finite lie."""
        if norms is not None:
            key = tuple(map(id, norms.weights))
            if earlier := self._evidence.get(key):
                norms = Norms(norms.weights, earlier.values.to(norms.values) + norms.values)
            self._evidence[key] = norms

    def judge(self, norms: Norms | None, scaler: Scaler, limit: float | None = None) -> Verdict:
        """Return the verdict for an optimizer whose gradients now have these norms.

        `limit` is the norm that it will clip to.
        """
        norms = norms or Norms([], scaler.value.new_zeros(0))
        device = norms.values.device
        evidence = [*self._evidence.values(), norms]
        values = [
            each.values.to(norms.values) if each is not norms else each.values for each in evidence
        ]
        joined = torch.cat(values) if self._evidence else norms.values
        if self._loss_is_finite is None or self.scaled_passes:
            loss_is_finite = joined.new_full((), not self.scaled_passes, dtype=torch.bool)
        else:
            loss_is_finite = self._loss_is_finite.to(device)
        scale = scaler.now(device) if self._scale is None else self._scale
        facts = norms.values, joined, loss_is_finite, scale
        if not joined.is_cpu and (summary := summarise(*facts, limit or 1.0)):
            norm = summary.figures[3]
            return Verdict(summary.is_good, loss_is_finite, scale, norm, evidence, summary)
        norm = torch.linalg.vector_norm(norms.values)
        return Verdict(_are_finite(joined) & loss_is_finite, loss_is_finite, scale, norm, evidence)

    def restart(self, changes_before: int) -> None:
        """Forget a try that will be repeated, and what it did to running statistics."""
        self._evidence = {}
        undo(self.changes[changes_before:])
        del self.changes[changes_before:]

    def close(self, verdict: Verdict) -> None:
        """Adjust the loss scales and undo a bad batch. The verdict binds the other optimizers."""
        changes, self.changes = self.changes, []
        undo(changes, known(verdict.is_good))
        for tracker in self.trackers:
            tracker.large_buffers.clear()
        if not self.is_closed:
            self.is_closed = True
            self.add_evidence(verdict.evidence[-1])
            for scaler in self.scalers if self.moves_scale else ():
                if scaler.is_dynamic:
                    scaler.update(verdict.is_good, verdict.loss_is_finite & ~verdict.is_good)

    def abandon(self, scaler: Scaler) -> None:
        """Lower the scale if the batch overflowed: a loop that drops it would drop the next too."""
        is_open = self.moves_scale and not (self.is_closed or self.is_captured)
        if scaler.is_dynamic and scaler in self.scalers and is_open and not is_capturing():
            self.moves_scale, verdict = False, self.judge(None, scaler)
            scaler.update(
                torch.zeros_like(verdict.is_good), verdict.loss_is_finite & ~verdict.is_good
            )
