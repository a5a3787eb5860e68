"""Counting the choices, such as a router's, that would differ without rounding."""

import weakref
from typing import Any

import torch
from torch import Tensor

from halfwise._core import tensors_in
from halfwise.diagnosis._findings import CHOICE
from halfwise.diagnosis._ledger import Ledger
from halfwise.diagnosis._ops import OpCall
from halfwise.diagnosis._records import Suspect
from halfwise.diagnosis._sites import Site
from halfwise.diagnosis._unrounded import Run, Unrounded
from halfwise.policy import Trait

# These are often called for their values alone, so their indices count only if they are read.
_GIVE_VALUES = ("max", "min", "sort")
_PICK = ("argmax", "argmin", "topk", "argsort", *_GIVE_VALUES)
# An item in a long order may move by this share of its length.
_SLACK = 0.05
# Scores that are further off than this were spoiled before, and not just rounded.
_MOST_DRIFT = 0.25
_MANY_CLASSES = 256


class Choices:
    def __init__(self, unrounded: Unrounded, ledger: Ledger) -> None:
        self._unrounded, self._ledger = unrounded, ledger
        self._unread: weakref.WeakKeyDictionary[Any, tuple[Suspect, int, int]]
        self._unread = weakref.WeakKeyDictionary()

    def compare(self, call: OpCall, site: Site, run: Run, chosen: Tensor, true: Tensor) -> None:
        """Take note of integers that a call made, beside those from unrounded inputs."""
        name = call.op.name
        if name not in _PICK and name not in Trait.COMPARES:
            return
        if not run.given or not chosen.numel() or self._unrounded.drift(run.given) > _MOST_DRIFT:
            return
        changed = chosen != true
        if name in _PICK and changed.any():
            changed = _is_worse(call, self._unrounded.twins.values(call.args[0]), chosen, true)
        # A prediction among a model's classes has more near ties, and mostly feeds a metric.
        scores, chain = run.given[0]
        is_prediction = chain.is_output or scores.shape[-1:] >= (_MANY_CLASSES,)
        variant = "prediction" if is_prediction and not site.in_module else ""
        suspect = Suspect(CHOICE, site, run.chain.dtype, variant, roots=run.chain.roots)
        counts = suspect, int(changed.sum()), changed.numel()
        if name in _GIVE_VALUES and "argsort" not in site.line:
            self._unread[chosen.untyped_storage()] = counts
        else:
            self._ledger.tally(*counts)

    def read(self, values: Any) -> None:
        """Count the choices whose indices are among these values."""
        for tensor in tensors_in(values) if self._unread else ():
            is_index = type(tensor) is Tensor and tensor.dtype == torch.int64
            is_plain = is_index and tensor.layout == torch.strided
            if is_plain and (counts := self._unread.pop(tensor.untyped_storage(), None)):
                self._ledger.tally(*counts)


def _is_worse(call: OpCall, scores: Tensor, chosen: Tensor, true: Tensor) -> Tensor:
    """Return which choices have a true score that no right choice has. A true tie is no fault."""
    dim = call.named.get("dim", None if call.op.name in ("argmax", "argmin") else -1)
    if dim is None:
        scores, chosen, true, dim = scores.flatten(), chosen.flatten(), true.flatten(), 0
    if chosen.ndim < scores.ndim:
        chosen, true = chosen.unsqueeze(dim), true.unsqueeze(dim)
    got, right = scores.gather(dim, chosen), scores.gather(dim, true)
    if "sort" not in call.op.name:
        return (got < right.amin(dim, True)) | (got > right.amax(dim, True))
    length = right.shape[dim]
    places, slack = torch.arange(length, device=right.device), int(_SLACK * length)
    a, b = (right.index_select(dim, (places + s).clamp(0, length - 1)) for s in (-slack, slack))
    return (got < torch.minimum(a, b)) | (got > torch.maximum(a, b))
